"""Run a training command in a process and a folder of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


def measure(command: list[str]) -> dict[str, Any]:
    """Its metrics, with the process's `seconds`, the `peak_gb` of the CPU's memory, and the
    `checkpoint_mb` of best.pt."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", *command, "--out_dir", folder, "--keep_predictions"]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(argv, stdout=sys.stderr).pid, 0)
        if status:
            sys.exit(f"error: {' '.join(command)} failed")
        costs = {
            "seconds": time.perf_counter() - start,
            "peak_gb": usage.ru_maxrss * RSS_UNIT / 1e9,
        }
        costs["checkpoint_mb"] = sum(f.stat().st_size for f in Path(folder).glob("best.pt")) / 1e6
        return json.loads(Path(folder, "metrics.json").read_text()) | costs
