"""Time our scripts beside Stable-Baselines3 and SBX on the same work, and print a Markdown table.

Every implementation runs through its command line, in a fresh process, and is timed from inside the environment.
The processes alternate in short rounds, so that a change in the machine's load affects all.
The peers need benchmarks/requirements.txt, in this interpreter or in the one that --peer-python names.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
import tyro
from command_line import parse_with_script_flags
from timed_env import REPORT_PREFIX

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
Algorithm = Literal["ddpg", "td3", "sac"]
IMPLEMENTATIONS = ("ours", "compiled", "sb3", "sbx")
PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}
# Multiplications of a (batch, width) by a (width, width) matrix in one update, forward and backward. TD3's is a mean.
MATMUL_COUNTS = {"ddpg": 10, "td3": 11.5, "sac": 16}


@dataclasses.dataclass
class Case:
    env_id: str = "Hopper-v4"
    batch_size: int = 256
    width: int = 256
    updates_per_step: int = 1
    random_steps: int = 1000
    runs_at_once: int = 1
    one_core: bool = False  # as in a sweep


CASES = {
    "hopper": Case(),
    "one-core": Case(one_core=True),
    "walker": Case(env_id="Walker2d-v5"),
    "walker-one-core": Case(env_id="Walker2d-v5", one_core=True),
    "pendulum": Case(env_id="Pendulum-v1"),
    "ant": Case(env_id="Ant-v5"),
    "humanoid": Case(env_id="Humanoid-v5"),
    "batch-64": Case(batch_size=64),
    "batch-2560": Case(batch_size=2560),
    "width-1024": Case(width=1024),
    "updates-10": Case(updates_per_step=10),
    "full-buffer": Case(random_steps=1_000_000),
    "two-at-once": Case(runs_at_once=2),
}


@dataclasses.dataclass
class Args:
    """Time our scripts beside Stable-Baselines3 and SBX. Flags after -- go to our scripts only."""

    cases: tuple[tyro.extras.literal_type_from_choices(list(CASES)), ...] = ("hopper",)  # type: ignore[valid-type]
    algorithms: tuple[Algorithm, ...] = ("ddpg", "td3", "sac")
    contenders: tuple[str, ...] = IMPLEMENTATIONS  # what to time; compiled is ours with --compile; or an edited copy
    peer_python: str = sys.executable  # the interpreter that runs sb3 and sbx
    device: Literal["cpu", "cuda"] = "cpu"
    repeats: int = 30  # rounds; each one times every implementation
    seconds: float = 0.3  # of steady learning in each timing

    def __post_init__(self) -> None:
        for name in self.contenders:
            if name not in IMPLEMENTATIONS and not Path(name).is_file():
                raise ValueError(f"{name} is not {', '.join(IMPLEMENTATIONS)} or the path of a script")
        interpreter = shutil.which(self.peer_python)
        if not interpreter:
            raise ValueError(f"--peer-python {self.peer_python} is not an executable")
        self.peer_python = os.path.abspath(interpreter)  # resolving its symlink would leave the virtual environment


@contextlib.contextmanager
def pin_cores(case: Case) -> Iterator[None]:
    """For a one-core case, pin this process, and so every subprocess that it starts."""
    if not case.one_core:
        yield
        return
    if sys.platform != "linux":
        sys.exit("A one-core case needs Linux, to pin a process.")
    cores = os.sched_getaffinity(0)
    threads = torch.get_num_threads()
    os.sched_setaffinity(0, {max(cores)})
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        yield
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)


def make_command(implementation: str, algorithm: str, case: Case, args: Args) -> list[str]:
    timing_kwargs = {"env_id": case.env_id, "random_steps": case.random_steps, "seconds": args.seconds}
    flags = ["--env-id", "timed_env:Timed-v0", "--env-kwargs", json.dumps(timing_kwargs), "--device", args.device]
    flags += ["--learning-starts", str(case.random_steps)]
    if case.batch_size != Case.batch_size:  # otherwise an edited copy keeps its own default
        flags += ["--batch-size", str(case.batch_size)]
    flags += f"--hidden-sizes {case.width} {case.width} --updates-per-step {case.updates_per_step}".split()
    if implementation in PEERS:
        return [args.peer_python, str(BENCHMARK_DIRECTORY / "peers.py"), PEERS[implementation], algorithm, *flags]
    flags += ["--total-timesteps", "1e9", "--eval-every", "1e9"]
    if implementation == "compiled":
        flags.append("--compile")
    if implementation in IMPLEMENTATIONS:
        return [sys.executable, str(BENCHMARK_DIRECTORY.parent / f"{algorithm}_continuous.py"), *flags]
    return [sys.executable, str(Path(implementation).resolve()), *flags]


class Timer:
    """The processes of one implementation, which run only during start-up and in time_round."""

    def __init__(self, command: list[str], process_count: int, device: str, stack: contextlib.ExitStack) -> None:
        python_path = os.pathsep.join([str(BENCHMARK_DIRECTORY), os.environ.get("PYTHONPATH", "")])
        env = os.environ | {"PYTHONPATH": python_path, "JAX_PLATFORMS": device}
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        launch_time = time.perf_counter()
        self.processes: list[Any] = []
        for _ in range(process_count):
            process = Popen(command, cwd=directory, env=env, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True)
            self.processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        self.reports = [read_report(process) for process in self.processes]
        self.start_up_seconds = time.perf_counter() - launch_time
        self.rates: list[float] = []

    def time_round(self) -> None:
        """Record the steps per second; of concurrent runs, the slowest one's."""
        for process in self.processes:
            print(file=process.stdin, flush=True)
        self.reports = [read_report(process) for process in self.processes]
        self.rates.append(min(report["steps_per_second"] for report in self.reports))


