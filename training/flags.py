"""The flags that every training script takes, and which files they name."""

import argparse
import io
import random
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from data import InputError
from data.download import COURSE, SAMPLE, download
from training import options
from training.numbers import AMOUNT, COUNT, FRACTION, number

T = TypeVar("T")
Recipe = dict[str, Any]  # default values of the training flags
COMMON: Recipe = dict(weight_decay=0.01, warmup=0.05, clip=1.0, hidden_dropout_prob=0.0)
# For labelled data that no recipe was tuned on: the customary, cautious settings.
OWN_DATA = COMMON | dict(epochs=3, batch_size=16, lr=5e-5, freeze=0.0, dropout=0.1)


SPLITS = {
    "train": "your own training file",
    "dev": "the file that picks the best epoch (without it, a tenth of --train is held out)",
    "test": "a file to predict",
}
RECIPE_FLAGS = {
    "epochs": (number(int, 0), "passes over the data; 0 scores the untouched model"),
    "lr": (AMOUNT, "peak learning rate"),
    "batch_size": (COUNT, "rows in one update, over all ranks"),
    "weight_decay": (AMOUNT, "of the matrices"),
    "hidden_dropout_prob": (FRACTION, "dropout on the state that is read out"),
    "dropout": (FRACTION, "dropout inside GPT-2"),
    "freeze": (FRACTION, "share of the blocks, from the bottom, that stay fixed"),
    "warmup": (FRACTION, "share of the steps in which the rate rises to its peak"),
    "clip": (AMOUNT, "largest gradient norm; 0 for no limit"),
}


def group(parser: argparse.ArgumentParser, title: str) -> Callable[..., Any]:
    return parser.add_argument_group(title).add_argument


def add_device_flags(add: Callable[..., Any]) -> None:
    add("--device", choices=["cuda", "mps", "cpu"], help="default: the first that is there")
    add("--use_gpu", action="store_true", help="stop if there is no GPU")
    add("--precision", choices=["bf16", "fp16", "fp32"], help="default: the fastest safe one")


def add_flags(add: Callable[..., Any], table: dict[str, Any]) -> None:
    for name, settings in table.items():
        add(f"--{name}", **settings)


def parser(
    doc: str | None,
    recipes: dict[str, Recipe],
    aliases: dict[str, str] | None = None,
    without: str = "",
) -> argparse.ArgumentParser:
    """The common flags. `aliases` gives the handout's names for the three files, and `without` the
    flags that mean nothing to this script."""
    layout = argparse.RawDescriptionHelpFormatter
    p = argparse.ArgumentParser(description=doc, formatter_class=layout, usage="%(prog)s [flags]")
    p.set_defaults(**dict.fromkeys(without.split()))

    def section(title: str) -> Callable[..., Any]:
        add = group(p, title)
        return lambda flag, *a, **kw: flag[2:] in without.split() or add(flag, *a, **kw)

    add = section(
        "data" + " (with no flag: the course's, downloaded to data/)" * ("data_dir" not in without)
    )
    add("--data_dir", type=Path, help="a folder that holds the course's files")
    add("--sample", action="store_true", help="the small bundled data, for a first run")
    for split, text in SPLITS.items():
        add(f"--{split}", *([aliases[split]] if aliases else []), type=Path, help=text)
    add("--encoding", default="utf-8", help="of the files (default: utf-8)")
    add("--limit", type=COUNT, metavar="N", help="use N rows of each split")

    add = section("training")
    add("--model_size", help="a size, Hub repo, folder or checkpoint to start from (default: gpt2)")
    add("--seed", type=number(int, 0, 2**32), default=11711, help="default: 11711")
    for name, (kind, text) in RECIPE_FLAGS.items():
        values = {title: recipe[name] for title, recipe in recipes.items() if name in recipe}
        listed = "; ".join(f"{title} {value}" for title, value in values.items())
        default = same.pop() if len(same := set(values.values())) == 1 else listed
        add(f"--{name}", type=kind, metavar="X", help=f"{text} (default: {default})")
    add("--train_embeddings", action="store_true", default=None, help="they stay fixed by default")
    text = "wsd holds the peak rate, then decays (default: linear)"
    add("--schedule", choices=["linear", "wsd"], help=text)
    text = "wsd: share of the steps that decay (default: 0.2)"
    add("--decay", type=FRACTION, metavar="X", help=text)
    add("--branch", metavar="RUN", help="wsd: go on from where that run's decay began")

    add_flags(section("extensions (docs/extensions.md)"), options.TRAINING | options.INFERENCE)

    add = section("hardware")
    add_device_flags(add)
    add("--compile", action=argparse.BooleanOptionalAction, help="default: on for CUDA")
    text = "tokens in one pass; a larger batch accumulates its gradient over several"
    add("--max_tokens", type=COUNT, metavar="N", help=f"{text} (default: by the device's memory)")

    add = section("the run's folder")
    add("--out_dir", type=Path, help="default: a new folder in runs/")
    add("--resume", action="store_true", help="go on with the run that this command started")
    add("--overwrite", action="store_true", help="replace an earlier run or output file")
    add("--keep_predictions", action="store_true", help="leave predictions/ as it is")
    add("--save_every", type=AMOUNT, metavar="SECONDS", help="between checkpoints (default: 300)")
    add("--checkpoint", type=Path, help="do not train: use this checkpoint or run folder")
    return p


