"""Invalid input raises an error that names the cause, before training starts."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU, make_argv, start_python, train_run, wait_for_exit

import sac_continuous as sac
import td3_continuous as td3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"env_id": "Hoper-v4"}, "Did you mean"),
        ({"env_id": "Hopper-v2"}, "Hopper-v2"),
        ({"env_id": "Pusher-v4"}, "mujoco<3"),
        ({"env_id": "no_such_module:Env-v0"}, "No module named 'no_such_module'"),
        ({"env_kwargs": {"colour": 1}}, "unexpected keyword argument 'colour'"),
        ({"env_id": "Hopper-v5", "env_kwargs": {"colour": 1}}, "unexpected keyword argument 'colour'"),
        ({"env_kwargs": "{g: 1"}, "--env-kwargs"),
        ({"env_kwargs": "[1]"}, "--env-kwargs"),
        ({"gamma": 1.5}, "--gamma"),
        ({"tau": "nan"}, "--tau"),
        ({"q_lr": "inf"}, "--q-lr"),
        ({"batch_size": 0}, "--batch-size"),
        ({"batch_size": 2.5}, "--batch-size"),
        ({"hidden_sizes": [16, 0]}, "--hidden-sizes"),
        ({"seed": -1}, "--seed"),
        ({"device": "cuda:99"}, "--device"),
        ({"device": "mps"}, "--device mps is not available"),
        ({"device": "meta"}, "--device meta is not available"),
        ({"device": "gpu"}, "--device"),
        ({"eval_episodes": -1}, "--eval-episodes"),
        ({"learning_starts": 60}, "--learning-starts leaves no update"),
        ({"buffer_size": "1e16"}, "Lower --buffer-size"),  # exceeds the address space, so overcommit cannot grant it
    ],
    ids=str,
)
def test_invalid_flag_error_names_the_cause(flags, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        td3.main(make_argv(run_dir="run", **flags))
    message = f"{stop.value.code}{capsys.readouterr().err}"
    assert stop.value.code
    assert cause in message
    assert len(message.splitlines()) < 20
    assert not Path("run").exists()


def test_numeric_flags_are_range_checked(script):
    numeric_flags = [
        name for name, value in vars(script.Args()).items() if type(value) in (int, float) or name == "alpha"
    ]
    for name in numeric_flags:
        with pytest.raises(script.RunError, match=f"--{name.replace('_', '-')} is invalid.*must be from"):
            train_run(script, **{name: -1})


def test_path_flags_are_mutually_exclusive():
    with pytest.raises(td3.RunError, match="Pass only one of"):
        td3.train(td3.Args(run_dir="one", resume="other"))


def test_fixed_temperature_with_a_target_entropy_is_refused():
    with pytest.raises(sac.RunError, match="--target-entropy"):
        train_run(sac, alpha=0.2, target_entropy=-1)


def test_run_error_prints_one_line():
    (line,) = wait_for_exit(start_python(td3.__file__, "--env-id", "Hoper-v4"), 1).splitlines()
    assert line.startswith("Cannot make Hoper-v4")
    assert "Hopper" in line


def test_exception_in_env_code_propagates():
    with pytest.raises(TypeError, match="has no len"):
        train_run(td3, env_id="toy_envs:Faulty-v0")
    Path("broken_module.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        train_run(td3, env_id="broken_module:Env-v0")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_untouched_buffer_rows_use_no_memory():
    def read_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    resident_bytes = read_resident_bytes()
    replay = td3.ReplayBuffer(10**6, 100, 17, CPU)
    replay.add(np.zeros(100), np.zeros(17), 0, np.zeros(100), False)
    replay.sample(256)
    assert read_resident_bytes() - resident_bytes < 0.1 * replay.rows.nbytes


def test_pendulum_needs_no_mujoco():
    code = f"import runpy, sys; sys.modules['mujoco'] = None; runpy.run_path({td3.__file__!r}, run_name='__main__')"
    assert "Return: " in wait_for_exit(start_python("-c", code, *make_argv()))
