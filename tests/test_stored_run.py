"""A run folder of each released format must go on opening. Never regenerate tests/format*/."""

import csv
import shutil
from pathlib import Path

import pytest

from data import InputError
from tests.helpers import ROOT

FLAGS = ["--train", "rows.csv", "--test", "rows.csv", "--model_size", "base", "--template", "{}"]
FLAGS += ["--epochs", 3, "--batch_size", 4, "--lr", 0.01, "--dropout", 0, "--out_dir", "run"]
CPU = ["--device", "cpu", "--precision", "fp32"]
FORMAT_2 = {
    "adapter": ["--model_size", "distilgpt2", "--lora", 1, "--freeze", 0.84, "--lr", 1e-4],
    "quantized": ["--quantize", "int4", "--freeze", 1, "--window", 4],
}


def probabilities(path):
    return [float(row["p(1)"]) for row in csv.DictReader(Path(path).read_text().splitlines())]


@pytest.mark.parametrize("name", [None, *FORMAT_2])
def test_a_stored_run_predicts_and_resumes(command, name):
    """Each was stopped in its second epoch. Format 2's runs use format 1's rows and base."""
    shutil.copytree(ROOT / "tests/format1", ".", dirs_exist_ok=True)
    if name:
        shutil.copytree(ROOT / "tests/format2" / name, ".", dirs_exist_ok=True)
    command("train_sentiment", "--checkpoint", "run", "--test", "rows.csv", "--output", "now", *CPU)
    assert probabilities("now") == pytest.approx(probabilities("at-the-stop.csv"), abs=1e-3)
    command("train_sentiment", *FLAGS, *CPU, *FORMAT_2.get(name, []), "--resume")
    resumed = probabilities("run/test-predictions.csv")
    assert resumed == pytest.approx(probabilities("unbroken.csv"), abs=1e-3)


def test_a_flag_that_is_newer_than_a_run_must_be_off_to_resume_it(command):
    shutil.copytree(ROOT / "tests/format1", ".", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"--label_smoothing was None and is now 0\.1"):
        command("train_sentiment", *FLAGS, *CPU, "--label_smoothing", 0.1, "--resume")
    command("train_sentiment", *FLAGS, *CPU, "--label_smoothing", 0, "--resume")
    resumed = probabilities("run/test-predictions.csv")
    assert resumed == pytest.approx(probabilities("unbroken.csv"), abs=1e-3)
