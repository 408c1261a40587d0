"""Run one training command under each extension, in a process of its own, and print a table.

python -m bench.extensions "" "--lora 8" "--qat int4" -- train_sentiment --dataset sst --limit 500
"""

import sys

from bench.process import measure

COLUMNS = "flags | trained weights | peak GB | tokens/s | best.pt, MB | dev accuracy | dev loss"


def cells(command: list[str]) -> str:
    m = measure(command)
    costs = "{peak_gb:.1f} | {tokens_per_second:,.0f} | {checkpoint_mb:.3g}".format(**m)
    score = "{:.3f} ({:.3f} to {:.3f})".format(m["dev_accuracy"], *m["dev_interval"])
    return f"{m['trained_weights'] / 1e6:.3g}M | {costs} | {score} | {m['dev_loss']:.3f}"


if __name__ == "__main__":
    if "--" not in sys.argv:
        sys.exit(__doc__)
    split = sys.argv.index("--")
    print(f"| {COLUMNS} |\n" + "|---" * 7 + "|")
    for more in sys.argv[1:split]:
        print(f"| {more or 'none'} | {cells(sys.argv[split + 1 :] + more.split())} |", flush=True)
