"""How a paraphrase run's time and memory grow from a tenth of the rows to all of them.

python -m bench.rows data/quora-train.csv

The file's rows are repeated to the number asked for. The model is tiny, so that the figures show
the work around it, which is the only part that could grow faster than the rows.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from pathlib import Path

from bench.process import measure
from data.formats import to_csv, write_text
from data.tables import Columns, read_table
from load_hf import export
from model import GPT, GPTConfig, load_tokenizer
from train_paraphrase import TEMPLATE
from training import classify, flags

PAIRS = Columns.named(2, None, None)


def main() -> None:
    layout = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("file", type=Path, help="labelled pairs")
    parser.add_argument("--rows", type=flags.number(int, 100), default=283_000)
    args, enc = parser.parse_args(), load_tokenizer()
    source = [[*r.texts, r.label] for r in read_table(args.file, PAIRS, True, "utf-8") if r.label]
    print("| rows | seconds to read and tokenize | to train an epoch and predict them | peak GB |")
    print("|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.redirect_stdout(sys.stderr):
            export(GPT(GPTConfig(n_layer=1, n_head=1, n_embd=16)), "", tiny := Path(scratch, "gpt"))
        file = Path(scratch, "pairs.csv")
        for n in (args.rows // 10, args.rows):
            header = ["question1", "question2", "label"]
            write_text(file, to_csv([header, *itertools.islice(itertools.cycle(source), n)]))
            own = [f"--train={file}", f"--test={file}", f"--model_size={tiny}"]
            run = measure(["train_paraphrase", *own, "--epochs=1", "--batch_size=32"])
            start = time.perf_counter()
            pairs = [row.texts for row in read_table(file, PAIRS, True, "utf-8")]
            classify.encode(enc, TEMPLATE, pairs, GPTConfig.n_positions)
            reading = time.perf_counter() - start
            print(f"| {n:,} | {reading:.1f} | {run['seconds']:.0f} | {run['peak_gb']:.2f} |")


if __name__ == "__main__":
    flags.run_command(main)
