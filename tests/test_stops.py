"""A run that a signal or an error stops loses no data."""

import contextlib
import errno
import os
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import toy_envs
from helpers import (
    assert_same_state,
    get_replay_rows,
    get_weights,
    load_checkpoint,
    make_argv,
    make_toy_flags,
    read_evaluations,
    read_scalars,
    requires_posix,
    resume_after_delay,
    resume_run,
    start_python,
    train_run,
    wait_for_exit,
)

import td3_continuous as td3

SIGNAL_ENV_FLAGS = {"env_id": "toy_envs:Signalling-v0", "eval_every": 15, "buffer_size": 25}


def start_signalled_run(names, step, directory="run", **variables):
    numbers = " ".join(str(int(getattr(signal, name))) for name in names.split())
    argv = make_argv(run_dir=directory, **SIGNAL_ENV_FLAGS)
    return start_python(td3.__file__, *argv, SIGNAL=numbers, SIGNAL_AT=str(step), **variables)


def read_logs(directory):
    """Return the evaluations and the scalars, without the values that depend on when the process started."""
    rows = [row | {"seconds": 0} for row in read_evaluations(directory)]
    scalars = read_scalars(directory)
    for tag in "charts/SPS", "charts/reward", "eval/seconds":
        scalars[tag] = [step for step, _ in scalars[tag]]
    return rows, scalars


def assert_matches_uninterrupted_run(directory="run"):
    assert_same_state(load_checkpoint(directory), train_run(td3, "uninterrupted", **SIGNAL_ENV_FLAGS))
    assert read_logs(directory) == read_logs("uninterrupted")


