"""Whole runs on real tasks."""

import shutil
from pathlib import Path

from helpers import get_update_count, load_checkpoint, read_evaluations, start_python, train_run, wait_for_exit


def test_pendulum_is_learned(script):
    flags = {"hidden_sizes": [64, 64], "batch_size": 64, "policy_lr": 2e-3, "q_lr": 2e-3, "tau": 0.02, "gamma": 0.98}
    train_run(script, total_timesteps=5000, learning_starts=500, eval_episodes=10, **flags)
    assert read_evaluations()[-1]["return_mean"] > -300  # random actions earn about -1,200


def test_standalone_copy_trains_on_hopper_with_default_flags(script):
    copy = shutil.copy(script.__file__, ".")
    output = wait_for_exit(
        start_python(copy, "--total-timesteps", "4e1", "--threads", 1, PYTHONPATH="", PYTHONIOENCODING="ascii")
    )
    (directory,) = Path("runs").iterdir()
    assert get_update_count(load_checkpoint(directory)) == 30  # a quarter of so short a run is random
    assert "Warning" not in output
    assert "Return: " in output
