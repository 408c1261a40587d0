"""Time a whole job, from a new process to its prediction files, beside tuned transformers.

python -m bench.job sst --seeds 3
python -m bench.job quora --share 0.1 --ours "--no-both_orders --freeze 0.5"

The peer trains a new linear layer and all blocks on the plain text. On SST it stops at the first
half epoch that reaches the handout's score. On Quora it trains one epoch, and our script gets a
quarter, a half and then all of the peer's training rows, until it reaches the peer's score.
Other flags, such as --data_dir and --device, go to both sides.
"""

import argparse
import json
import math
import random
import shlex
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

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
COLUMNS = "dev_accuracy", "seconds"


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
    for p in peer.head.parameters():  # GPT-2's states are large, so a random layer starts far off
        p.data.zero_()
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


def cut(files: flags.Files, shares: list[float], folder: Path) -> None:
    """Copy the first rows of the course's train, dev and test files, which have a row on a line."""
    for path, share in zip(filter(None, files[:3]), shares):
        header, *rows = path.read_bytes().splitlines(keepends=True)
        (folder / path.name).write_bytes(header + b"".join(rows[: math.ceil(share * len(rows))]))


def report(title: object, part: float, results: Sequence[Sequence[dict[str, Any]]]) -> None:
    """A row of the table: the means over `results`, each a pair of ours and the peer's."""
    cells = [[fmean(pair[i][key] for pair in results) for key in COLUMNS] for i in (0, 1)]
    text = " | ".join("{:.3f} | {:.0f}".format(*side) for side in cells)
    print(f"| {title} | {part:.0%} | {text} | {cells[1][1] / cells[0][1]:.2f}x |", flush=True)


def main() -> None:
    layout = argparse.RawTextHelpFormatter
    # With abbreviations, --seed would be taken for --seeds, and never reach the peer.
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=layout, allow_abbrev=False
    )
    add = parser.add_argument
    add("task", choices=list(SCRIPTS))
    add("--seeds", type=flags.COUNT, default=1, help="default: 1")
    share = flags.number(float, 1e-4, 1)
    add("--share", type=share, default=1, help="of the rows of each Quora file (default: 1)")
    add("--ours", type=shlex.split, default=[], metavar="FLAGS", help="for our script alone")
    add("--peer", action="store_true", help=argparse.SUPPRESS)
    args, rest = parser.parse_known_args()
    common = train_sentiment.parse_args(rest)
    if args.peer:
        return run_peer(args.task, common)
    flags.refuse(common, "train dev test sample limit", "here: use --data_dir and --share")
    if args.task == "sst" and args.share < 1:
        parser.error("--share takes a file's first rows, and SST's are grouped by sentiment")
    files = flags.find_files(common, args.task)
    for name in ("config.json", "model.safetensors", "vocab.json", "merges.txt"):
        fetch("gpt2", name)  # no download is timed

    def job(command: list[str], seed: int, part: float = 1) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            cut(files, [args.share * part, args.share, args.share], Path(folder))
            return measure([*command, *rest, f"--data_dir={folder}", f"--seed={seed}"])

    print("| seed | our rows | gpt2lab | seconds | transformers | seconds | ratio |")
    print("|---" * 7 + "|", flush=True)
    results, parts = [], []
    for seed in range(common.seed, common.seed + args.seeds):
        theirs = job(["bench.job", args.task, "--peer"], seed)
        for part in [1.0] if args.task == "sst" else [0.25, 0.5, 1.0]:
            ours = job(SCRIPTS[args.task] + args.ours, seed, part)
            report(seed, part, [(ours, theirs)])
            if ours["dev_accuracy"] >= theirs["dev_accuracy"]:
                break
        results.append((ours, theirs))
        parts.append(part)
    if args.seeds > 1:
        report("mean", fmean(parts), results)


if __name__ == "__main__":
    flags.run_command(main)
