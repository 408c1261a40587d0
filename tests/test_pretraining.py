"""The GPT-1 transformations, pre-training, muP and the scaling fits."""

import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.mup import changes_by_width
from data import InputError
from data.corpus import byte_tokenizer, token_file, tokenize
from data.tables import Row
from extras import scaling_laws as laws
from model import GPT
from tests.helpers import ROOT, after_step, log_of, metrics, same_run, tiny_gpt
from tools.gpt1 import transform

CPU = ["--device", "cpu", "--precision", "fp32"]
POEMS = ROOT / "data/sample/sonnets.txt"
SMALL = ["--train", POEMS, "--bytes", "--n_layer", 1, "--context", 16, "--batch_size", 8, *CPU]


def test_the_four_transformations(enc):
    gpt, (a, b), (start, delimiter, extract) = tiny_gpt(), enc.encode(" a b"), (97, 98, 99)

    def ids(kind, *texts):
        return transform(enc, gpt, kind, [Row("", texts, None, 1)])[0]

    assert ids("classification", "a") == [start, a, extract]
    assert ids("entailment", "a", "b") == [start, a, delimiter, b, extract]
    assert ids("similarity", "a", "b") == ids("entailment", "a", "b") + ids("entailment", "b", "a")
    assert ids("choice", "a", "b", "c") == ids("entailment", "a", "b") + ids("entailment", "a", "c")
    assert ids("entailment", " ".join("a" * 99), "b") == [start, *[a] * 28, delimiter, b, extract]


@pytest.mark.parametrize("kind", ["classification", "entailment", "similarity", "choice"])
def test_each_transformation_learns_and_predicts(command, tiny, kind):
    rng, rows = random.Random(0), []
    for _ in range(48):
        label = rng.randrange(2)
        cue, other = ["no", "yes"][label], ["yes", "no"][label]
        rows.append({"text": cue, "premise": "so", "hypothesis": cue, "label": label})
        rows[-1] |= {
            "query": "so",
            "choices": [other, cue, *["maybe"] * rng.randrange(2)],
            "gold": label,
        }
    Path("rows").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = ["--train", "rows", "--dev", "rows", "--test", "rows", "--model_size", tiny]
    lm_weight = 0.1 * (kind == "choice")
    recipe = ["--lr", 0.02, "--batch_size", 12, "--dropout", 0, "--lm_weight", lm_weight]
    command("tools.gpt1", kind, *files, *recipe, *CPU, "--out_dir", "run")
    assert metrics("run")["dev_accuracy"] == 1
    command("tools.gpt1", kind, "--checkpoint", "run", "--test", "rows", "--output", "again", *CPU)
    assert Path("again").read_text() == Path("run/test-predictions.csv").read_text()
    pytest.raises(InputError, command, "load_hf", "run", "--export", "hf").match("learned start")


@given(st.lists(st.text(" \n\ta'sé1.", max_size=9), max_size=9))
def test_tokenizing_in_pieces_changes_nothing(enc, pieces):
    for tokenizer in (enc, byte_tokenizer()):
        assert np.concatenate(list(tokenize(tokenizer, pieces))).tolist() == tokenizer.encode(
            "".join(pieces)
        )


def test_a_corpus_is_cached_by_its_text_and_names_a_bad_line(enc):
    Path("a").write_text("one\ntwo\n"), Path("b").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    ids, digest = token_file(enc, [Path("a")] * 2, "utf-8")
    assert enc.decode(ids.tolist()) == "one\ntwo\n<|endoftext|>" * 2
    assert token_file(enc, [Path("b")] * 2, "utf-8")[1] == digest
    Path("a").write_bytes(b"line\n" * 50_000 + b"caf\xe9")
    pytest.raises(InputError, token_file, enc, [Path("a")], "utf-8").match(
        "a, line 50001: not utf-8"
    )
    Path("a").write_text(" " * 2_000_000 + "x")  # more than the tokenizer takes at once
    assert len(enc.decode(token_file(enc, [Path("a")], "utf-8")[0][:-1].tolist())) == 2_000_001