@contextlib.contextmanager
def limit_file_size(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@requires_posix
@pytest.mark.parametrize(
    ("names", "step"),
    [
        ("SIGTERM", 4),  # in the warm-up
        ("SIGHUP", 10),  # at its end
        ("SIGTERM SIGINT", 13),  # a sweep forwards Ctrl-C as SIGTERM, which can overtake the SIGINT
    ],
)
def test_signal_saves_at_the_end_of_the_step(names, step):
    exit_code = 128 + getattr(signal, names.split()[-1])
    assert "Traceback" not in wait_for_exit(start_signalled_run(names, step), exit_code)
    assert load_checkpoint()["step"] == step
    resume_after_delay(td3)
    assert_matches_uninterrupted_run()


@requires_posix
def test_sigint_prints_a_quoted_resume_command():
    directory = "it's $HOME; a run"
    command = shlex.split(wait_for_exit(start_signalled_run("SIGINT", 44, directory), 130).splitlines()[-1])
    assert command[0] == sys.executable
    assert 15 <= load_checkpoint(directory)["step"] <= 44
    wait_for_exit(start_python(*command[1:]))
    assert_matches_uninterrupted_run(directory)


@requires_posix
def test_hung_run_holds_the_lock_until_a_second_sigint_saves_it():
    process = start_signalled_run("SIGINT", 13, HANG="1")
    assert "hanging\n" in iter(process.stdout.readline, "")
    with pytest.raises(td3.RunError, match="Another process"):
        resume_run(td3)
    process.send_signal(signal.SIGINT)
    assert "toy_envs.py" in wait_for_exit(process, 130)  # the stack shows where it hung
    assert load_checkpoint()["step"] == 12
    assert resume_run(td3)["step"] == 60


@requires_posix
def test_sigint_does_not_interrupt_the_final_save():
    code = f"""import os, runpy, torch
def save(state, file, save=torch.save):
    for _ in range(5 * (isinstance(state, dict) and state.get("step") == 60)):
        os.kill(os.getpid(), 2)
    save(state, file)
torch.save = save
runpy.run_path({td3.__file__!r}, run_name="__main__")"""
    wait_for_exit(start_python("-c", code, *make_argv(run_dir="run")), 130)
    assert load_checkpoint()["step"] == 60


@requires_posix
def test_killed_run_resumes_from_its_last_checkpoint():
    """It has logged evaluations and episodes that its checkpoint does not know of, and its lock died with it."""
    wait_for_exit(start_signalled_run("SIGKILL", 58), -9)
    assert load_checkpoint()["step"] == 0
    assert read_evaluations()
    assert read_scalars()
    resume_after_delay(td3)
    assert_matches_uninterrupted_run()


@requires_posix
def test_kill_while_saving_leaves_the_previous_checkpoint():
    code = f"""import os, runpy, torch
def save(state, file, save=torch.save):
    if isinstance(state, dict) and state.get("step") == 13:
        file.write(b"half"), file.flush(), os.kill(os.getpid(), 9)
    save(state, file)
torch.save = save
runpy.run_path({td3.__file__!r}, run_name="__main__")"""
    wait_for_exit(start_python("-c", code, *make_argv(run_dir="run", checkpoint_minutes=0, **SIGNAL_ENV_FLAGS)), -9)
    assert load_checkpoint()["step"] == 12
    resume_after_delay(td3, checkpoint_minutes=10)
    assert_matches_uninterrupted_run()
    assert not Path("run/.partial").exists()


def test_env_exception_propagates_and_the_run_is_saved():
    with pytest.raises(ConnectionError, match="disconnected"):
        train_run(td3, **make_toy_flags(crash_at=50))
    assert load_checkpoint()["step"] == 49
    assert resume_run(td3)["step"] == 60


@pytest.mark.parametrize("function", ["evaluate", "reset"])
def test_error_in_the_last_evaluation_or_reset_resumes_and_extends_exactly(function, monkeypatch):
    def raise_in_last_step(*args, **kwargs):
        if len(toy_envs.received_actions) == 30:
            raise ConnectionError
        return original(*args, **kwargs)

    owner = td3 if function == "evaluate" else toy_envs.ToyEnv
    original = getattr(owner, function)
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(owner, function, raise_in_last_step)
        train_run(td3, total_timesteps=30, **make_toy_flags())
    assert len(get_replay_rows(resume_run(td3))) == 30
    assert [row["step"] for row in read_evaluations()] == [30]
    assert_same_state(resume_run(td3, total_timesteps=60), train_run(td3, "uninterrupted", **make_toy_flags()))


@requires_posix
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_file_system_without_locks_is_reported_and_trains(error_number, monkeypatch, capsys):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", raise_error)
    train_run(td3, total_timesteps=20)
    Path("run/.lock").touch()  # as a killed process leaves it
    assert resume_run(td3, total_timesteps=30)["step"] == 30
    assert re.search(f"Cannot lock.*{os.strerror(error_number)}.*no other process", capsys.readouterr().out)


def test_broken_pipe_stops_and_saves_the_run():
    process = start_python(td3.__file__, *make_argv(run_dir="run", total_timesteps=10**6, eval_every=20))
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(timeout=300) != 0
    assert load_checkpoint()["step"] >= 19


def test_full_disk_leaves_the_previous_checkpoint():
    before = train_run(td3, hidden_sizes=[48, 48])
    with limit_file_size(100_000), pytest.raises(td3.RunError, match="Cannot write .*checkpoint.pt.*disk full"):
        resume_run(td3, total_timesteps=70)
    assert_same_state(load_checkpoint(), before)


@pytest.mark.parametrize("size_limit", [0, 100_000])  # for nothing, or for all but the checkpoint
def test_directory_is_reusable_after_a_failed_start(size_limit):
    with limit_file_size(size_limit), pytest.raises(td3.RunError, match="Cannot write"):
        train_run(td3, hidden_sizes=[64, 64])
    assert train_run(td3)["step"] == 60


def test_locked_eval_csv_loses_no_evaluation(monkeypatch):
    def replace(source, target, replace=os.replace):
        if Path(target).name == "eval.csv" and Path(target).exists():
            raise PermissionError("Access is denied")  # as on Windows
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(td3.RunError, match="eval.csv.*open elsewhere"):
        patch.setattr(os, "replace", replace)
        train_run(td3, eval_every=20)
    assert load_checkpoint()["step"] == 20
    time.sleep(1)
    resume_run(td3)
    assert [row["step"] for row in read_evaluations()] == [20, 40, 60]


def assert_saved_files_are_finite():
    state = load_checkpoint()
    tensors = [*get_weights(state).values(), *state["replay"][":rows"], *torch.load("run/agent.pt").values()]
    assert all(tensor.isfinite().all() for tensor in [*tensors, torch.tensor(state["episode"][2])])


@pytest.mark.parametrize("value", ["nan", "inf"])
@pytest.mark.parametrize(("option", "name"), [("reward_offset", "reward"), ("obs_offset", "observation")])
def test_non_finite_env_output_stops_the_run(option, name, value, capsys):
    with pytest.raises(td3.RunError, match=f"{name} is NaN or infinite"):
        train_run(td3, **make_toy_flags(non_finite_at=50, **{option: value}))
    assert "Saved at step 49." in capsys.readouterr().err
    assert load_checkpoint()["step"] == 49
    assert_saved_files_are_finite()


@pytest.mark.parametrize("checkpoint_minutes", [0, 10])
def test_diverging_loss_stops_the_run(script, checkpoint_minutes):
    with pytest.raises(script.RunError, match=r"step \d+, qf_loss is NaN or infinite"):
        train_run(script, checkpoint_minutes=checkpoint_minutes, **make_toy_flags(reward=1e30))
    assert load_checkpoint()["step"] == (0 if checkpoint_minutes else 10)
    assert_saved_files_are_finite()
