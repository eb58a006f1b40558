import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import sweep
from helpers import (
    ROOT,
    assert_same_state,
    load_checkpoint,
    read_evaluations,
    read_files,
    requires_posix,
    start_python,
    train_run,
    wait_for_exit,
)

import td3_continuous as td3

FLAGS = "--learning-starts 10 --batch-size 8 --hidden-sizes 16 16 --eval-episodes 1 --device cpu"


def start_sweep(grid, flags):
    return start_python(
        ROOT / "benchmarks/sweep.py", *f"--out out --env-ids Pendulum-v1 {grid} -- {FLAGS} {flags}".split()
    )


def test_sweep_continues_after_a_failure_and_skips_finished_runs():
    shutil.copy(td3.__file__, "mine.py")
    Path("broken.py").write_text("raise RuntimeError('my mistake')")
    output = wait_for_exit(start_sweep("--algorithms broken.py mine.py --seeds 1 2", "--total-timesteps 60"), 1)
    assert "Failed: Pendulum-v1__broken__1" in output
    assert "my mistake" in output
    assert "2 of 4 runs" in output
    assert_same_state(load_checkpoint("out/Pendulum-v1__mine__2"), train_run(td3, seed=2))

    before = read_files("out/Pendulum-v1__mine__1")
    assert "2 of 2 runs" in wait_for_exit(start_sweep("--algorithms mine.py --seeds 1 2", "--total-timesteps 60"))
    assert read_files("out/Pendulum-v1__mine__1") == before
    assert "--gamma cannot change" in wait_for_exit(
        start_sweep("--algorithms mine.py --seeds 1", "--total-timesteps 60 --gamma 0.5"), 1
    )


@pytest.fixture
def run_sweep():
    """Runs a sweep of one run that has already finished, on a fake script that crashes if told to."""
    Path("mine.py").write_text("""import json, pathlib, sys
directory = pathlib.Path(sys.argv[-1])
(directory / "args.json").write_text(json.dumps({"code": ["copy.py"]}))
(directory / "copy.py").write_text(pathlib.Path(__file__).read_text())
(directory / "checkpoint.pt").touch()
sys.exit(pathlib.Path("crash").exists())
""")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(*flags):
        sweep.main(sweep.Args(Path("out"), ("mine.py",), seeds=(1,)), list(flags))

    run("--gamma", "0.5")
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_completion_is_read_from_the_run_directory(run_sweep):
    Path("crash").touch()
    run_sweep("--gamma", "0.5")
    shutil.rmtree("out/Hopper-v4__mine__1")
    with pytest.raises(SystemExit, match="resume the rest"):
        run_sweep("--gamma", "0.5")


def test_dropped_flag_or_an_edited_script_is_refused_by_name(run_sweep):
    with pytest.raises(SystemExit, match="was run with --gamma, which this command leaves out"):
        run_sweep()
    Path("mine.py").write_text(Path("mine.py").read_text() + "# edited")
    with pytest.raises(SystemExit, match="other code than .*mine.py"):
        run_sweep("--gamma", "0.5")


def test_stop_on_windows_does_not_kill_the_script(monkeypatch):
    job = sweep.Job(Path("mine.py"), Path("run"), [])
    job.process = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    monkeypatch.setattr(sweep, "os", types.SimpleNamespace(name="nt"))
    job.stop()
    job.process.communicate(b"\n")
    assert job.stopped
    assert job.process.returncode == 0


@requires_posix
def test_stopped_sweep_resumes():
    directory = Path("out/Pendulum-v1__td3_continuous__1")
    process = start_sweep("--algorithms td3 --seeds 1 2 --workers 1", "--total-timesteps 1e6 --eval-every 20")
    while not ((directory / "eval.csv").exists() and read_evaluations(directory)):
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert "0 of 2 runs" in wait_for_exit(process, 1)
    step = load_checkpoint(directory)["step"]
    assert step >= 20
    assert not Path("out/Pendulum-v1__td3_continuous__2").exists()
    wait_for_exit(start_sweep("--algorithms td3 --seeds 1", f"--total-timesteps {step + 9} --eval-every 20"))
    assert_same_state(load_checkpoint(directory), train_run(td3, total_timesteps=step + 9))


@pytest.mark.parametrize(
    ("grid", "flags", "message"),
    [
        ({"algorithms": ("td4",)}, [], "td4 is not"),
        ({"seeds": (1, 1)}, [], "Two runs would share"),
        ({}, ["--seed=3"], "sets --seed itself"),
    ],
)
def test_invalid_grid_is_refused(grid, flags, message):
    with pytest.raises(SystemExit, match=message):
        sweep.main(sweep.Args(Path("out"), **grid), flags)
    assert not Path("out").exists()
