"""Paraphrase detection as a cloze: ask GPT-2 about two texts, and read its yes or no.

python train_paraphrase.py --sample
python train_paraphrase.py --train pairs.csv --test new.csv
python train_paraphrase.py --checkpoint runs/paraphrase --text "Is it far?" "How far is it?"
"""

import argparse
import random
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tiktoken
import torch.nn.functional as F
from torch import Tensor

from data import InputError
from data.formats import NO, PARAPHRASE_HEADER, YES, handout_predictions
from data.tables import Row
from model import GPT, load_tokenizer
from training import checkpoint, classify, flags
from training.decoding import fixed_copy
from training.device import Device
from training.run import Run
from training.scoring import load_fixed
from training.update import Example

QUORA = flags.COMMON | dict(epochs=1, batch_size=32, lr=1.5e-4, freeze=0.0, dropout=0.0)
RECIPES = {
    "quora": QUORA,
    "sample": QUORA | dict(batch_size=8, freeze=0.5),
    "own data": flags.OWN_DATA,
}

# One prompt for training and prediction. Every token in it is paid for on every row, so it is
# short; the first takes position 0, whose content GPT-2 all but ignores.
TEMPLATE = "\n{}\n{}\nSame?"
MEANS_YES = {"1", "yes", "true", "same", "duplicate", "paraphrase", "entailment"}


def parse_args(argv: Sequence[str] | None) -> Namespace:
    aliases = {split: f"--para_{split}" for split in ("train", "dev", "test")}
    parser = flags.parser(__doc__, RECIPES, aliases)
    classify.add_flags(parser, n_texts=2)
    add = flags.group(parser, "paraphrase")
    add(
        "--both_orders",
        action=argparse.BooleanOptionalAction,
        help="train on a random order of each pair, and predict from both (default: on for Quora; "
        "off for other data, where the order may matter)",
    )
    add("--para_dev_out", type=Path, help="where to put the handout's dev predictions")
    add("--para_test_out", type=Path, help="and its test predictions")
    return parser.parse_args(argv)


def answer_tokens(enc: tiktoken.Encoding, labels: list[str]) -> list[int]:
    """The token that stands for each label: no and yes for two, and else numbers from 0."""
    if len(labels) == 2:
        return [YES, NO] if labels[0].casefold() in MEANS_YES else [NO, YES]
    if len(labels) > 500:
        raise InputError(f"a cloze has answers for up to 500 labels, not {len(labels):,}")
    return [enc.encode_single_token(str(i)) for i in range(len(labels))]


def prompts(enc: tiktoken.Encoding, gpt: GPT, task: Any, pairs: Sequence[Any]) -> list[list[int]]:
    return classify.encode(enc, task["template"], pairs, gpt.config.n_positions)


def cloze(gpt: GPT, device: Device, task: Any, rows: list[list[int]], dropout: float = 0) -> Tensor:
    """GPT-2's own next-token logits for the answers, after each prompt: (B, labels)."""
    batch = device.pack(rows)
    states = F.dropout(gpt.hidden(batch, read=batch.last), dropout)  # (B, C)
    return gpt.logits(states, device.tensor(task["answers"]))


def predict(enc: tiktoken.Encoding, gpt: GPT, device: Device, task: Any, rows: list[Row]) -> Tensor:
    pairs = [row.texts for row in rows]
    pairs += [pair[::-1] for pair in pairs] if task["both_orders"] else []
    ids, gpt = prompts(enc, gpt, task, pairs), fixed_copy(gpt, device)
    logits = device.infer(lambda part: cloze(gpt, device, task, part), ids, "predicting")
    return logits.view(-1, len(rows), len(task["labels"])).mean(0)  # over the orders


def train(args: Namespace) -> None:
    files = flags.find_files(args, "quora")
    if not files.test:
        flags.refuse(args, "para_test_out", "without a test file")
    is_quora = "train" in files.course
    recipe = RECIPES["sample" if args.sample else "quora" if is_quora else "own data"]
    args = flags.with_recipe(args, recipe | {"both_orders": is_quora, "template": TEMPLATE})
    data, enc = classify.read_data(args, files, n_texts=2), load_tokenizer(args.model_size)
    task = dict(script="paraphrase", labels=data.labels, answers=answer_tokens(enc, data.labels))
    task |= dict(template=classify.check_template(args.template, 2), both_orders=args.both_orders)
    run = Run(args, "paraphrase", task | {"text_column": args.text_column}, data.contents())

    gpt, coin = run.load_gpt(), random.Random(args.seed)
    pairs = [
        r.texts[::-1] if args.both_orders and coin.random() < 0.5 else r.texts for r in data.train
    ]
    orders = [data.examples(prompts(enc, gpt, task, pairs))]
    if args.both_orders and args.epochs > 1:  # every other epoch sees each pair turned round
        orders.append(data.examples(prompts(enc, gpt, task, [pair[::-1] for pair in pairs])))
    tokens = sum(len(row.x) for row in orders[0])
    inferred = (len(data.dev) * max(args.epochs, 1) + len(data.test)) * (1 + args.both_orders)
    run.announce(gpt, tokens * args.epochs, inferred * tokens // len(pairs))
    run.start(gpt)

    def loss(rows: list[Example]) -> Tensor:
        logits = cloze(gpt, run.device, task, [row.x for row in rows], args.hidden_dropout_prob)
        return F.cross_entropy(logits, run.device.tensor([row.y for row in rows]), reduction="none")

    for epoch in run.epochs(orders[0]):
        for rows in run.batches(orders[epoch % len(orders)]):
            run.step(loss, rows)
        classify.end_epoch(run, data, predict(enc, gpt, run.device, task, data.dev))

    results = classify.write_results(
        run, data, lambda: predict(enc, gpt, run.device, task, data.test)
    )
    for split, ids, guesses in results:
        name, asked = f"para-{split}-output.csv", getattr(args, f"para_{split}_out")
        as_tokens = split in files.course and data.labels == ["0", "1"]
        if as_tokens or asked:
            answers = [YES if g == "1" else NO for g in guesses] if as_tokens else guesses
            default = Path("predictions", name) if files.whole else None
            run.write(name, handout_predictions(PARAPHRASE_HEADER, ids, answers), asked or default)
    run.finish(run.best["metrics"] | {"labels": data.labels})


def use_checkpoint(args: Namespace) -> None:
    flags.refuse_training_flags(args, "para_dev_out para_test_out")
    task = checkpoint.open_for("paraphrase", args.checkpoint)["task"]
    if args.both_orders is not None:
        task["both_orders"] = args.both_orders
    rows, device = classify.rows_to_predict(args, task, n_texts=2), Device(args)
    gpt = load_fixed(args.checkpoint, args, device)
    logits = predict(load_tokenizer(), gpt, device, task, rows)
    classify.print_predictions(args, rows, task["labels"], logits)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    use_checkpoint(args) if args.checkpoint else train(args)


if __name__ == "__main__":
    flags.run_command(main)
