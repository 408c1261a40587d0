"""The three scripts from flags to files, on a tiny model."""

import csv
import io
import re
import shutil
from pathlib import Path

import pytest
import torch

from data import InputError
from data.download import SAMPLE
from data.formats import read_poems
from extras.prefix_loss import with_prefixes
from model import GPT, pack
from tests.helpers import metrics, same_weights, weights

SST = ["sentiment", "--sample", "--dataset", "sst"]
FROZEN = ["--fine-tune-mode", "last-linear-layer"]
SONNET = ["sonnet", "--sample", "--limit", 2, "--epochs", 1]


def table(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text("utf-8"))))


def ids_of(name):
    return [line.split("\t")[0] for line in (SAMPLE / name).read_text().splitlines()[1:]]


def write_rows(path, labels, n=60, header="text,label"):
    """Rows whose last word gives the label away."""
    cues = ["red", "green", "blue"]
    texts = header.count(",") * "it is {1} number {0} {1},"
    rows = [texts.format(i, cues[i % len(labels)]) + labels[i % len(labels)] for i in range(n)]
    Path(path).write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize("mode", ["full-model", "last-linear-layer"])
def test_sentiment_writes_the_handouts_files(train, tiny, mode):
    shutil.copytree(SAMPLE, "course")
    train("sentiment", "--data_dir", "course", "--fine-tune-mode", mode, "--epochs", 1)
    for dataset in ("sst", "cfimdb"):
        folder = Path("runs", f"{dataset}-{mode}")
        assert {"dev_accuracy", "dev_interval", "dev_macro_f1", "seconds"} < set(metrics(folder))
        for split, source in (("dev", "dev"), ("test", "test-student")):
            name, ids = f"{mode}-{dataset}-{split}-out.csv", ids_of(f"ids-{dataset}-{source}.csv")
            pattern = "id \t Predicted_Sentiment \n" + "".join(f"{i}, [0-4] \n" for i in ids)
            assert re.fullmatch(pattern.encode(), Path("predictions", name).read_bytes())
            assert (folder / name).read_bytes() == Path("predictions", name).read_bytes()
    before, after = (GPT.from_pretrained(m).h[1].mlp["c_fc"].weight for m in (tiny, folder))
    assert torch.equal(before, after) == (mode == "last-linear-layer")


def test_paraphrase_answers_are_its_own_yes_and_no(train, enc):
    train("paraphrase", "--sample", "--no-both_orders", "--para_test_out", "answers.csv")
    lines = Path("answers.csv").read_bytes().decode().splitlines(keepends=True)
    assert lines[0] == "id \t Predicted_Is_Paraphrase \n" and not Path("predictions").exists()
    gpt, rows = GPT.from_pretrained("runs/paraphrase"), (SAMPLE / "quora-test-student.csv")
    for line, row in zip(lines[1:], rows.read_text().splitlines()[1:], strict=True):
        row_id, a, b = row.split("\t")
        logits = gpt(torch.tensor([enc.encode(f"\n{a}\n{b}\nSame?")]))[0, -1]
        answer = max(enc.encode("yes") + enc.encode("no"), key=lambda token: logits[token])
        assert line == f"{row_id}, {answer} \n"


@pytest.mark.parametrize("more", [["--samples", 2], ["--no-rhyme", "--temperature", 0]])
def test_sonnets_have_fourteen_lines(train, command, capsys, more):
    train(*SONNET, *more, "--sonnet_out", "out.txt", "--out_dir", "run")
    text, openings = Path("out.txt").read_text(), read_poems(SAMPLE / "sonnets_held_out.txt")
    assert re.fullmatch(r"--Generated Sonnets-- \n\n\n0\n(.+\n){14}\n\n1\n(.+\n){14}\n", text)
    assert [poem[:3] for poem in read_poems(Path("out.txt"))] == openings
    assert {"dev_chrf", "baseline_chrf", "length_ratio", "dev_perplexity"} < set(metrics("run"))
    capsys.readouterr()
    command("train_sonnet", "--checkpoint", "run", "--prompt", "A\\nB", "--scheme", "ABAB", *more)
    assert re.fullmatch(r"A\nB\n.+\n.+\n", capsys.readouterr().out)


def test_poems_of_ones_own(train):
    Path("poems.txt").write_text("\n\n".join(f"Line {i} of rain\n" * 90 for i in range(3)))
    train("sonnet", "--train", "poems.txt", "--scheme", "AABBC", "--no-rhyme", "--out_dir", "run")
    assert [len(poem) for poem in read_poems(Path("run/generated_sonnets_dev.txt"))] == [5]


@pytest.mark.parametrize(
    "task, header, labels, more",
    [
        ("sentiment", "words,label", ["Spam", "ham", "-1"], ["--prefix_loss", 1]),
        ("sentiment", "words,label", ["2", "10"], FROZEN),
        ("paraphrase", "words,b,label", ["entailment", "not_entailment"], []),
        ("paraphrase", "words,b,label", ["a", "b", "c"], []),
    ],
)
def test_own_data_is_learned_and_predicted_again(
    train, command, capsys, task, header, labels, more
):
    file, columns = write_rows("my.csv", labels, header=header), header.split(",")[:-1]
    recipe = ["--lr", 0.02, "--epochs", 12, "--batch_size", 8, "--template", "{}" * len(columns)]
    recipe += more
    train(
        task, "--train", file, "--test", file, "--text_column", *columns, *recipe, "--out_dir", "r"
    )
    predicted = table("r/test-predictions.csv")
    assert [row["prediction"] for row in predicted] == [labels[i % len(labels)] for i in range(60)]
    assert metrics("r")["dev_accuracy"] == 1 and not list(Path().rglob("*-out*.csv"))

    use = [f"train_{task}", "--checkpoint", "r", "--device", "cpu", "--precision", "fp32"]
    command(*use, "--test", file, "--output", "again.csv")
    assert table("again.csv") == predicted
    pytest.raises(InputError, command, *use, "--test", file, "--output", file).match("exists")
    capsys.readouterr()
    command(*use, "--text", *["it is red number 0 red"] * len(columns))
    assert list(csv.DictReader(io.StringIO(capsys.readouterr().out))) == predicted[:1]


