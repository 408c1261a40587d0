"""What a checkpoint holds, how it becomes a model again, and whether a run may go on from it."""

import hashlib
import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tiktoken
import torch
from torch import Tensor, nn

import extras
from data import InputError
from data.corpus import BYTES, byte_tokenizer
from data.formats import atomic
from extras.quantize import decoded
from model import FORMAT, GPT, GPTConfig, load_tokenizer, read_checkpoint

WITH_EXTRAS = 2  # the format of a checkpoint whose model is more than model.py can build
# Flags that leave the weights as they are, up to rounding, and so may change on --resume. The
# files are compared by what was read from them, not by name.
FREE = """data_dir sample train dev test encoding text_column label_column dataset device use_gpu
precision compile max_tokens recompute out_dir resume overwrite save_every checkpoint text output
prompt keep_predictions para_dev_out para_test_out sonnet_out temperature top_p samples rhyme
scheme pairs""".split()  # noqa: SIM905


def is_checkpoint(source: str | Path) -> bool:
    return Path(source).is_file() or Path(source, "best.pt").is_file()


def read(source: str | Path) -> dict[str, Any]:
    return read_checkpoint(source, (FORMAT, WITH_EXTRAS))


def about(source: str | Path, key: str) -> dict[str, Any]:
    """The "task", "head" or "extras" of any model. One from the Hub or a folder has none."""
    return read(source).get(key, {}) if is_checkpoint(source) else {}


def settings_of(args: Namespace, data: dict[str, Any]) -> dict[str, Any]:
    """All that decides a run's weights: the flags, and a digest of each split."""
    settings = {f"--{name}": value for name, value in vars(args).items() if name not in FREE}
    for split, rows in data.items():
        settings[f"the {split} data"] = hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12]
    return settings


def fingerprint(gpt: GPT) -> str:
    """Enough of the weights to tell one model from another."""
    sample = torch.cat([p.detach().flatten()[::101].cpu() for p in gpt.parameters()])
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:12]


def base_of(source: str, gpt: GPT) -> extras.Spec:
    """Where an adapter's checkpoint finds the other weights. If they come from one of our
    checkpoints, which runs replace, it names none and holds them itself."""
    if is_checkpoint(source):
        return {}
    name = str(Path(source).resolve()) if Path(source, "config.json").is_file() else source
    return {"base": name, "fingerprint": fingerprint(gpt)}


def weights_to_keep(model: nn.Module, spec: extras.Spec) -> dict[str, Tensor]:
    weights = model.state_dict()
    if "base" not in spec:
        return weights
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    return {k: w for k, w in weights.items() if k in trained or not k.startswith("gpt.")}


def write(path: Path, config: GPTConfig, weights: dict[str, Tensor], rest: Any) -> None:
    """`weights` has the keys of a ModuleDict with a "gpt" and perhaps a "head"."""
    version = WITH_EXTRAS if "extras" in rest else FORMAT
    saved: dict[str, Any] = {"format": version, "config": asdict(config), "model": {}, "head": {}}
    for key, tensor in weights.items():
        part, _, name = key.partition(".")
        saved["model" if part == "gpt" else part][name] = tensor
    with atomic(path) as file:
        torch.save(saved | rest, file)


def weights_of(saved: dict[str, Any]) -> dict[str, Tensor]:
    parts = {"gpt": decoded(saved["model"]), "head": saved["head"]}
    return {f"{part}.{key}": w for part, weights in parts.items() for key, w in weights.items()}


def load_model(source: str | Path, changes: extras.Spec | None = None, dropout: float = 0) -> GPT:
    """GPT.from_pretrained, with the extras that a checkpoint was trained with, and any `changes`
    such as {"quantize": "int8"}. Its own weights are frozen."""
    spec = about(source, "extras")
    saved = read(source) if spec else {"model": {}}
    weights = decoded(saved["model"])
    if not spec:
        gpt = GPT.from_pretrained(source, dropout)
    elif "base" in spec:
        needs = f"{source} holds only an adapter for the model {spec['base']}"
        try:
            gpt = GPT.from_pretrained(spec["base"], dropout)
        except OSError as error:
            raise InputError(f"{needs}: {error}") from error
        if fingerprint(gpt) != spec["fingerprint"]:
            raise InputError(f"{needs}, whose weights have changed since")
    else:
        with torch.device("meta"):
            gpt = GPT(GPTConfig(**saved["config"] | {"dropout": dropout})).eval()
        own = {key.replace(".base.", "."): w.clone() for key, w in weights.items()}
        gpt.load_state_dict(own, strict=False, assign=True)
    extras.apply(gpt.requires_grad_(False), spec | (changes or {}))
    gpt.load_state_dict(weights, strict=False)  # the adapters now have their places
    return gpt


def tokenizer_of(gpt: GPT, source: str | Path) -> tiktoken.Encoding:
    return byte_tokenizer() if gpt.config.vocab_size == BYTES else load_tokenizer(source)


def check_settings(path: Path, settings: dict[str, Any], branch: bool = False) -> None:
    before = read(path)["settings"]
    free = ["--epochs", "--steps", "--decay", "--branch"] if branch else []
    changed = [
        f"{k} was {before.get(k)} and is now {settings.get(k)}"
        for k in before | {k: v for k, v in settings.items() if v}  # a newer flag may be off
        if before.get(k) != settings.get(k) and k not in free
    ]
    if changed:
        hint = "Use the flags that started it" + ", or name another run with --out_dir" * (
            not branch
        )
        verb = "branch from" if branch else "resume"
        raise InputError(f"cannot {verb} {path.parent}: {'; '.join(changed)}. {hint}")


def open_for(script: str, source: Path) -> dict[str, Any]:
    """Read a checkpoint that `script` wrote."""
    saved = read(source)
    if (writer := saved["task"]["script"]) != script:
        command = writer if "." in writer else f"train_{writer}.py"
        raise InputError(f"{source} is a checkpoint of {command}")
    return saved
