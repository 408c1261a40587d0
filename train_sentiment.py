"""Sentiment classification: a linear layer on the state of GPT-2's last token.

python train_sentiment.py --sample
python train_sentiment.py --dataset sst --fine-tune-mode last-linear-layer
python train_sentiment.py --train reviews.csv --test new.csv
python train_sentiment.py --checkpoint runs/sst-full-model --text "A joy from start to end."
"""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tiktoken
import torch
from torch import Tensor, nn

from data.download import COURSE
from data.formats import SENTIMENT_HEADER, handout_predictions
from data.tables import Row
from extras.prefix_loss import with_prefixes
from model import GPT, load_tokenizer
from training import checkpoint, classify, flags, options
from training.decoding import fixed_copy
from training.device import Device
from training.run import Run
from training.scoring import load_fixed
from training.update import Example

FULL = flags.COMMON | dict(epochs=1, dropout=0.0)
FROZEN = flags.COMMON | dict(epochs=20, batch_size=64, lr=3e-3, weight_decay=1.0)
RECIPES = {
    "sst": FULL | dict(batch_size=32, lr=2e-4, freeze=0.5, template="{} It was"),
    "cfimdb": FULL | dict(batch_size=8, lr=1e-4, freeze=0.25, prefix_loss=1.0),
    "sample": FULL | dict(epochs=2, batch_size=8, lr=1e-4, freeze=0.5),
    "own data": flags.OWN_DATA,
    "frozen": FROZEN | dict(hidden_dropout_prob=0.3),
    "frozen cfimdb": FROZEN | dict(hidden_dropout_prob=0.3, label_smoothing=0.3),
}
# A review ends on a prompt whose next word would be the verdict; the head starts from those words.
# SST's recipe has a shorter one: its reviews are so short that this would be a quarter of the work.
REVIEW = "Review: {} Overall, the movie is"
WORDS = {"sst": ["terrible", "bad", "okay", "good", "great"], "cfimdb": ["bad", "great"]}
PLAIN = "Text: {} In a word:"  # for data that we know nothing about


def parse_args(argv: Sequence[str] | None) -> Namespace:
    parser = flags.parser(__doc__, RECIPES)
    classify.add_flags(parser, n_texts=1)
    add = flags.group(parser, "sentiment")
    add("--dataset", choices=list(WORDS), help="default: both, one after the other")
    add(
        "--fine-tune-mode",
        choices=["last-linear-layer", "full-model"],
        help="keep GPT-2 frozen, or train it too (default: full-model)",
    )
    text = "weight of a loss on the label at every token (default: 1 for cfimdb, else 0)"
    add("--prefix_loss", type=flags.AMOUNT, metavar="WEIGHT", help=text)
    text = "share of a target spread over all labels (default: 0.3 for frozen cfimdb, else 0)"
    add("--label_smoothing", type=flags.FRACTION, metavar="X", help=text)
    return parser.parse_args(argv)


def detokenize(text: str) -> str:
    """Put the course's pre-tokenized reviews back into the English that GPT-2 was trained on."""
    marks = {"-LRB-": "(", "-RRB-": ")", "<br />": " ", "``": '"', "''": '"', "\\": "", " - ": "-"}
    for old, new in marks.items():
        text = text.replace(old, new)
    text = " ".join(re.sub('"+', '"', text).split())
    text = re.sub(r" (?=[.,!?;:%)]|n't\b|'(?:s|re|ve|ll|d|m)\b)|(?<=[($]) ", "", text)
    return re.sub(r'" ([^"]*?) "', r'"\1"', text)


def prompts(enc: tiktoken.Encoding, gpt: GPT, task: Any, rows: list[Row]) -> list[list[int]]:
    texts = [[detokenize(row.texts[0])] if task["detokenize"] else row.texts for row in rows]
    return classify.encode(enc, task["template"], texts, gpt.config.n_positions)


