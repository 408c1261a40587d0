"""Time a whole job, from a new process to its prediction files, beside tuned transformers.

python -m bench.job sst --data_dir data --seeds 3
python -m bench.job quora --data_dir data --limit 10000

Ours is the bare script. The peer trains a new linear layer and all blocks on the plain text. On SST
it stops at the first half epoch that reaches the handout's score; on Quora it trains one epoch.
"""

import argparse
import json
import random
from argparse import Namespace

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import train_sentiment
from bench.contenders import Tuned
from bench.process import measure
from bench.workloads import in_batches
from data.formats import to_csv, write_text
from model import fetch
from training import classify, flags
from training.update import schedule

SCRIPTS = {"sst": ["train_sentiment", "--dataset=sst"], "quora": ["train_paraphrase"]}
BATCH_SIZE, LR, HANDOUT = 32, 1e-4, 0.513


def grouped(rows: list[list[int]], rng: random.Random) -> list[list[int]]:
    """Batches of row numbers, as transformers' Trainer groups them: fifty are sorted together."""
    pools = in_batches(rng.sample(range(len(rows)), len(rows)), 50 * BATCH_SIZE)
    ordered = (sorted(pool, key=lambda i: len(rows[i])) for pool in pools)
    batches = [batch for pool in ordered for batch in in_batches(pool, BATCH_SIZE)]
    return rng.sample(batches, len(batches))


def run_peer(task: str, args: Namespace) -> None:
    data = classify.read_data(args, flags.find_files(args, task), 1 if task == "sst" else 2)
    torch.manual_seed(args.seed)
    folder = str(fetch("gpt2", "config.json").parent)
    peer, tokenizer = Tuned(folder, args), AutoTokenizer.from_pretrained(folder)
    peer.head.weight.data.zero_()  # GPT-2's states are large, so a random layer starts far off
    train, dev, test = (
        tokenizer(["\n".join(r.texts) for r in rows]).input_ids for rows in data[:3]
    )
    labels, rng = torch.tensor(data.classes(data.train)), random.Random(args.seed)
    epochs = 2 if task == "sst" else 1
    batches = [batch for _ in range(epochs) for batch in grouped(train, rng)]

    @torch.inference_mode()
    def predict(rows: list[list[int]]) -> torch.Tensor:
        guesses = torch.empty(len(rows), dtype=torch.long)
        with peer.device.autocast():
            for batch in grouped(rows, random.Random(0)):
                guesses[batch] = peer.classify([rows[i] for i in batch]).argmax(1).cpu()
        return guesses

    checks = {len(batches) * i // 4 for i in (2, 3, 4)} if task == "sst" else {len(batches)}
    for step, batch in enumerate(batches):
        peer.optimizer.param_groups[0]["lr"] = LR * schedule(step, len(batches), 0.05)
        with peer.device.autocast():
            logits = peer.classify([train[i] for i in batch])
            loss = F.cross_entropy(logits, peer.device.tensor(labels[batch]))
        peer.step(loss)
        if step + 1 in checks:
            guesses = predict(dev)
            accuracy = (guesses == torch.tensor(data.classes(data.dev))).float().mean().item()
            print(f"transformers, step {step + 1}: {accuracy:.3f}")
            if accuracy >= HANDOUT:
                break
    for split, column in (("dev", guesses), ("test", predict(test))):
        write_text(args.out_dir / f"{split}.csv", to_csv(enumerate(column.tolist())))
    write_text(args.out_dir / "metrics.json", json.dumps({"dev_accuracy": accuracy}))


def main() -> None:
    layout = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("task", choices=list(SCRIPTS))
    parser.add_argument("--seeds", type=flags.COUNT, default=1, help="default: 1")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args, rest = parser.parse_known_args()
    if args.peer:
        return run_peer(args.task, train_sentiment.parse_args(rest))
    for name in ("config.json", "model.safetensors", "vocab.json", "merges.txt"):
        fetch("gpt2", name)  # no download is timed
    print("| seed | gpt2lab | seconds | transformers | seconds | ratio |\n" + "|---" * 6 + "|")
    for seed in range(11711, 11711 + args.seeds):
        commands = SCRIPTS[args.task], ["bench.job", args.task, "--peer"]
        ours, theirs = (measure([*command, *rest, f"--seed={seed}"]) for command in commands)
        cells = " | ".join("{dev_accuracy:.3f} | {seconds:.0f}".format(**m) for m in (ours, theirs))
        print(f"| {seed} | {cells} | {theirs['seconds'] / ours['seconds']:.2f}x |", flush=True)


if __name__ == "__main__":
    flags.run_command(main)
