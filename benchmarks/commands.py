"""Time the commands around a short TD3 run, from launch to exit, and print a Markdown table.

Needs the tools and onnx extras: pip install ".[tools,onnx]"
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import tyro

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = ROOT / "td3_continuous.py"
TRAIN_FLAGS = ["--total-timesteps", "1100", "--learning-starts", "1000", "--device", "cpu"]
SWEEP = [ROOT / "benchmarks/sweep.py", "--algorithms", "td3", "--seeds", "1", "--out", "sweep", "--", *TRAIN_FLAGS]
EXPORT = [ROOT / "recipes/export.py", SCRIPT, "run"]
# In order: a command may read the output of an earlier one.
COMMANDS: dict[str, list] = {
    "Python, importing only torch": ["-c", "import torch"],
    "`--help`": [SCRIPT, "--help"],
    "A run of 1,000 random steps and 100 updates": [SCRIPT, *TRAIN_FLAGS, "--threads", "1", "--run-dir", "run"],
    "The same run in a sweep": SWEEP,
    "That sweep again, with nothing left to run": SWEEP,
    "`--evaluate`": [SCRIPT, "--evaluate", "run"],
    "Export to `.pt2`": EXPORT,
    "Export to ONNX": [*EXPORT, "--out", "policy.onnx"],
}


def time_command(arguments: list, directory: str) -> float:
    start_time = time.perf_counter()
    result = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.args} failed:\n{result.stderr}")
    return time.perf_counter() - start_time


def main(repeats: int = 3) -> None:
    """Print each command's median time in seconds."""
    timings: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as directory:
            for name, arguments in COMMANDS.items():
                timings[name].append(time_command(arguments, directory))
    print("| command | seconds |\n|---|---|")
    for name, seconds in timings.items():
        print(f"| {name} | {median(seconds):.1f} |")


if __name__ == "__main__":
    tyro.cli(main)
