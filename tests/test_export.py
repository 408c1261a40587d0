"""To transformers and back, and sampling from the command line."""

import copy
import csv
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import transformers

from data import InputError
from model import GPT
from tests.helpers import tiny_gpt
from training.decoding import FixedLinear, fixed_copy, for_decoding
from training.device import Device


@pytest.mark.parametrize(
    "task, labels, more",
    [
        ("sentiment", "abc", []),
        ("sentiment", "ab", ["--fine-tune-mode", "last-linear-layer"]),
        ("paraphrase", "01", []),
    ],
)
def test_transformers_gives_an_exported_classifiers_probabilities(
    train, command, task, labels, more
):
    rows = [(f"Café {'no. ' * i}", f"Is it {i}?", labels[i % len(labels)]) for i in range(12)]
    Path("my.tsv").write_text(
        "\n".join(map("\t".join, [("sentence1", "sentence2", "label"), *rows]))
    )
    more += ["--text_column", "sentence1"] if task == "sentiment" else []
    train(task, "--train", "my.tsv", "--test", "my.tsv", "--lr", 0.01, *more, "--out_dir", "run")
    command("load_hf", "run", "--export", "hf")
    pipe = transformers.pipeline("text-classification", "hf", top_k=None, device="cpu")
    texts = [pipe.model.config.prompt_template.format(a.strip(), b) for a, b, _ in rows]
    ours = csv.DictReader(Path("run/test-predictions.csv").read_text().splitlines())
    for row, scores in zip(ours, pipe(texts, batch_size=4), strict=True):
        expected = {label: float(row[f"p({label})"]) for label in labels}
        assert {s["label"]: s["score"] for s in scores} == pytest.approx(expected, abs=2e-4)
    pytest.raises(InputError, command, "load_hf", "run", "--export", "hf").match("not empty")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_language_model_goes_there_and_back(command, tiny, dtype):
    command("load_hf", tiny, "--export", "there")
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained("there"), torch.arange(9)[None]
    torch.testing.assert_close(theirs(ids).logits, GPT.from_pretrained(tiny)(ids))
    theirs.to(dtype).save_pretrained("back")
    torch.testing.assert_close(theirs.float()(ids).logits, GPT.from_pretrained("back")(ids))


@pytest.mark.parametrize("precision, atol", [("fp32", 1e-4), ("bf16", 0.1)])
def test_weights_laid_out_for_decoding_give_the_same_probabilities(precision, atol):
    flags = dict(device="cpu", use_gpu=False, precision=precision, max_tokens=None, compile=False)
    device, ids = Device(Namespace(**flags)), torch.arange(12).view(2, 6)
    with torch.no_grad(), device.autocast():
        fast = for_decoding(tiny_gpt(), device)(ids)
    torch.testing.assert_close(
        fast.log_softmax(2), tiny_gpt()(ids).log_softmax(2), atol=atol, rtol=0
    )


@pytest.mark.parametrize("activation", [None, torch.nn.GELU(), torch.nn.ReLU()], ids=str)
def test_a_fixed_copy_predicts_the_same_and_leaves_the_model_trainable(activation):
    flags = dict(device="cpu", use_gpu=False, precision="fp32", max_tokens=None, compile=False)
    device, gpt, ids = Device(Namespace(**flags)), tiny_gpt().train(), torch.arange(12).view(2, 6)
    for block in gpt.h:
        block.activation = activation or block.activation  # an edit to the model is kept
    before, keys = gpt(ids), list(gpt.state_dict())
    fixed = fixed_copy(fixed_copy(gpt, device), device)
    assert isinstance(fixed.h[0].mlp["c_fc"], FixedLinear) and fixed.wte.weight is gpt.wte.weight
    with torch.no_grad():
        for fast in (fixed, for_decoding(copy.deepcopy(gpt), device)):
            torch.testing.assert_close(fast(ids), before, atol=2e-5, rtol=0)
    assert fixed.h[0].mlp["c_fc"].weight.data_ptr() == gpt.h[0].mlp["c_fc"].weight.data_ptr()
    assert gpt.training and list(gpt.state_dict()) == keys and torch.equal(gpt(ids), before)


def test_streaming_joins_the_bytes_of_a_character(command, tiny, enc, monkeypatch, capsys):
    tokens = enc.encode(" 🙂 中文")
    assert len(tokens) > 4
    monkeypatch.setattr(GPT, "stream", lambda *_: ((0, token) for token in tokens))
    command("load_hf", tiny, "--prompt", "Hi")
    assert capsys.readouterr().out == "Hi 🙂 中文\n"


def test_the_command_continues_a_prompt_as_generate_does(command, tiny, enc, capsys):
    options = ["--temperature", 0, "--max_new_tokens", 5, "--precision", "fp32"]
    command("load_hf", tiny, "--prompt", "Hi", *options)
    (new,) = GPT.from_pretrained(tiny).generate([enc.encode("Hi")], 5, temperature=0)
    assert capsys.readouterr().out == f"Hi{enc.decode(new)}\n"
