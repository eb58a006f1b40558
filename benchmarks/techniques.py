"""Time TD3's update on the CPU with each technique disabled in turn, and print a Markdown table of their gains.

All variants run in one process and alternate in short rounds, so that a change in the machine's load affects all.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import td3_continuous as td3

UPDATES_PER_ROUND = 10
OBS_DIM = 11  # Hopper's
ACTION_DIM = 3


def drop_arguments(owner: Any, name: str, *argument_names: str) -> Any:
    """Return a patch under which the function owner.name ignores these keyword arguments."""
    function = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{key: value for key, value in kwargs.items() if key not in argument_names})

    return mock.patch.object(owner, name, call)


def drop_compiler_option(name: str) -> Any:
    """Return a patch under which torch.compile ignores this option."""
    compile_function = torch.compile

    def call(function: Any, options: dict[str, Any]) -> Any:
        return compile_function(function, options={key: value for key, value in options.items() if key != name})

    return mock.patch.object(torch, "compile", call)


class Variant(NamedTuple):
    compile: bool
    patch: contextlib.AbstractContextManager = contextlib.nullcontext()


EAGER = Variant(compile=False)
COMPILED = Variant(compile=True)
# The variant with each technique, and the variant without it.
TECHNIQUES = {
    "Fused Adam": (EAGER, Variant(False, drop_arguments(torch.optim, "Adam", "fused", "capturable"))),
    "Only the needed gradients": (EAGER, Variant(False, drop_arguments(torch.Tensor, "backward", "inputs"))),
    "In-place ReLU": (EAGER, Variant(False, drop_arguments(torch.nn, "ReLU", "inplace"))),
    "`--compile`": (COMPILED, EAGER),
    "Its C++ wrapper": (COMPILED, Variant(True, drop_compiler_option("cpp_wrapper"))),
    "No compiler guards": (COMPILED, Variant(True, drop_compiler_option("guard_filter_fn"))),
}


def make_timer(variant: Variant, batch_size: int) -> Callable[[], float]:
    """Return a function that runs one round of updates, and returns its duration in seconds."""
    args = td3.Args(compile=variant.compile)
    device = torch.device("cpu")
    with variant.patch:
        update = td3.GraphedUpdate(td3.Agent(args, OBS_DIM, ACTION_DIM, device), device)
    replay = td3.ReplayBuffer(10_000, OBS_DIM, ACTION_DIM, device)
    replay.rows.uniform_()
    replay.added = len(replay.rows)

    def time_round() -> float:
        with variant.patch:
            start_time = time.perf_counter()
            for index in range(UPDATES_PER_ROUND):
                update(replay.sample(batch_size), update_actor=index % 2 == 1)
            return time.perf_counter() - start_time

    time_round()  # compiles
    return time_round


def main(threads: int = 1, rounds: int = 60, batch_size: int = 256) -> None:
    """Print each technique's gain: the median, over the rounds, of the time without it divided by the time with it."""
    print("| technique | gain |\n|---|---|")
    with td3.configure_process(td3.Args(device="cpu", threads=threads)):
        for name, variants in TECHNIQUES.items():
            time_enabled, time_disabled = (make_timer(variant, batch_size) for variant in variants)
            ratios = [time_disabled() / time_enabled() for _ in range(rounds)]
            print(f"| {name} | {median(ratios) - 1:.1%} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
