"""Fine-tune as GPT-1 did (Radford et al. 2018): learned tokens frame the texts, and a linear layer
reads the state of the last.

classification  <start> text <extract>
entailment      <start> premise <delimiter> hypothesis <extract>
similarity      that, in both orders; the two states are added
choice          <start> query <delimiter> choice <extract> for each; a softmax over their scores

python -m tools.gpt1 entailment --train rte_train.tsv --dev rte_dev.tsv --lm_weight 0.5
python -m tools.gpt1 entailment --checkpoint runs/gpt1-entailment --text "It rained." "It was dry."
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import tiktoken
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import InputError
from data.benchmarks import read_choices
from data.formats import tidy
from data.tables import Row
from model import END_OF_TEXT, GPT, load_tokenizer
from train_sentiment import Head
from training import checkpoint, classify, flags
from training.decoding import fixed_copy
from training.device import Device
from training.run import Run
from training.scoring import load_fixed
from training.update import Example

TEXTS = {"classification": 1, "entailment": 2, "similarity": 2, "choice": 2}
RECIPE = flags.OWN_DATA | dict(lr=6.25e-5, batch_size=32, hidden_dropout_prob=0.1)  # the paper's
WITHOUT = "data_dir sample smart keep_predictions"
NEWLINE = 198


def parse_args(argv: Sequence[str] | None) -> Namespace:
    parser = flags.parser(__doc__, {"": RECIPE}, without=WITHOUT)
    parser.usage = "%(prog)s KIND [flags]"
    parser.add_argument("kind", choices=list(TEXTS))
    classify.add_flags(parser, n_texts="+", template=False)
    return parser.parse_args(argv)


class Reader(Head):
    """The linear layer, and the three learned tokens, whose ids follow the vocabulary's."""

    def __init__(self, gpt: GPT, task: Any, dropout: float = 0) -> None:
        outputs = 1 if task["kind"] == "choice" else len(task["labels"])
        super().__init__(gpt.config.n_embd, outputs, dropout)
        nn.init.normal_(self.weight, std=0.02)  # from zero, it would take hundreds of steps to grow
        like = [END_OF_TEXT, NEWLINE, NEWLINE]  # they start as tokens that GPT-2 knows
        self.tokens = nn.Parameter(gpt.wte.weight.detach()[like].cpu())


def transform(enc: tiktoken.Encoding, gpt: GPT, kind: str, rows: list[Row]) -> list[list[int]]:
    """Each row's sequences, end to end."""
    start, delimiter, extract = range(gpt.config.vocab_size, gpt.config.vocab_size + 3)
    frames = [[start], [extract]] if kind == "classification" else [[start], [delimiter], [extract]]
    transformed, cut = [], 0
    for row in rows:
        first, *others = (enc.encode_ordinary(" " + tidy(text)) for text in row.texts)
        groups = [[first, other] for other in others] or [[first]]
        groups += [[others[0], first]] if kind == "similarity" else []
        cut += any(sum(map(len, g + frames)) > gpt.config.n_positions for g in groups)
        transformed.append(
            [t for g in groups for t in classify.fit(frames, g, gpt.config.n_positions)]
        )
    classify.report_cuts(cut, len(rows), gpt.config.n_positions)
    return transformed


def extracted(
    gpt: GPT, reader: Reader, device: Device, rows: list[list[int]]
) -> tuple[Tensor, list[int]]:
    """The state at each <extract>, and how many of them each row has."""
    V, ids = gpt.config.vocab_size, [token for row in rows for token in row]
    starts = [i for i, token in enumerate(ids) if token == V]
    batch = device.pack([ids[a:b] for a, b in zip(starts, [*starts[1:], len(ids)])])
    learned = reader.tokens[(batch.ids - V).clamp(min=0)]
    known = gpt.wte(batch.ids.clamp(max=V - 1))
    embeds = torch.where(batch.ids[:, None] >= V, learned, known)
    return gpt.hidden(batch, batch.last, embeds=embeds), [row.count(V) for row in rows]


def features(kind: str, states: Tensor) -> Tensor:
    return states.unflatten(0, (-1, 2)).sum(1) if kind == "similarity" else states


def logits_of(gpt: GPT, reader: Reader, device: Device, task: Any, rows: list[list[int]]) -> Tensor:
    states, counts = extracted(gpt, reader, device, rows)
    logits = reader(features(task["kind"], states))
    if task["kind"] != "choice":
        return logits
    width = len(task["labels"])  # a row with fewer choices gets impossible ones
    return torch.stack(
        [F.pad(s, (0, width - len(s)), value=-1e4) for s in logits[:, 0].split(counts)]
    )


