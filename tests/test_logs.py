"""What a run prints, and what it writes to TensorBoard and eval.csv."""

import re
from pathlib import Path

import pytest
import torch
import toy_envs
from helpers import make_argv, make_toy_flags, read_evaluations, read_scalars, train_run

import td3_continuous as td3


def test_every_episode_is_logged(script):
    train_run(script, total_timesteps=9, learning_starts=2, **make_toy_flags())
    logged = read_scalars()
    assert logged["charts/episodic_return"] == logged["charts/episodic_length"] == [(3, 3), (6, 3), (9, 3)]
    assert {"eval/return_mean", "eval/q_start", "losses/qf_loss", "losses/actor_loss"} <= set(logged)


def test_sps_covers_the_last_log_interval(monkeypatch):
    def get_time():  # a step takes 1 ms up to step 1,000, and 100 ms after that
        steps = len(toy_envs.received_actions)
        return 0.001 * min(steps, 1000) + 0.1 * max(steps - 1000, 0)

    monkeypatch.setattr(td3.time, "perf_counter", get_time)
    train_run(td3, total_timesteps=1100, learning_starts=1099, **make_toy_flags())
    assert [rate for _, rate in read_scalars()["charts/SPS"]] == pytest.approx([1000, 10])


def test_evaluation_reports_q_and_discounted_return(script):
    agent = script.train(script.parse_args(make_argv(run_dir="run", gamma=0.5, **make_toy_flags())))
    (row,) = read_evaluations()
    start = torch.zeros(1, 1)
    assert list(row) == ["step", "return_mean", "return_std", "q_start", "discounted_return", "seconds"]
    assert (row["return_mean"], row["return_std"], row["discounted_return"]) == (3, 0, 1.75)
    assert row["q_start"] == pytest.approx(agent.critics[0](start, agent.actor(start)).item())


def test_console_output_is_ascii_and_has_progress_and_commands(capsys):
    td3.train(td3.parse_args(make_argv(**make_toy_flags())))
    output = "".join(capsys.readouterr())
    (directory,) = Path("runs").resolve().iterdir()
    assert directory.name.startswith("toy_envs-Toy-v0__td3_continuous__1__")
    assert output.isascii()
    for text in (
        f"tensorboard --logdir {directory}",
        "100% | step 60 |",
        "Return: 3.00 +/- 0.00",
        f"--resume {directory}",
    ):
        assert text in output


def test_progress_shows_the_recent_return_and_no_estimate_for_random_steps(capsys):
    train_run(td3, total_timesteps=1010, learning_starts=1000, **make_toy_flags(reward=2))
    random_line, learning_line = (line for line in capsys.readouterr().out.splitlines() if "% | step" in line)
    assert random_line == " 99% | step 1,000 | return 6.00 | random actions"
    assert re.fullmatch(r"100% \| step 1,010 \| return 6.00 \| [\d,]+ steps/s \| 0 min left", learning_line)