def test_pretraining_learns_resumes_goes_on_and_writes(command, monkeypatch, capsys):
    args = [
        "tools.pretrain",
        *SMALL,
        "--n_embd",
        32,
        "--steps",
        50,
        "--eval_every",
        20,
        "--mup",
        16,
    ]
    command(*args, "--out_dir", "whole")
    assert [r["step"] for r in log_of("whole") if "epoch" in r] == [20, 40, 50]
    assert metrics("whole")["dev_bits_per_byte"] < 6  # 8 at the start
    after_step(monkeypatch, 25, lambda run: os.kill(os.getpid(), signal.SIGINT))
    pytest.raises(SystemExit, command, *args, "--out_dir", "cut")
    command(*args, "--out_dir", "cut", "--resume")
    assert same_run("whole", "cut") and GPT.from_pretrained("whole").config.vocab_size == 257
    more = ["--model_size", "whole", "--steps", 200, "--lr", 0.03, "--lora", 4]
    command("tools.pretrain", "--train", POEMS, *more, *CPU, "--out_dir", "more")
    assert metrics("more")["dev_loss"] < metrics("whole")["dev_loss"]
    capsys.readouterr()
    command("load_hf", "more", "--prompt", "The", "--max_new_tokens", 30, "--temperature", 0)
    assert len(capsys.readouterr().out) == 34
    pytest.raises(InputError, command, "train_sonnet", "--sample", "--model_size", "whole").match(
        "reads bytes"
    )


def test_under_mup_a_step_changes_activations_alike_at_every_width():
    plain, mup = (changes_by_width([32, 256], base, steps=3) for base in (None, 32))
    assert all(0.5 < mup[256][name] / mup[32][name] < 2 for name in mup[32])
    assert all(plain[256][name] / plain[32][name] > 4 for name in ("block 2", "logits"))


@pytest.mark.parametrize("alpha, beta", [(0.34, 0.28), (0.25, 0.5)])
def test_the_three_fits_recover_known_exponents(alpha, beta):
    truth = laws.Joint(1.7, 400, 400 * 1e9**beta / 1e8**alpha, alpha, beta)
    N, C = (
        a.ravel() for a in np.meshgrid(np.geomspace(1e6, 1e10, 25), np.geomspace(1e16, 1e20, 9))
    )
    loss = truth.loss(N, C) * (1 + 3e-4 * np.random.default_rng(0).normal(size=N.shape))
    joint = laws.joint(N, C, loss)
    assert (joint.alpha, joint.beta, joint.E) == pytest.approx((alpha, beta, 1.7), abs=0.02)
    for law in (laws.envelope(N, C, loss), laws.isoflop(N, C, loss), joint.best_size()):
        assert law.exponent == pytest.approx(beta / (alpha + beta), abs=0.02)
        assert law(1e18) == pytest.approx(truth.best_size()(1e18), rel=0.1)


def test_a_sweep_whose_best_size_is_at_an_edge_gives_no_law():
    N, C = (a.ravel() for a in np.meshgrid([1e3, 2e3, 4e3], [1e15, 1e16]))
    loss = laws.Joint(1, 400, 400, 0.3, 0.3).loss(N, C)
    assert laws.envelope(N, C, loss) is None and laws.isoflop(N, C, loss) is None


def test_a_scaling_sweep_from_end_to_end(command):
    sweep = ["--widths", 8, 16, 24, "--budgets", 6e7, 1.2e8, "--spread", 1, "--beyond", 2]
    command("tools.scaling", *sweep, "--out_dir", "out", "--", *SMALL, "--head_size", 8)
    report = json.loads(Path("out/fits.json").read_text())
    assert len(report["runs"]) == 6 and Path("out/plot.png").exists()
    command("tools.plot", "out", "--out", "plot.svg")
    assert "mathdefault" not in Path("plot.svg").read_text()  # no tick is labelled in raw TeX
    assert all(a["loss"] > b["loss"] for a, b in zip(report["runs"][::2], report["runs"][1::2]))
    assert report["held_out"][0]["predicted"] == pytest.approx(
        report["held_out"][0]["loss"], rel=0.3
    )
