"""Runs that release 2.0 made (see format_2/make.py) open with no migration."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    evaluate_run,
    format_return,
    get_replay_rows,
    get_weights,
    load_checkpoint,
    read_evaluations,
    read_scalars,
    resume_run,
    train_run,
)
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def expected_weights(script):
    """Copy the script's fixture to run/, and return release 2.0's weights for it at step 60."""
    directory = ROOT / "tests/format_2" / script.__name__.removesuffix("_continuous")
    shutil.copytree(directory, "run")
    return torch.load(f"{directory}.pt")


def test_saved_agents_repeat_their_evaluations(script):
    rows = read_evaluations()
    assert format_return(rows[-1]) in evaluate_run(script)
    assert format_return(max(rows, key=lambda row: row["return_mean"])) in evaluate_run(script, "run/best.pt")


def test_resume_keeps_the_data_and_reaches_the_same_weights(script, expected_weights, capsys):
    old_rows = get_replay_rows(load_checkpoint())
    old_evaluations = read_evaluations()
    old_returns = read_scalars()["charts/episodic_return"]
    state = resume_run(script, total_timesteps=60)
    assert_close(get_weights(state), expected_weights, rtol=1e-3, atol=1e-4)  # processors round differently
    assert torch.equal(get_replay_rows(state)[10:42], old_rows[10:])  # the first ten are overwritten
    assert read_evaluations()[:-1] == old_evaluations
    assert read_scalars()["charts/episodic_return"][:-2] == old_returns
    assert "new episode" not in capsys.readouterr().out


def test_same_seed_reaches_the_same_weights_from_the_start(script, expected_weights):
    flags = json.loads(Path("run/args.json").read_text())["flags"] | {"total_timesteps": 60}
    state = train_run(script, "fresh", **{name: value for name, value in flags.items() if value is not None})
    assert_close(get_weights(state), expected_weights, rtol=1e-3, atol=1e-4)


def test_checkpoint_with_an_overwritten_row_extends_without_empty_rows(script):
    state = load_checkpoint()
    state["replay"][":added"] += 1  # release 2.0 repeated a step after an error, in a buffer of the run's length
    torch.save(state, "run/checkpoint.pt")
    assert len(get_replay_rows(resume_run(script, total_timesteps=45))) == 45
