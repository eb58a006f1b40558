"""Read run directories, and group the seeds that may be pooled."""

import csv
import dataclasses
import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

IGNORED_FLAGS = {"seed", "checkpoint_minutes", "capture_video"}  # the last is in format 1 only
HARDWARE_FLAGS = {"device", "threads", "compile", "cuda_graphs"}


@dataclasses.dataclass
class Run:
    directory: Path
    script: str
    flags: dict[str, Any]  # and, under "code", the checksums of the script's versions
    rows: dict[int, dict[str, float]]  # eval.csv, by step

    @property
    def last_step(self) -> int:
        return max(self.rows, default=0)

    @property
    def finished(self) -> bool:
        return self.last_step >= self.flags["total_timesteps"]


@dataclasses.dataclass
class Curve:
    """Either finished runs that differ only by seed, or one unfinished run."""

    env_id: str
    label: str
    runs: list[Run]

    def __post_init__(self) -> None:
        self.steps = sorted(set.intersection(*(set(run.rows) for run in self.runs)))
        self.rows_by_run = [[run.rows[step] for step in self.steps] for run in self.runs]

    def truncate(self, column: str, limit: float) -> None:
        """Keep each seed's rows within the limit, and the steps at which every seed is within it."""
        self.rows_by_run = [[row for row in rows if row.get(column, math.nan) <= limit] for rows in self.rows_by_run]
        maxima = self.get_column(column).max(axis=0)
        self.steps = [step for step, maximum in zip(self.steps, maxima, strict=True) if maximum <= limit]

    def get_column(self, name: str) -> np.ndarray:
        """Return an array of shape (seeds, steps)."""
        return np.array([[run.rows[step].get(name, math.nan) for step in self.steps] for run in self.runs])


def parse_float(cell: str | None) -> float:
    try:
        return float(cell or "nan")
    except ValueError:  # a column of notes
        return math.nan


def read_evaluations(path: Path, column: str) -> dict[int, dict[str, float]]:
    """Return the rows of eval.csv that have a value in this column, by step."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.DictReader(file)
        rows = list(reader)
        header = reader.fieldnames or []
    if rows and not {"step", column} <= set(header):
        raise ValueError(f"eval.csv needs the columns step and {column}, separated by commas, but has {header}")
    evaluations = {}
    for row in rows:
        if row[column]:
            values = {name: parse_float(cell) for name, cell in row.items() if name}
            values[column] = float(row[column])  # text in this column is an error
            evaluations[int(float(row["step"]))] = values
    return evaluations


def read_run(directory: Path, column: str = "return_mean") -> Run:
    """Read a run directory of format 1 or 2."""
    metadata = json.loads((directory / "args.json").read_text())
    missing_flags = {"env_id", "seed", "total_timesteps"} - metadata["flags"].keys()
    if missing_flags:
        raise ValueError(f"args.json lacks {sorted(missing_flags)}")
    checksums = "+".join(Path(name).stem.removeprefix("script_") for name in metadata.get("code", []))
    flags = metadata["flags"] | {"code": checksums or "unknown"}
    return Run(directory, metadata["script"], flags, read_evaluations(directory / "eval.csv", column))


def find_runs(directories: list[Path], column: str = "return_mean") -> list[Run]:
    run_directories: set[Path] = set()
    for directory in directories:
        paths = list(directory.rglob("args.json", recurse_symlinks=True))
        if not paths:
            sys.exit(f"There is no run in or below {directory}.")
        run_directories.update(path.parent.resolve() for path in paths)
    runs = []
    for directory in sorted(run_directories):
        try:
            runs.append(read_run(directory, column))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
            print(f"Skipped {directory}. {type(error).__name__}: {error}", file=sys.stderr)
    if not runs:
        sys.exit("None of the runs can be read.")
    return runs


def make_label(run: Run, runs: list[Run], ignored: set[str]) -> str:
    """Name the script, and each flag or code version in which its runs on this environment differ."""
    related_runs = [
        other for other in runs if (other.script, other.flags["env_id"]) == (run.script, run.flags["env_id"])
    ]
    words = [run.script.removesuffix("_continuous").upper() if run.script.endswith("_continuous") else run.script]
    for name, value in run.flags.items():
        if name not in ignored and any(name not in other.flags or other.flags[name] != value for other in related_runs):
            words.append(f"{name}={json.dumps(value, sort_keys=True)}")
    return " ".join(words)


def group_runs(runs: list[Run], against_time: bool) -> list[Curve]:
    ignored = IGNORED_FLAGS if against_time else IGNORED_FLAGS | HARDWARE_FLAGS
    pools: dict[tuple[str, str], dict[int, Run]] = defaultdict(dict)
    unfinished = []
    for run in runs:
        env_id = run.flags["env_id"]
        seed = run.flags["seed"]
        name = make_label(run, runs, ignored)
        if not run.finished:
            unfinished.append(Curve(env_id, f"{name} seed={seed} (unfinished)", [run]))
        elif seed in pools[env_id, name]:
            original = pools[env_id, name][seed]
            print(f"Skipped {run.directory}: it repeats the seed and flags of {original.directory}.", file=sys.stderr)
        else:
            pools[env_id, name][seed] = run
    finished = [Curve(env_id, name, [pool[seed] for seed in sorted(pool)]) for (env_id, name), pool in pools.items()]
    return sorted(finished + unfinished, key=lambda curve: (curve.env_id, curve.label))
