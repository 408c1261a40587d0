"""Run gpt2lab beside its peers, in turns, and print speed and memory as ratios.

Each contender lives in a process of its own, so that its peak memory is its own. A figure is the
best of --rounds turns, after one to warm up.
"""

import argparse
import contextlib
import importlib.util
import io
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench.contenders import CONTENDERS
from bench.process import RSS_UNIT
from bench.workloads import TASKS, Task, batches_of, rows_like
from load_hf import export
from model import GPT, GPTConfig
from training import flags
from training.device import Device, flops_per_token

JOBS = ["train", "predict", "sample", "start"]
FIRST_TOKEN = """import sys; from transformers import AutoModelForCausalLM, AutoTokenizer
ids = AutoTokenizer.from_pretrained(sys.argv[1])("Hi", return_tensors="pt").to(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).to(sys.argv[2])
model.generate(**ids, max_new_tokens=1)"""
contender: Any = None  # of this worker process


def set_up(name: str, folder: str, args: Namespace) -> None:
    global contender
    contender = CONTENDERS[name](folder, args)


def turn(method: str, *args: Any) -> float:
    """Tokens a second."""
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):  # no progress lines
        tokens = getattr(contender, method)(*args) or 0
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return tokens / (time.perf_counter() - start)


def peak_memory() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT / 1e9


def cells(values: dict[str, float], digits: int = 0, inverse: bool = False) -> str:
    """Each contender's figure; after a peer's, how many times better ours is."""
    ours, *peers = values.values()
    ratios = [f"{p:,.{digits}f} ({p / ours if inverse else ours / p:.2f}x)" for p in peers]
    return " | ".join([f"{ours:,.{digits}f}", *ratios])


def compare(
    job: str, cases: dict[str, Any], names: list[str], folder: str, args: Namespace
) -> None:
    """`cases` gives, by title, the arguments of the warm-up and of a turn, and the limit."""
    print(f"\n| {job}, tokens/s | {' | '.join(names)} | share of the limit |")
    print("|---" * (len(names) + 2) + "|")
    with contextlib.ExitStack() as stack:
        fresh = multiprocessing.get_context("forkserver")  # a child of ours would inherit our peak
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, fresh)) for name in names}
        for name, worker in workers.items():
            worker.submit(set_up, name, folder, args).result()
        ratios = []
        for title, (warm_up, work, limit) in cases.items():
            best = dict.fromkeys(names, 0.0)
            for worker in workers.values():
                worker.submit(turn, "prepare", job, title).result()
                worker.submit(turn, job, *warm_up).result()
            for _ in range(args.rounds):
                for name, worker in workers.items():
                    best[name] = max(best[name], worker.submit(turn, job, *work).result())
            ratios.append(best["gpt2lab"] / best["tuned"])
            print(f"| {title} | {cells(best)} | {best['gpt2lab'] / limit:.0%} |", flush=True)
        peaks = {name: worker.submit(peak_memory).result() for name, worker in workers.items()}
    print(f"| peak memory, GB | {cells(peaks, 2, inverse=True)} | |")
    print(f"\nGeometric mean against tuned transformers: {statistics.geometric_mean(ratios):.2f}x")


def first_token(folder: str, device: Device, rounds: int) -> None:
    ours = ["-m", "load_hf", folder, "--prompt=Hi", "--max_new_tokens=1", f"--device={device.kind}"]
    commands = {"gpt2lab": ours, "transformers": ["-c", FIRST_TOKEN, folder, device.kind]}
    best = dict.fromkeys(commands, float("inf"))
    for _ in range(rounds):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
            best[name] = min(best[name], time.perf_counter() - start)
    print("\n| seconds | gpt2lab | transformers |\n|---|---|---|")
    print(f"| a new process, to its first token | {cells(best, 1, inverse=True)} |")


def bandwidth(device: Device) -> float:
    """Bytes a second, reading more than any cache holds."""
    block, times = torch.ones(2**27, device=device.kind), []
    for _ in range(5):
        start = time.perf_counter()
        block.sum().item()
        times.append(time.perf_counter() - start)
    return block.nbytes / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=JOBS, help="default: all")
    add("--model_size", default="gpt2", help="a size or folder; 'random' needs only the vocabulary")
    add("--rounds", type=flags.COUNT, default=2, help="default: 2")
    add("--scale", type=flags.COUNT, help="multiplies the work in a turn (default: 1; on a GPU 20)")
    add("--defaults", action="store_true", help="also train transformers with its default settings")
    add(
        "--compile", action=argparse.BooleanOptionalAction, help="ours and tuned (default: on CUDA)"
    )
    add("--lora", type=flags.COUNT, metavar="RANK", help="train adapters, beside peft")
    add("--quantize", choices=["int8", "int4"], help="sample so, beside CTranslate2's int8")
    flags.add_device_flags(add)
    args = parser.parse_args(namespace=Namespace(max_tokens=None))
    if args.quantize and args.jobs != ["sample"]:
        parser.error("--quantize goes with --jobs sample")
    device = Device(args)
    scale = args.scale or (1 if device.kind == "cpu" else 20)
    gpt = GPT(GPTConfig()) if args.model_size == "random" else GPT.from_pretrained(args.model_size)
    flops, memory = max(device.matmul_flops() for _ in range(10)), bandwidth(device)
    name = (
        torch.cuda.get_device_name()
        if device.kind == "cuda"
        else f"{torch.get_num_threads()} threads"
    )
    print(f"{device} ({name}), torch {torch.__version__}")
    print(f"limits: {flops / 1e9:,.0f} GFLOP/s in a matrix product, {memory / 1e9:,.0f} GB/s")

    forward = flops_per_token(gpt, False)
    both = flops_per_token(gpt, True)
    head = 2 * gpt.wte.weight.numel()
    step_bytes = (
        (forward + head)
        / 2
        * {"int4": 0.75, "int8": 1, "fp32": 4}.get(args.quantize or device.precision, 2)
    )
    cases: dict[str, dict[str, Any]] = {"train": {}, "predict": {}, "sample": {}}
    for title in TASKS:
        limit = flops / ((2 * forward if args.lora else both) + 2 * head * (title == "sonnets"))
        cases["train"][title] = (title, scale), (title, 2 * scale), limit
    for title in ("SST", "CFIMDB"):  # batches out of a whole file that was sorted by length
        size = TASKS[title].batch_size * (1 if device.kind == "cpu" else 8)
        batches = batches_of(TASKS[title]._replace(batch_size=size), 4 * scale, grouped=True)
        cases["predict"][title] = [batches[:1]], [batches], flops / forward
    for n in (1, 12, 96):
        prompts, new = rows_like(Task(8, 16, 0.3, n), n), 32 if device.kind == "cpu" else 128
        step = max(step_bytes / memory, n * (forward + head) / flops)
        limit = n * new / (new * step + sum(map(len, prompts)) * forward / flops)
        cases["sample"][f"{n} prompt{'s' * (n > 1)}"] = (prompts, 2), (prompts, new), limit

    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.redirect_stdout(io.StringIO()):
            export(gpt, "", folder := Path(scratch, "gpt2"))
        del gpt
        for job in args.jobs:
            if job == "start":
                first_token(str(folder), device, args.rounds)
                continue
            names = ["gpt2lab", "tuned", *["default"] * (args.defaults and job == "train")]
            if job == "sample" and importlib.util.find_spec("ctranslate2"):
                names.append("CTranslate2")
            compare(job, cases[job], names, str(folder), args)


if __name__ == "__main__":
    flags.run_command(main)
