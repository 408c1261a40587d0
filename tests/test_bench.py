"""How the whole-job benchmark sets its two sides up. Nothing here trains or is timed."""

from pathlib import Path

import pytest

from bench import job
from tests.helpers import ROOT


@pytest.fixture
def bench(monkeypatch):
    def run(*args):
        monkeypatch.setattr(job, "fetch", lambda *_: None)
        monkeypatch.setattr("sys.argv", ["job", *args, f"--data_dir={ROOT / 'data/sample'}"])
        job.main()

    return run


def test_the_peer_gets_the_seed(bench, monkeypatch):
    seeds = []
    monkeypatch.setattr(job, "run_peer", lambda task, args: seeds.append(args.seed))
    bench("sst", "--peer", "--seed=5")
    assert seeds == [5]


def test_our_rows_double_until_they_reach_the_peers_score(bench, monkeypatch, capsys):
    def rows(path):
        return len(path.read_bytes().splitlines()) - 1

    def measure(command):  # our score is the share of the rows that we are given
        folder = Path(command[-2].removeprefix("--data_dir="))
        assert rows(folder / "quora-dev.csv") == rows(ROOT / "data/sample/quora-dev.csv")
        share = rows(folder / "quora-train.csv") / rows(ROOT / "data/sample/quora-train.csv")
        peer = "--peer" in command
        return {"dev_accuracy": 0.4 if peer else share, "seconds": 30 if peer else 10}

    monkeypatch.setattr(job, "measure", measure)
    bench("quora")
    table = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[1], row[-1]) for row in table] == [("25%", "3.00x"), ("50%", "3.00x")]
