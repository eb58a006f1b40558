"""Run a grid of algorithms, environments and seeds, on this machine or on Slurm.

Run the same command again to skip what is finished and resume the rest. Needs the tools extra: pip install ".[tools]"
"""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import submitit
import tqdm
from command_line import parse_with_script_flags

ROOT = Path(__file__).resolve().parent.parent
CORE_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
RESERVED_FLAGS = {"--env-id", "--seed", "--run-dir", "--resume", "--evaluate"}


@dataclasses.dataclass
class Args:
    """Run every combination of algorithm, environment and seed. Flags after -- go to the scripts."""

    out: Path  # the output directory, with a subdirectory and a log file for each run
    algorithms: tuple[str, ...] = ("ddpg", "td3", "sac")  # ddpg, td3, sac or the path of your own copy of a script
    env_ids: tuple[str, ...] = ("Hopper-v4",)  # Gymnasium ids
    seeds: tuple[int, ...] = (1, 2, 3)  # a run for each
    workers: int = CORE_COUNT  # runs at a time on this machine; use 1 if they share a GPU
    partition: str | None = None  # a Slurm partition: submit the runs there instead
    slurm: dict[str, str] = dataclasses.field(default_factory=dict)  # sbatch options: time 1440 mem 8G gres gpu:1

    def __post_init__(self) -> None:
        if self.workers < 1 or not (self.algorithms and self.env_ids and self.seeds):
            raise ValueError("--workers must be at least 1, and --algorithms, --env-ids and --seeds need a value")


def get_flag_names(words: list[str]) -> set[str]:
    return {re.sub("^--no-", "--", word.split("=")[0].replace("_", "-")) for word in words if word.startswith("--")}


def read_json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_text())
    return {}  # the run then counts as unfinished, and its script reports any damage


@dataclasses.dataclass
class Job:
    """One run. Calling it starts or resumes the run, so it is safe to call again after any stop."""

    script: Path
    directory: Path
    flags: list[str]

    def __post_init__(self) -> None:
        self.log_path = self.directory.with_name(f"{self.directory.name}.log")
        self.record_path = self.directory / "sweep.json"  # this run's flags, and whether it finished with them
        self.process: subprocess.Popen | None = None
        self.stopped = False

    def read_record(self) -> dict[str, Any]:
        return read_json(self.record_path) if (self.directory / "args.json").exists() else {}

    def write_record(self, flags: list[str], finished: bool) -> None:
        self.directory.mkdir(exist_ok=True)
        self.record_path.write_text(json.dumps({"flags": flags, "finished": finished}))

    def is_finished(self) -> bool:
        return self.read_record() == {"flags": self.flags, "finished": True}

    def find_conflicts(self) -> list[str]:
        """Return the changes that a resume would ignore. The script itself refuses a flag that contradicts its run."""
        if not any((self.directory / name).exists() for name in ("checkpoint.pt", "eval.csv")):
            return []
        dropped = get_flag_names(self.read_record().get("flags", [])) - get_flag_names(self.flags)
        conflicts = [f"was run with {name}, which this command leaves out" for name in sorted(dropped)]
        for name in read_json(self.directory / "args.json").get("code", [])[-1:]:
            saved_script = self.directory / name
            if saved_script.exists() and saved_script.read_text("utf-8") != self.script.read_text("utf-8"):
                conflicts.append(f"was run with other code than {self.script} now holds; its copy is {name}")
        return conflicts

    def __call__(self) -> None:
        if self.stopped or self.is_finished():
            return
        resuming = (self.directory / "checkpoint.pt").exists()
        self.write_record(self.read_record().get("flags", self.flags) if resuming else self.flags, finished=False)
        command = [sys.executable, str(self.script), *self.flags, "--resume" if resuming else "--run-dir"]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen([*command, str(self.directory)], stdout=log, stderr=log)
        if self.process.wait() == 0:
            self.write_record(self.flags, finished=True)

    def stop(self) -> None:
        """Ask the script to save and exit. On Windows terminate() would kill it, and Ctrl-C reaches it anyway."""
        self.stopped = True
        if self.process and os.name != "nt":
            self.process.terminate()

    def read_log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def read_progress(self) -> float:
        percentages = re.findall(r"(\d+)% \| step", self.read_log())
        return int(percentages[-1]) / 100 if percentages else 0.0