def test_broken_rows_get_predictions_and_text_stays_text(train, capsys):
    write_rows("my.csv", ["Good", "bad"])
    rows = "=a,=1+1,good\n=b,=1+1, BAD\nc,,bad\nd,no label,\ne,it is red number 0 red,Good\n"
    Path("dev.csv").write_text("id,text,label\n" + rows)
    train("sentiment", "--train", "my.csv", "--dev", "dev.csv", "--epochs", 0, "--out_dir", "run")
    assert [row["id"] for row in table("run/dev-predictions.csv")] == ["'=a", "'=b", "c", "d", "e"]
    assert "'=1+1" in [row["text1"] for row in table("run/dev-mistakes.csv")]
    assert sum(map(sum, metrics("run")["confusion"])) == 3
    assert "1 dev rows also stand in train" in capsys.readouterr().out


@pytest.mark.parametrize(
    "args, message",
    [
        (["--train", "one.csv"], "one.csv: training needs two classes"),
        (["--train", "my.csv", "--dev", "other.csv"], "other.csv, line 3: label 'c' is not among"),
        (["--train", "none.csv"], "none.csv: no such file"),
        (["--data_dir", "."], "ids-sst-train.csv: no such file"),
        (["--train", "my.csv", "--sample"], "--sample has no effect"),
        (["--sample", "--freeze", 0, *FROZEN], "--freeze has no effect"),
        (["--sample", "--text", "hi"], "--text has no effect"),
        (["--sample", "--template", "none"], "--template needs"),
        (["--sample", "--use_gpu", "--device", "cpu"], "--use_gpu|no such GPU"),
        (["--checkpoint", "run"], "--model_size has no effect"),
    ],
)
def test_bad_input_stops_before_the_weights_load(command, args, message):
    for name, labels in {"my": "ab", "one": "a", "other": "ac"}.items():
        write_rows(f"{name}.csv", labels)
    with pytest.raises(InputError, match=message):
        command("train_sentiment", "--model_size", "never-loaded", *args)
    assert not Path("runs").exists()


@pytest.mark.parametrize("job", [SST, [*SST, *FROZEN], ["paraphrase", "--sample"]], ids=str)
def test_each_training_flag_changes_the_weights(train, job):
    base = [*job, "--limit", 24, "--batch_size", 4, "--epochs", 1]
    train(*base, "--out_dir", "base")
    changes = dict(lr=0.1, batch_size=5, epochs=0, seed=1, hidden_dropout_prob=0.5, warmup=0.5)
    changes |= dict(clip=1e-6, weight_decay=9) | ({} if FROZEN[0] in job else dict(dropout=0.5))
    changes |= dict(label_smoothing=0.5) if job[0] == "sentiment" else {}
    for name, value in changes.items():
        train(*base, f"--{name}", value, "--out_dir", name)
        assert not same_weights("base/last.pt", f"{name}/last.pt"), name


def test_prefix_loss_on_a_worked_example():
    losses = torch.tensor([0.6, 1.2, 1.8, 0.5])  # rows of three tokens and of one
    right = (-losses).exp()
    logits = torch.stack([1 - right, right], 1).log()
    logits[3] = logits[3].flip(0)
    criterion = torch.nn.CrossEntropyLoss(reduction="none")
    parts = with_prefixes(criterion, logits, torch.tensor([1, 0]), pack([[7, 8, 9], [7]]), 2)
    first = 1.8 + 2 * (1 * 0.6 + 2 * 1.2 + 3 * 1.8) / 6
    assert [parts[:3].sum(), parts[3]] == pytest.approx([first, 0.5 + 2 * 0.5])


def test_the_best_epoch_is_what_is_predicted(train, command):
    write_rows("my.csv", "ab"), write_rows("flipped.csv", "ba")  # training can only make dev worse
    files = ["--train", "my.csv", "--dev", "flipped.csv", "--test", "flipped.csv"]
    train("sentiment", *files, "--template", "{}", "--lr", 0.01, "--epochs", 6, "--out_dir", "run")
    assert metrics("run")["best_epoch"] < 6 and not same_weights("run/best.pt", "run/last.pt")
    assert table("run/test-predictions.csv") == table("run/dev-predictions.csv")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("job", [SST, [*SONNET, "--no-rhyme", "--scheme", "ABAB"]], ids=str)
def test_half_precision_stays_close(train, job, precision):
    for name in ("fp32", precision):
        train(*job, "--limit", 2, "--precision", name, "--out_dir", name)
    assert metrics(precision)["dev_loss"] == pytest.approx(metrics("fp32")["dev_loss"], rel=0.02)
    assert {w.dtype for w in weights(f"{precision}/best.pt").values()} == {torch.float32}


@pytest.mark.parametrize("name", ["train_sentiment", "train_paraphrase", "train_sonnet", "load_hf"])
def test_help(command, capsys, name):
    assert pytest.raises(SystemExit, command, name, "-h").value.code == 0
    assert "--use_gpu" in capsys.readouterr().out
