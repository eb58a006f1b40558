"""The sweep on a fake Slurm: shell scripts that run one job whenever the queue is queried."""

import os
import sys
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_state, load_checkpoint, requires_posix, start_python, train_run, wait_for_exit

import td3_continuous as td3

pytestmark = requires_posix
ENV_ID = "toy_envs:Signalling-v0"
FLAGS = "--total-timesteps 60 --learning-starts 10 --batch-size 8 --hidden-sizes 16 16 --eval-episodes 1 --device cpu"
COMMANDS = {
    "sbatch": """
        grep -q partition=night "$1" || { echo "invalid partition specified" >&2; exit 1; }
        cp "$1" job.sh && echo "Submitted batch job 7"
    """,
    # The job gets a process group of its own, and SIGNAL_PID=0 signals all of it, as Slurm does.
    "srun": """
        while [ "$1" != "$PYTHON" ]; do shift; done
        echo $$ > job.pid
        SIGNAL_PID=0 exec setsid --wait "$@"
    """,
    "scontrol": 'echo "$@" >> scontrol.log',
    "squeue": """
        [[ " $* " == *" --all "* ]] || exit 0  # the partition is hidden
        export SLURM_JOB_ID=7
        if [ -e scontrol.log ]; then exec bash job.sh >&2; fi
        SIGNAL=15 SIGNAL_AT=30 bash job.sh > job.log &  # pre-empted, and requeued only if it lasts to be killed
        until grep -qs "waiting for Slurm" job.log || ! kill -0 $!; do sleep 0.1; done
        sleep 0.5 && kill -9 "$(cat job.pid)" || exit 0
        wait
        SIGNAL=2 SIGNAL_AT=20 bash job.sh >&2  # warned of the time limit
        if [ -e scontrol.log ]; then echo 7; fi
    """,
}


@pytest.fixture
def submit():
    Path("bin").mkdir()
    for name, body in COMMANDS.items():
        Path("bin", name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        Path("bin", name).chmod(0o755)

    def submit(options):
        argv = f"--algorithms td3 --env-ids {ENV_ID} --seeds 1 --out out {options} -- {FLAGS}".split()
        path = f"{Path('bin').resolve()}:{os.environ['PATH']}"
        return start_python(ROOT / "benchmarks/sweep.py", *argv, PATH=path, PYTHON=sys.executable)

    return submit


def test_job_resumes_after_preemption_and_its_time_limit(submit):
    assert "1 of 1 runs" in wait_for_exit(submit("--partition night --slurm time 5 mem 1G job-name x cpus_per_task 4"))
    options = {"--time=5", "--mem=1G", "--job-name=x", "--cpus-per-task=4", "--requeue", "--signal=INT@120"}
    directives = [line.split()[1] for line in Path("job.sh").read_text().splitlines() if line.startswith("#SBATCH")]
    assert options <= set(directives)
    assert len({directive.split("=")[0] for directive in directives}) == len(directives)
    assert Path("scontrol.log").read_text() == "requeue 7\n"
    directory = "out/toy_envs-Signalling-v0__td3_continuous__1"
    assert Path(f"{directory}.log").read_text().count("Saved at step") == 3
    assert_same_state(load_checkpoint(directory), train_run(td3, env_id=ENV_ID))


def test_rejected_job_reports_the_sbatch_error(submit):
    output = wait_for_exit(submit("--partition day"), 1)
    assert "check --partition" in output
    assert "invalid partition specified" in output
    assert "Traceback" not in output