def read_report(process: Any) -> dict[str, float]:
    output = ""
    for line in process.stdout:
        if REPORT_PREFIX in line:
            return json.loads(line.partition(REPORT_PREFIX)[2])
        output += line
    sys.exit(f"{process.args} stopped early:\n{output[-2000:]}")


def time_case(algorithm: str, case: Case, args: Args, script_flags: list[str]) -> dict[str, Timer]:
    timers = {}
    with contextlib.ExitStack() as stack:
        for implementation in args.contenders:
            command = make_command(implementation, algorithm, case, args)
            command += [] if implementation in PEERS else script_flags
            timers[implementation] = Timer(command, case.runs_at_once, args.device, stack)
        for _, timer in itertools.product(range(args.repeats), timers.values()):
            timer.time_round()
    return timers


def measure_matmul_limit(algorithm: str, case: Case, device: str) -> float:
    """Return the steps per second if the hidden layers' matmuls, on the fastest float32 kernel, were the only work."""
    batch_count = 8
    repeat_count = 10
    left = torch.randn(batch_count * case.batch_size, case.width, device=device)
    right = torch.randn(case.width, case.width, device=device)
    expected = left.double() @ right.double()
    timings = []
    for kernel in ("none", "bf16") * 3:  # torch's default, and oneDNN, which counts only where it stays in float32
        torch.backends.mkldnn.matmul.fp32_precision = kernel  # type: ignore[attr-defined]
        product = left @ right
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            torch.mm(left, right, out=product)
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start_time
        if torch.allclose(product.double(), expected, rtol=0, atol=2e-3):
            timings.append(seconds / (batch_count * repeat_count))
    torch.backends.mkldnn.matmul.fp32_precision = "none"  # type: ignore[attr-defined]
    return 1 / (min(timings) * MATMUL_COUNTS[algorithm] * case.updates_per_step * case.runs_at_once)


def format_ratio(timer: Timer, reference: Timer) -> str:
    """Return the median and the quartiles of the ratio within each round."""
    lower, median, upper = np.quantile(np.divide(timer.rates, reference.rates), [0.25, 0.5, 0.75])
    return f"{median:.2f} ({lower:.2f} to {upper:.2f})"


def main(args: Args, script_flags: list[str]) -> None:
    references = [name for name in args.contenders if name in PEERS] or args.contenders[:1]
    header = ["case", "algorithm", "implementation", "steps/s", *(f"÷ {name}" for name in references)]
    header += ["matmul limit", "random steps/s", "start-up s", "peak MB"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for case_name, algorithm in itertools.product(args.cases, args.algorithms):
        case = CASES[case_name]
        with pin_cores(case):
            timers = time_case(algorithm, case, args, script_flags)
            matmul_limit = measure_matmul_limit(algorithm, case, args.device)
        for implementation, timer in timers.items():
            row = [
                case_name,
                algorithm,
                implementation,
                f"{np.median(timer.rates):,.1f}",
                *(format_ratio(timer, timers[name]) for name in references),
                f"{matmul_limit:,.0f}",
                f"{timer.reports[0]['random_steps_per_second']:,.0f}",
                f"{timer.start_up_seconds:.1f}",
                f"{timer.reports[0]['peak_megabytes']:,.0f}",
            ]
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main(*parse_with_script_flags(Args))