class Head(nn.Linear):
    """Dropout and a linear layer, on standardised states: a few of GPT-2's features are a hundred
    times larger than the rest, and would drown them."""

    def __init__(self, width: int, n_labels: int, dropout: float = 0) -> None:
        super().__init__(width, n_labels)
        self.mean, self.std = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        self.drop = nn.Dropout(dropout)
        nn.init.zeros_(self.bias)

    def forward(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return super().forward(self.drop((states - self.mean) / self.std))


def label_vectors(enc: tiktoken.Encoding, gpt: GPT, dataset: str, labels: list[str]) -> Tensor:
    """The embedding of a word for each label. A head that starts from these begins as GPT-2's own
    guess at the next word, and not at chance."""
    words = WORDS.get(dataset, [])
    if labels != [str(i) for i in range(len(words))]:
        words = [label.lower().replace("_", " ") for label in labels]
    vectors = torch.stack([gpt.wte.weight[enc.encode_ordinary(" " + w)].mean(0) for w in words])
    return vectors - vectors.mean(0)


def last_states(gpt: GPT, device: Device, rows: list[list[int]]) -> Tensor:
    batch = device.pack(rows)
    return gpt.hidden(batch, read=batch.last)  # (B, C)


def predict(gpt: GPT, head: nn.Module, device: Device, rows: list[list[int]]) -> Tensor:
    gpt = fixed_copy(gpt, device)
    return device.infer(lambda part: head(last_states(gpt, device, part)), rows, "reading")


def prepare(args: Namespace, dataset: str | None) -> tuple[Run, classify.Data, flags.Files]:
    """Settle the recipe, and read and check the data. `dataset` is None for the user's own."""
    frozen = args.fine_tune_mode == "last-linear-layer"
    if frozen:
        names = " ".join(["freeze dropout train_embeddings compile prefix_loss", *options.TRAINING])
        flags.refuse(args, names, "with GPT-2 frozen")
        recipe = RECIPES.get(f"frozen {dataset}", RECIPES["frozen"])
    else:
        recipe = RECIPES["sample" if args.sample else dataset or "own data"]
    extra = {"fine_tune_mode": "full-model", "template": REVIEW if dataset else PLAIN}
    args = flags.with_recipe(args, extra | recipe)
    files = flags.find_files(args, dataset or "sst")
    data = classify.read_data(args, files, n_texts=1)
    task = dict(script="sentiment", labels=data.labels, dataset=dataset, detokenize=bool(dataset))
    task |= dict(template=classify.check_template(args.template, 1), text_column=args.text_column)
    name = f"{dataset or 'sentiment'}-{args.fine_tune_mode}"
    return Run(args, name, task, data.contents()), data, files


def train(run: Run, data: classify.Data, files: flags.Files) -> None:
    args, device, dataset = run.args, run.device, run.task["dataset"]
    frozen = args.fine_tune_mode == "last-linear-layer"
    enc, gpt = load_tokenizer(args.model_size), run.load_gpt(frozen=frozen)
    train, dev, test = (prompts(enc, gpt, run.task, rows) for rows in data[:3])
    head = Head(gpt.config.n_embd, len(data.labels), args.hidden_dropout_prob).to(device.kind)
    n_train, n_dev, n_test = (sum(map(len, rows)) for rows in (train, dev, test))

    if frozen:  # the states never change, so GPT-2 reads each text once
        run.announce(gpt, 0, n_train + n_dev + n_test)
        states = predict(gpt, nn.Identity(), device, train + dev)
        train_states, dev_states = states.to(device.kind).split([len(train), len(dev)])
        head.mean[:], head.std[:] = train_states.mean(0), train_states.std(0, correction=0) + 1e-3
        examples = data.examples(train_states[:, None])  # a row is now one state, (1, C)
    else:
        run.announce(gpt, n_train * args.epochs, n_dev * max(args.epochs, 1) + n_test)
        examples = data.examples(train)
    head.weight.data[:] = label_vectors(enc, gpt, dataset, data.labels) * head.std
    run.start(gpt, head=head)

    criterion = nn.CrossEntropyLoss(reduction="none", label_smoothing=args.label_smoothing or 0)

    def loss(rows: list[Example]) -> Tensor:
        xs, ys = [row.x for row in rows], device.tensor([row.y for row in rows])
        if args.prefix_loss:
            batch = device.pack(xs)
            return with_prefixes(criterion, head(gpt.hidden(batch)), ys, batch, args.prefix_loss)
        states = torch.cat(xs) if frozen else last_states(gpt, device, xs)
        return criterion(head(states), ys)

    for _ in run.epochs(examples):
        for rows in run.batches(examples):
            run.step(loss, rows)
        logits = head(dev_states).detach().cpu() if frozen else predict(gpt, head, device, dev)
        classify.end_epoch(run, data, logits)

    results = classify.write_results(run, data, lambda: predict(gpt, head, device, test))
    for split, ids, guesses in results:
        if dataset and split in files.course:
            name = f"{args.fine_tune_mode}-{dataset}-{split}-out.csv"
            text = handout_predictions(SENTIMENT_HEADER, ids, guesses)
            run.write(name, text, Path("predictions", name) if files.whole else None)
    run.finish(run.best["metrics"] | {"labels": data.labels})


def use_checkpoint(args: Namespace) -> None:
    flags.refuse_training_flags(args, "dataset fine_tune_mode prefix_loss label_smoothing")
    saved = checkpoint.open_for("sentiment", args.checkpoint)
    task, device = saved["task"], Device(args)
    rows = classify.rows_to_predict(args, task, n_texts=1)
    gpt = load_fixed(args.checkpoint, args, device)
    head = Head(gpt.config.n_embd, len(task["labels"])).to(device.kind)
    head.load_state_dict(saved["head"])
    logits = predict(gpt, head, device, prompts(load_tokenizer(), gpt, task, rows))
    classify.print_predictions(args, rows, task["labels"], logits)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if args.checkpoint:
        return use_checkpoint(args)
    if args.dataset or args.train:
        by_name = next((d for d in WORDS if args.train and args.train.name in COURSE[d]), None)
        return train(*prepare(args, args.dataset or by_name))
    flags.refuse(args, "dev test", "unless --dataset or --train says what it belongs to")
    jobs = []  # both data sets are checked before either trains
    for dataset in WORDS:
        out_dir = args.out_dir and args.out_dir / dataset
        jobs.append(prepare(Namespace(**vars(args) | {"out_dir": out_dir}), dataset))
    while jobs:
        train(*jobs.pop(0))


if __name__ == "__main__":
    flags.run_command(main)
