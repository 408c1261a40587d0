"""Fine-tune GPT-2 on poems, and complete sonnets from their opening lines.

python train_sonnet.py --sample
python train_sonnet.py --train poems.txt --test openings.txt
python train_sonnet.py --checkpoint runs/sonnet --prompt "The winter sun lies low upon the hill,"
"""

import argparse
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import torch
import torch.nn.functional as F
from torch import Tensor

from data import InputError, is_main
from data.formats import handout_sonnets, tidy, write_text
from extras.sonnet_form import Form, learn
from model import END_OF_TEXT, GPT, load_tokenizer
from training import checkpoint, flags, options, verse
from training.decoding import for_decoding
from training.device import Device
from training.progress import Progress, say
from training.run import Run
from training.scoring import score_tokens
from training.update import Example

RECIPE = flags.COMMON | dict(epochs=2, batch_size=4, lr=2e-4, warmup=0.1, freeze=0.0, dropout=0.1)
SONNET = "ABABCDCDEFEFGG"
LINE_TOKENS = 24  # a line that runs on is cut here

Poem = list[str]


def parse_args(argv: Sequence[str] | None) -> Namespace:
    aliases = dict(train="--sonnet_path", dev="--dev_sonnet_path", test="--held_out_sonnet_path")
    parser = flags.parser(__doc__, {"": RECIPE}, aliases, without="lm_weight")
    add = flags.group(parser, "writing")
    add("--temperature", type=flags.AMOUNT, default=0.9, help="default: 0.9; 0 is greedy")
    add("--top_p", type=flags.number(float, 1e-6, 1), default=0.95, help="default: 0.95")
    add("--scheme", help=f"a letter for each line; lines with the same one rhyme ({SONNET})")
    add("--rhyme", action=argparse.BooleanOptionalAction, help="keep rhyme and metre (default: on)")
    add("--samples", type=flags.COUNT, help="drafts of each rhymed line (24; with --sample, 8)")
    add("--prompt", help="with --checkpoint: opening lines to complete, parted by \\n")
    add("--sonnet_out", type=Path, help="where to put the completed test poems")
    args = parser.parse_args(argv)
    if args.rhyme is False:
        flags.refuse(args, "samples", "with --no-rhyme")
    args.samples = 1 if args.rhyme is False else args.samples or (8 if args.sample else 24)
    return args


def encode(enc: tiktoken.Encoding, poem: Poem) -> list[int]:
    return [END_OF_TEXT, *enc.encode_ordinary("".join(line.strip() + "\n" for line in poem))]


def examples(enc: tiktoken.Encoding, poems: list[Poem], context: int) -> list[Example]:
    """Each poem as one row of ids, or as several if it is longer than the context."""
    rows = []
    for poem in poems:
        ids = [*encode(enc, poem), END_OF_TEXT]
        rows += [Example(ids[i : i + context + 1]) for i in range(0, len(ids) - 1, context)]
    return rows


def token_losses(gpt: GPT, device: Device, rows: list[list[int]], dropout: float = 0) -> Tensor:
    """The negative log-probability of each token but a row's first: (N,)."""
    states = F.dropout(gpt.hidden(device.pack([ids[:-1] for ids in rows])), dropout)
    targets = device.tensor(np.concatenate([ids[1:] for ids in rows], dtype=np.int64))
    return -score_tokens(gpt, device, states, targets)[0]


