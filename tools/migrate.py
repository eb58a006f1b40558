"""Convert the run directories of release 1.0 (format 1) to format 2, in place: python tools/migrate.py DIR...

Each file is replaced atomically, and args.json last, so after any stop the same command finishes the job.
"""

import csv
import itertools
import json
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import filelock
import torch
import tyro
from torch import Tensor

Weights = dict[str, Tensor]
KNOWN_KEYS = r"(target_)?(actor\.net|critic\.layers)\.\d+\.(weight|bias)|(actor|critic)_optimizer\..*|log_alpha|noise"


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    temporary_path = path.with_name(".partial")
    with temporary_path.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def unstack_critics(stacked: list[Tensor]) -> list[Tensor]:
    """Weights (n, out, in) and biases (n, out, 1), layer by layer, become nn.Linear's, critic by critic."""
    linear = [tensor.squeeze(2) if i % 2 else tensor for i, tensor in enumerate(stacked)]
    return [tensor[critic].clone() for critic in range(len(stacked[0])) for tensor in linear]


def list_critic_keys(name: str, critic_count: int, layer_count: int) -> list[str]:
    combinations = itertools.product(range(critic_count), range(layer_count), ["weight", "bias"])
    return [f"{name}.{critic}.net.{2 * layer}.{parameter}" for critic, layer, parameter in combinations]


def convert_networks(old: Weights) -> Weights:
    unknown_keys = [key for key in old if not re.fullmatch(KNOWN_KEYS, key)]
    if unknown_keys:
        raise ValueError(f"an edited script added {unknown_keys}, and only that script can read them")
    new = {key: tensor for key, tensor in old.items() if "critic" not in key and "optimizer" not in key}
    for name in "critic", "target_critic":
        stacked = [tensor for key, tensor in old.items() if key.startswith(f"{name}.")]
        new |= zip(
            list_critic_keys(f"{name}s", len(stacked[0]), len(stacked) // 2), unstack_critics(stacked), strict=True
        )
    return new


def convert_adam(old: Weights, name: str, lr: float) -> dict[str, Any]:
    """Format 1 lists every parameter's mean, then every square, then every count of steps."""
    saved = [tensor for key, tensor in old.items() if key.startswith(f"{name}_optimizer.state.")]
    third = len(saved) // 3
    means = saved[:third]
    squares = saved[third : 2 * third]
    steps = saved[-1]
    if name == "critic":
        means = unstack_critics(means)
        squares = unstack_critics(squares)
    count = len(means) if name == "critic" else sum(key.startswith("actor.") or key == "log_alpha" for key in old)
    initial_state = torch.optim.Adam(
        [torch.zeros(()) for _ in range(count)], lr, fused=True, capturable=True
    ).state_dict()
    moments = [{"step": steps.clone(), "exp_avg": m, "exp_avg_sq": s} for m, s in zip(means, squares, strict=True)]
    return initial_state | {"state": dict(enumerate(moments))}


def convert_checkpoint(old: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    agent: dict[str, Any] = convert_networks(old["agent"])
    agent[":actor_optimizer"] = convert_adam(old["agent"], "actor", flags["policy_lr"])
    agent[":critic_optimizer"] = convert_adam(old["agent"], "critic", flags["q_lr"])
    rows = [{name: json.loads(cell) for name, cell in row.items()} for row in csv.DictReader(old["eval_csv"].split())]
    seed, actions, obs = old["episode"]
    return {
        "step": old["step"],
        "seconds": old["seconds"],
        "agent": agent,
        "replay": {":rows": old["replay"], ":added": old["step"]},
        "episode": (seed, actions.tolist(), obs),
        "evaluations": {row["step"]: row for row in rows},
    }


def make_zero_networks(policy: Weights, flags: dict[str, Any]) -> Weights:
    """Return zeros for all networks but the actor, for a run with no checkpoint. They do not affect the policy."""
    first_weight, *_, last_bias = policy.values()
    is_sac = "alpha" in flags
    action_dim = len(last_bias) // 2 if is_sac else len(last_bias)
    critic_count = 2 if is_sac else flags.get("num_critics", 1)
    sizes = [first_weight.shape[1] + action_dim, *flags["hidden_sizes"], 1]
    shapes = []
    for input_size, output_size in itertools.pairwise(sizes):
        shapes += [(output_size, input_size), (output_size,)]

    if is_sac:
        zeros = {"log_alpha": torch.zeros(())}
    else:
        zeros = {f"target_actor.{key}": torch.zeros_like(tensor) for key, tensor in policy.items()}
    for name in "critics", "target_critics":
        keys = list_critic_keys(name, critic_count, len(sizes) - 1)
        zeros |= zip(keys, map(torch.zeros, shapes * critic_count), strict=True)
    if "noise_type" in flags:
        zeros["noise"] = torch.zeros(action_dim)
    return zeros


def migrate_run(directory: Path) -> str:
    metadata = json.loads((directory / "args.json").read_text())
    if metadata.get("format") != 1:
        return "not in format 1, so it is unchanged"
    flags = {name: value for name, value in metadata["flags"].items() if name != "capture_video"}
    checkpoint_path = directory / "checkpoint.pt"
    policy_path = directory / "policy.pt"
    with filelock.FileLock(directory / ".lock", timeout=0):
        old = torch.load(checkpoint_path, map_location="cpu") if checkpoint_path.exists() else {}
        if "evaluations" not in old:  # otherwise an earlier attempt converted the checkpoint
            new = convert_checkpoint(old, flags) if old else None
            if policy_path.exists():  # after a kill it is newer than the checkpoint, and it is what --evaluate used
                actor = torch.load(policy_path)
                agent = convert_networks(old["agent"]) if old else make_zero_networks(actor, flags)
                agent |= {f"actor.{key}": tensor for key, tensor in actor.items()}
                write_atomically(directory / "agent.pt", lambda file: torch.save(agent, file))
            if new:
                write_atomically(checkpoint_path, lambda file: torch.save(new, file))
        text = json.dumps(metadata | {"format": 2, "flags": flags, "code": []}, indent=2)
        write_atomically(directory / "args.json", lambda file: file.write(text.encode()))
    return "converted"


def main(directories: list[Path], /) -> None:
    """Convert runs from format 1 to format 2. Stop them first.

    Args:
        directories: run directories, or directories with runs anywhere below them
    """
    failures = []
    runs: set[Path] = set()
    for directory in directories:
        paths = list(directory.rglob("args.json", recurse_symlinks=True))
        runs.update(path.parent for path in paths)
        if not paths:
            failures.append(f"{directory}: there is no run in or below it")
    for run in sorted(runs):
        try:
            print(f"{run}: {migrate_run(run)}")
        except (OSError, EOFError, RuntimeError, ValueError, LookupError, pickle.UnpicklingError) as error:
            failures.append(f"{run}: not converted, and nothing is lost. {type(error).__name__}: {error!s:.300}")
    if failures or not directories:
        sys.exit("\n".join(failures) or "Name at least one directory of runs.")


if __name__ == "__main__":
    tyro.cli(main)