def refuse(args: Namespace, names: str, reason: str) -> None:
    """Stop if any of these flags was given: none is accepted and then ignored."""
    for name in names.split():
        if getattr(args, name, None) is not None and getattr(args, name) is not False:
            raise InputError(f"--{name} has no effect {reason}")


def with_recipe(args: Namespace, recipe: Recipe) -> Namespace:
    """The flags, with the recipe's value for each that was not given."""
    recipe = {"model_size": "gpt2", "save_every": 300, **recipe}
    recipe["lr"] *= options.rate_factor(args)
    if (args.schedule or recipe.get("schedule")) == "wsd":
        recipe["decay"] = 0.2
    else:
        refuse(args, "decay branch", "without --schedule wsd")
    unset = {name: value for name, value in recipe.items() if getattr(args, name) is None}
    return Namespace(**vars(args) | unset)


def refuse_training_flags(args: Namespace, more: str = "") -> None:
    names = "data_dir sample train dev model_size train_embeddings compile resume save_every"
    names += " schedule decay branch keep_predictions"
    reason = "with --checkpoint. To train on from one, use --model_size"
    refuse(args, " ".join([names, *RECIPE_FLAGS, *options.TRAINING, more]), reason)


def keep_existing(args: Namespace, output: Path | None) -> None:
    if output and output.exists() and not args.overwrite:
        raise InputError(f"{output} exists: pass --overwrite to replace it")


class Files(NamedTuple):
    train: Path
    dev: Path | None
    test: Path | None
    course: list[str]  # the splits whose file is the course's
    whole: bool  # a whole run on the course's files, which also writes to predictions/


def find_files(args: Namespace, dataset: str) -> Files:
    """The files that the flags name. With no flag, the course's are downloaded."""
    if args.train:
        refuse(args, "data_dir sample", "with --train")
    if args.sample:
        refuse(args, "data_dir", "with --sample")
    paths, course = [], []
    for split, (name, blob_id) in zip(("train", "dev", "test"), COURSE[dataset].items()):
        path = getattr(args, split)
        if not path and not args.train:
            path = (SAMPLE if args.sample else args.data_dir or Path("data")) / name
            if not args.sample and not args.data_dir:
                download(path, blob_id)
        if path and not path.is_file():
            raise InputError(f"{path}: no such file")
        paths.append(path)
        course += [split] if path and path.name == name else []
    bundled = paths[0].resolve().parent == SAMPLE.resolve()
    whole = len(course) == 3 and not bundled and not args.limit and args.epochs != 0
    return Files(paths[0], paths[1], paths[2], course, whole and not args.keep_predictions)


def split_off(rows: list[T], n: int, seed: int) -> tuple[list[T], list[T]]:
    """n rows drawn at random, and the rest. Both keep the file's order."""
    drawn = set(random.Random(seed).sample(range(len(rows)), min(n, len(rows))))
    return [rows[i] for i in sorted(drawn)], [r for i, r in enumerate(rows) if i not in drawn]


def run_command(main: Callable[[], object]) -> None:
    """Run a script. What the user can put right ends it with a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe's default may not hold the user's text
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in signs):
            raise
        sys.exit("error: out of memory. Lower --max_tokens or add --recompute, for the same result")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
