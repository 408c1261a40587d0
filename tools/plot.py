"""Draw runs' loss and dev curves and each classifier's confusion matrix, or a scaling sweep."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data import InputError
from extras.scaling_laws import Joint, PowerLaw
from training.flags import run_command


def read_log(folder: Path) -> list[dict[str, Any]]:
    if not (folder / "log.jsonl").is_file():
        raise InputError(f"{folder} is not a run's folder: it has no log.jsonl")
    lines = (folder / "log.jsonl").read_text().split("\n")[:-1]  # a live run's last may be partial
    return [json.loads(line) for line in lines]


def draw_loss(ax: Any, log: list[dict[str, Any]], **style: str) -> None:
    steps, losses = (np.array([r[key] for r in log if "loss" in r]) for key in ("step", "loss"))
    if len(steps):
        window = np.ones(max(len(steps) // 30, 1))
        smooth = np.convolve(losses, window, "same") / np.convolve(steps * 0 + 1, window, "same")
        ax.plot(steps, losses, color=style["color"], alpha=0.15)
        ax.plot(steps, smooth, **style)
    ax.set(title="training loss", xlabel="step")


def draw_dev(ax: Any, log: list[dict[str, Any]], key: str, **style: str) -> None:
    if epochs := [record for record in log if key in record]:
        values = np.array([record[key] for record in epochs])
        errors = abs(np.array([r.get("dev_interval", [r[key]] * 2) for r in epochs]).T - values)
        ax.errorbar([r["epoch"] for r in epochs], values, errors, marker="o", capsize=2, **style)
    ax.set(title=key.replace("_", " ") + ", 95% interval" * ("accuracy" in key), xlabel="epoch")
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def draw_confusion(ax: Any, name: str, metrics: dict[str, Any]) -> None:
    counts, labels = np.array(metrics["confusion"]), metrics["labels"]
    ax.imshow(counts, cmap="Blues", vmin=0)
    if len(labels) <= 12:
        for (i, j), n in np.ndenumerate(counts):
            ax.text(j, i, n, ha="center", va="center", color="w" if n > counts.max() / 2 else "k")
        ax.set_xticks(range(len(labels)), labels, rotation=30 * (max(map(len, labels)) > 5))
        ax.set_yticks(range(len(labels)), labels)
    ax.set(title=name, xlabel="predicted", ylabel="label")


def draw_runs(figure: Any, runs: list[Path]) -> None:
    logs = {str(run): read_log(run) for run in runs}
    finished = [run / "metrics.json" for run in runs if (run / "metrics.json").exists()]
    results = {str(path.parent): json.loads(path.read_text()) for path in finished}
    matrices = {name: metrics for name, metrics in results.items() if "confusion" in metrics}
    logged = {key for log in logs.values() for record in log for key in record}
    keys = [key for key in ("dev_accuracy", "dev_perplexity") if key in logged]
    panels = 1 + len(keys) + len(matrices)
    rows, columns = -(-panels // 3), min(panels, 3)
    figure.set_size_inches(4.5 * columns, 4 * rows)
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
    for i, (name, log) in enumerate(logs.items()):
        draw_loss(axes[0], log, color=f"C{i}", label=name)
        for ax, key in zip(axes[1:], keys):
            draw_dev(ax, log, key, color=f"C{i}")
    if axes[0].lines:
        axes[0].legend()
    for ax, (name, metrics) in zip(axes[1 + len(keys) :], matrices.items()):
        draw_confusion(ax, name, metrics)


def draw_scaling(figure: Any, report: dict[str, Any]) -> None:
    def line(ax: Any, runs: list[Any], x: str, y: str, style: str = "o-", **more: Any) -> None:
        ax.plot([run[x] for run in runs], [run[y] for run in runs], style, **more)
        ax.set(xscale="log", xlabel=x, ylabel=y)

    figure.set_size_inches(13.5, 8)
    curves, valleys, sizes, *settings, errors = figure.subplots(2, 3).flat
    runs, held_out = report["runs"], report.get("held_out", [])
    for ax, group, x in ((curves, "width", "compute"), (valleys, "compute", "weights")):
        for value in sorted({run[group] for run in runs}):
            line(ax, [r for r in runs if r[group] == value], x, "loss", label=f"{group} {value:g}")
    budgets = np.array(sorted({run["compute"] for run in runs + held_out}))
    panels = dict(zip(("best lr", "best batch_size"), settings))
    for name, law in report["laws"].items():
        if law:
            label = f"{name}: C ^ {law['exponent']:.2f}"
            panels.get(name, sizes).loglog(budgets, PowerLaw(**law)(budgets), label=label)
    sizes.set(xlabel="compute", ylabel="best weights")
    for name, ax in panels.items():
        line(ax, report.get("best_settings", []), "compute", name.removeprefix("best "), "ko")
    if report["joint"]:
        for label, group in (("fitted", runs), ("held out", held_out)):
            said = [Joint(**report["joint"]).loss(r["weights"], r["compute"]) for r in group]
            errors.plot(said, [run["loss"] for run in group], "o", label=label)
        errors.axline((runs[0]["loss"],) * 2, slope=1, color="grey")
        errors.set(xlabel="loss by the joint fit", ylabel="loss")
    for ax in figure.axes:
        for axis in (axis for axis in (ax.xaxis, ax.yaxis) if axis.get_scale() == "log"):
            axis.set_major_formatter("{x:.3g}")  # the default is TeX, which main() turns off
            axis.get_major_locator().set_params(subs=(1, 2, 5))
            axis.set_minor_formatter("")
        if ax.get_legend_handles_labels()[0]:
            ax.legend()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--out", type=Path, help="the picture (default: plot.png in the first run)")
    args = parser.parse_args(argv)
    try:
        from matplotlib import rcParams
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("plots need matplotlib: pip install matplotlib") from error
    rcParams["text.parse_math"] = False  # a label with dollar signs is text

    figure, fits = Figure(layout="constrained"), args.runs[0] / "fits.json"
    if fits.exists() and len(args.runs) == 1:
        draw_scaling(figure, json.loads(fits.read_text()))
    else:
        draw_runs(figure, args.runs)
    figure.savefig(out := args.out or args.runs[0] / "plot.png", dpi=110)
    print(f"wrote {out}")


if __name__ == "__main__":
    run_command(main)