def complete(
    gpt: GPT, device: Device, args: Namespace, task: Any, prompts: list[Poem]
) -> list[Poem]:
    """Write each poem on, a line at a time, to the length of the scheme."""
    enc, scheme = load_tokenizer(args.model_size or "gpt2"), args.scheme or task["scheme"]
    texts = [enc.decode([token]) for token in range(enc.n_vocab)]
    # A blank line or a line of digits would start a new poem, so a line starts on a letter, and
    # only a lone line break ends it.
    bad_start = device.tensor([not text[0].isalpha() for text in texts])
    bad = device.tensor([text != "\n" and not text.isprintable() for text in texts])
    bad[END_OF_TEXT] = True
    form = None if args.rhyme is False else Form(enc, task, scheme)

    def draw(contexts: list[list[int]], stop: Callable[..., bool], steer: Any) -> list[list[int]]:
        return gpt.generate(contexts, LINE_TOKENS, args.temperature, None, args.top_p, stop, steer)

    def free_lines(poems: list[Poem]) -> list[str]:
        masks = iter([bad | bad_start])
        lines = draw(
            [encode(enc, poem) for poem in poems],
            lambda row, ids: texts[ids[-1]] == "\n",
            lambda rows, logits: logits.masked_fill(next(masks, bad), -torch.inf),
        )
        return [enc.decode(ids).strip() for ids in lines]

    def rhymed_lines(poems: list[Poem], form: Form) -> list[str]:
        groups = [form.drafts(poem, encode(enc, poem), args.samples) for poem in poems]
        drafts = [draft for group in groups for draft in group]
        draw(
            [draft.ids for draft in drafts],
            lambda row, ids: form.extend(drafts[row], ids[-1]),
            lambda rows, logits: form.steer([drafts[row] for row in rows], logits),
        )
        return [form.best(group) for group in groups]

    poems, at_once = [list(prompt) for prompt in prompts], max(96 // args.samples, 1)
    progress = Progress("writing", sum(len(scheme) - len(poem) for poem in poems), "lines")
    torch.manual_seed(args.seed)
    with device.eager(), device.autocast():
        while todo := [poem for poem in poems if len(poem) < len(scheme)][:at_once]:
            for poem, line in zip(todo, rhymed_lines(todo, form) if form else free_lines(todo)):
                poem.append(line)
            if progress.advance(len(todo)):
                progress.show()
    progress.clear()
    return poems


def train(args: Namespace) -> None:
    flags.refuse(args, "prompt", "without --checkpoint")
    files = flags.find_files(args, "sonnets")
    if not files.test:
        flags.refuse(args, "sonnet_out", "without a test file")
    args = flags.with_recipe(args, RECIPE | {"scheme": SONNET})
    poems, dev, test = verse.read_data(args, files)
    task = {"script": "sonnet", **learn(poems, args.scheme)}
    run = Run(args, "sonnet", task, {"train": poems, "dev": dev})

    enc, gpt, device = load_tokenizer(args.model_size), run.load_gpt(), run.device
    train, dev_rows = (examples(enc, split, gpt.config.n_positions) for split in (poems, dev))
    trained, head = sum(len(row.x) for row in train) * args.epochs, 2 * gpt.wte.weight.numel()
    written = len(dev + test) * len(args.scheme) * (12 * args.samples + 80)
    run.announce(gpt, trained, written, head * (2 * trained + written))
    run.start(gpt)

    def loss(rows: list[Example]) -> Tensor:
        return token_losses(gpt, device, [row.x for row in rows], args.hidden_dropout_prob)

    def row_losses(rows: list[list[int]]) -> Tensor:
        parts = token_losses(gpt, device, rows).split([len(ids) - 1 for ids in rows])
        return torch.stack([part.sum() for part in parts])

    for epoch in run.epochs(train):
        for rows in run.batches(train):
            run.step(loss, rows, count=sum(len(row.x) - 1 for row in rows))
        losses = device.infer(row_losses, [row.x for row in dev_rows], "scoring")
        dev_loss = losses.sum() / sum(len(row.x) - 1 for row in dev_rows)
        metrics = {"dev_loss": dev_loss.item(), "dev_perplexity": dev_loss.exp().item()}
        say(f"epoch {min(epoch + 1, args.epochs)}: dev perplexity {metrics['dev_perplexity']:.1f}")
        run.checkpoint(-dev_loss.item(), metrics, losses)

    metrics = run.restore_best()["metrics"]
    if is_main():
        openings = [verse.opening(poem) for poem in dev]
        done = complete(for_decoding(gpt, device), device, args, task, openings + test)
        done_dev, done_test = done[: len(dev)], done[len(dev) :]
        for name, split, path in (("_dev", done_dev, None), ("", done_test, args.sonnet_out)):
            if split:
                name = f"generated_sonnets{name}.txt"
                default = Path("predictions", name) if files.whole else None
                run.write(name, handout_sonnets(split), path or default)
        say("\n".join(["", *done_dev[0], ""]))
        run.finish(metrics | verse.score(done_dev, dev, poems))


def use_checkpoint(args: Namespace) -> None:
    flags.refuse_training_flags(args, "out_dir")
    task = checkpoint.open_for("sonnet", args.checkpoint)["task"]
    lines = [
        line for line in tidy(args.prompt or "").replace("\\n", "\n").splitlines() if line.strip()
    ]
    if bool(args.test) == bool(lines):
        raise InputError("--checkpoint needs --prompt with some opening lines, or --test FILE")
    flags.keep_existing(args, args.sonnet_out)
    prompts = (
        [lines] if lines else verse.read_openings(args, args.test, args.scheme or task["scheme"])
    )
    device = Device(args)
    gpt = checkpoint.load_model(args.checkpoint, options.changes(args)).to(device.kind)
    poems = complete(for_decoding(gpt, device), device, args, task, prompts)
    if args.sonnet_out and is_main():
        write_text(args.sonnet_out, handout_sonnets(poems))
    say("\n\n".join("\n".join(poem) for poem in poems))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    use_checkpoint(args) if args.checkpoint else train(args)


if __name__ == "__main__":
    flags.run_command(main)