def predict(gpt: GPT, reader: Reader, device: Device, task: Any, rows: list[list[int]]) -> Tensor:
    gpt = fixed_copy(gpt, device)
    return device.infer(lambda part: logits_of(gpt, reader, device, task, part), rows, "predicting")


def choice_rows(args: Namespace, path: Any) -> list[Row]:
    flags.refuse(args, "text_column label_column text", "with multiple choice")
    questions = read_choices(path, args.encoding) if path else []
    return [
        Row(str(i), (q.query, *q.choices), str(q.gold), q.line) for i, q in enumerate(questions)
    ]


def choice_labels(rows: list[Row]) -> list[str]:
    return [str(i) for i in range(max(len(row.texts) - 1 for row in rows))]


def read_data(args: Namespace) -> classify.Data:
    if not args.train:
        raise InputError("name a training file with --train, or a trained model with --checkpoint")
    files = flags.Files(args.train, args.dev, args.test, [], False)
    if args.kind != "choice":
        return classify.read_data(args, files, TEXTS[args.kind])
    flags.refuse(args, "output", "without --checkpoint")
    train, dev, test = (choice_rows(args, path) for path in files[:3])
    if not dev:
        dev, train = classify.hold_out(train, args.train, args.seed)
    train, _ = flags.split_off(train, args.limit or len(train), 0)
    return classify.Data(
        train, dev[: args.limit], test[: args.limit], choice_labels(train + dev + test)
    )


def train(args: Namespace) -> None:
    args = flags.with_recipe(args, RECIPE)
    data, enc = read_data(args), load_tokenizer(args.model_size)
    task = dict(
        script="tools.gpt1", kind=args.kind, labels=data.labels, text_column=args.text_column
    )
    run = Run(args, f"gpt1-{args.kind}", task, data.contents())
    gpt, device = run.load_gpt(), run.device
    train, dev, test = (transform(enc, gpt, args.kind, rows) for rows in data[:3])
    n_train, n_dev, n_test = (sum(map(len, rows)) for rows in (train, dev, test))
    run.announce(gpt, n_train * args.epochs, n_dev * max(args.epochs, 1) + n_test)

    torch.manual_seed(args.seed)
    reader = Reader(gpt, task, args.hidden_dropout_prob).to(device.kind)
    with torch.no_grad(), device.autocast():
        some = flags.split_off(train, 32, args.seed)[0]
        states = torch.cat(
            [features(args.kind, extracted(gpt, reader, device, [x])[0]) for x in some]
        )
        reader.mean[:], reader.std[:] = states.mean(0), states.std(0, correction=0) + 0.1
    run.start(gpt, head=reader)

    def loss(rows: list[Example]) -> Tensor:
        logits = logits_of(gpt, reader, device, task, [row.x for row in rows])
        return F.cross_entropy(logits, device.tensor([row.y for row in rows]), reduction="none")

    examples = data.examples(train)
    for _ in run.epochs(examples):
        for rows in run.batches(examples):
            run.step(loss, rows)
        classify.end_epoch(run, data, predict(gpt, reader, device, task, dev))
    classify.write_results(run, data, lambda: predict(gpt, reader, device, task, test))
    run.finish(run.best["metrics"] | {"labels": data.labels})


def use_checkpoint(args: Namespace) -> None:
    flags.refuse_training_flags(args)
    saved = checkpoint.open_for("tools.gpt1", args.checkpoint)
    task, device = saved["task"], Device(args)
    if task["kind"] != args.kind:
        raise InputError(f"{args.checkpoint} was trained for {task['kind']}, not {args.kind}")
    if args.kind == "choice":
        flags.keep_existing(args, args.output)
        if not (rows := choice_rows(args, args.test)[: args.limit]):
            raise InputError("--checkpoint needs --test FILE")
        task["labels"] = choice_labels(rows)
    else:
        rows = classify.rows_to_predict(args, task, TEXTS[args.kind])
    gpt = load_fixed(args.checkpoint, args, device)
    reader = Reader(gpt, task).to(device.kind)
    reader.load_state_dict(saved["head"])
    logits = predict(gpt, reader, device, task, transform(load_tokenizer(), gpt, args.kind, rows))
    classify.print_predictions(args, rows, task["labels"], logits)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if args.text_column and len(args.text_column) != TEXTS[args.kind]:
        raise InputError(f"--text_column needs {TEXTS[args.kind]} name(s) for {args.kind}")
    use_checkpoint(args) if args.checkpoint else train(args)


if __name__ == "__main__":
    flags.run_command(main)