def make_jobs(args: Args, script_flags: list[str]) -> list[Job]:
    reserved = RESERVED_FLAGS & get_flag_names(script_flags)
    if reserved:
        sys.exit(f"The sweep sets {', '.join(sorted(reserved))} itself; use --env-ids, --seeds and --out.")
    jobs: list[Job] = []
    for seed, env_id, algorithm in itertools.product(args.seeds, args.env_ids, args.algorithms):
        script = ROOT / f"{algorithm}_continuous.py" if algorithm in ("ddpg", "td3", "sac") else Path(algorithm)
        if not script.is_file():
            sys.exit(f"{algorithm} is not ddpg, td3, sac or the path of a script.")
        directory = args.out.resolve() / re.sub(r"[^\w.-]", "-", f"{env_id}__{script.stem}__{seed}")
        if directory in [job.directory for job in jobs]:
            sys.exit(f"Two runs would share {directory}. Give each script its own name, and each value once.")
        flags = ["--threads", "1", "--env-id", env_id, "--seed", str(seed), *script_flags]
        jobs.append(Job(script.resolve(), directory, flags))
    conflicts = [f"{job.directory} {conflict}." for job in jobs for conflict in job.find_conflicts()]
    if conflicts:
        sys.exit("\n".join([*conflicts, "Restore what differs, or use another --out."]))
    return jobs


def monitor_jobs(jobs: list[Job], poll_ended: Callable[[], list[bool]], poll_interval: float) -> None:
    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm.tqdm(total=len(jobs), bar_format=bar_format, smoothing=0, miniters=0) as bar:
        ended = poll_ended()
        while not all(ended):
            done = sum(1 if has_ended else job.read_progress() for job, has_ended in zip(jobs, ended, strict=True))
            if done != bar.n:
                bar.set_postfix_str(f"{sum(ended)} of {len(jobs)} runs ended", refresh=False)
                bar.update(done - bar.n)
            time.sleep(poll_interval)
            ended = poll_ended()
        bar.n = len(jobs)
        bar.postfix = None


def run_locally(args: Args, jobs: list[Job]) -> None:
    def handle_signal(*_: Any) -> None:
        for job in jobs:
            job.stop()

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)
    with ThreadPoolExecutor(args.workers) as pool:
        futures = [pool.submit(job) for job in jobs]
        monitor_jobs(jobs, lambda: [future.done() for future in futures], poll_interval=0.5)
    for future in futures:
        future.result()


def run_on_node(job: Job) -> None:
    """Slurm sends SIGTERM to a job that it pre-empts and requeues, and SIGINT shortly before the time limit."""
    received_signals = []

    def handle_signal(number: int, _: Any) -> None:
        received_signals.append(number)
        job.stop()

    signal.signal(signal.SIGTERM, handle_signal)
    signal.signal(signal.SIGINT, handle_signal)
    job()
    if signal.SIGINT in received_signals and not job.is_finished():
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
    elif received_signals and not job.is_finished():
        # Up to Slurm 23.11, a job that exits in its grace time is not requeued.
        print("Saved, and waiting for Slurm to end the job.", flush=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Event().wait()


def run_on_slurm(args: Args, jobs: list[Job]) -> None:
    # Slurm signals the script too, so the warning is one that makes it save; submitit's usual USR2 would kill it.
    options = {"job_name": "sweep", "time": "1440", "cpus_per_task": "1", "requeue": True, "signal": "INT@120"}
    for name, value in args.slurm.items():
        options[name.replace("-", "_")] = value  # submitit's spelling, so that it replaces any default
    try:
        executor = submitit.SlurmExecutor(args.out / ".slurm")
        executor.update_parameters(partition=args.partition, additional_parameters=options)
        ids = [executor.submit(run_on_node, job).job_id for job in jobs]
    except RuntimeError as error:
        sys.exit(f"Cannot submit to Slurm; check --partition and --slurm. {error}")
    print(f"Submitted Slurm jobs {' '.join(ids)}. They continue if you press Ctrl-C.", flush=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def poll_ended() -> list[bool]:  # from the queue, because submitit's own states need Slurm's accounting
        squeue = ["squeue", "--me", "--all", "--noheader", "--format=%i"]  # --all includes hidden partitions
        queue = subprocess.run(squeue, capture_output=True, text=True)
        return [queue.returncode == 0 and job_id not in queue.stdout.split() for job_id in ids]

    monitor_jobs(jobs, poll_ended, poll_interval=10)


def main(args: Args, script_flags: list[str]) -> None:
    jobs = make_jobs(args, script_flags)
    args.out.mkdir(parents=True, exist_ok=True)
    unfinished = [job for job in jobs if not job.is_finished()]
    if unfinished:
        run_jobs = run_on_slurm if args.partition else run_locally
        run_jobs(args, unfinished)
    unfinished = [job for job in jobs if not job.is_finished()]
    for job in unfinished:
        if not job.stopped:
            print(
                f"Failed: {job.directory.name}. The end of {job.log_path}:",
                *job.read_log().splitlines()[-6:],
                sep="\n    ",
            )
    print(f"{len(jobs) - len(unfinished)} of {len(jobs)} runs are finished.")
    if unfinished:
        sys.exit("Run the same command again to resume the rest.")


if __name__ == "__main__":
    main(*parse_with_script_flags(Args))
