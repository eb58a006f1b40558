"""Calling a script from Python, as a notebook or a hyperparameter search does."""

import copy
import os
import pickle
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    BASE_FLAGS,
    assert_same_state,
    load_checkpoint,
    make_toy_flags,
    read_evaluations,
    terminate_at_step,
    train_run,
)

import td3_continuous as td3


def test_train_takes_a_string_and_returns_the_agent_with_its_results(script):
    args = script.Args(**BASE_FLAGS, run_dir="run", eval_every=30)
    handler = signal.getsignal(signal.SIGINT)
    agent = script.train(args)
    assert agent.folder == Path("run").resolve()
    assert agent.evaluations == read_evaluations()
    assert len(read_evaluations()) == 2
    assert args == script.Args(**BASE_FLAGS, run_dir="run", eval_every=30)
    assert signal.getsignal(signal.SIGINT) is handler


def test_resume_defaults_to_the_saved_flags():
    flags = {"env_kwargs": {"g": 3}, "gamma": 0.9}
    train_run(td3, total_timesteps=31, **flags)
    assert td3.train(td3.Args(resume="run")).evaluations[-1]["step"] == 31
    td3.train(td3.Args(resume="run", total_timesteps=60))
    assert_same_state(load_checkpoint(), train_run(td3, "uninterrupted", **flags))
    with pytest.raises(td3.RunError, match="--gamma cannot change"):
        td3.train(td3.Args(resume="run", gamma=0.99))  # given, although it equals the default


def test_divergence_raises_an_exception_and_the_next_call_trains():
    with pytest.raises(Exception, match="NaN or infinite"):
        td3.train(td3.Args(**BASE_FLAGS | make_toy_flags(reward=1e30)))
    assert td3.train(td3.Args(**BASE_FLAGS | make_toy_flags())).evaluations[-1]["return_mean"] == 3


def test_keyboard_interrupt_saves_and_releases_the_lock():
    with pytest.raises(KeyboardInterrupt):
        td3.train(td3.Args(**BASE_FLAGS | make_toy_flags(crash_at=50, interrupt=True), run_dir="run"))
    assert load_checkpoint()["step"] == 49
    assert td3.train(td3.Args(resume="run")).evaluations[-1]["step"] == 60


def test_train_restores_the_callers_generators_and_settings():
    def seed_generators():
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)

    def draw_numbers():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def get_settings():
        return list(sys.path), torch.get_num_threads(), signal.getsignal(signal.SIGTERM)

    seed_generators()
    expected_draws = [draw_numbers() for _ in range(2)]
    expected_settings = get_settings()
    seed_generators()
    for expected in expected_draws:
        agent = td3.train(td3.Args(**BASE_FLAGS | {"threads": 2}))
        td3.load_agent(agent.folder)
        assert draw_numbers() == expected
        assert get_settings() == expected_settings


def test_numpy_numbers_and_integral_floats_equal_python_numbers():
    flags = {"seed": np.int64(2), "q_lr": np.float64(1e-4), "hidden_sizes": [np.int64(16), 16], "total_timesteps": 3e1}
    td3.train(td3.Args(**BASE_FLAGS | flags | make_toy_flags(length=np.int64(10)), run_dir="run"))
    td3.train(td3.Args(resume="run", total_timesteps=6e1))
    expected = train_run(td3, "expected", seed=2, q_lr=1e-4, **make_toy_flags(length=10))
    assert_same_state(load_checkpoint(), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (make_toy_flags(weights={0: 100.0}), "--env-kwargs.*string keys"),
        (make_toy_flags(goal=np.zeros(2)), "--env-kwargs.*array"),
        ({"batch_size": 2.5}, "--batch-size"),
        ({"env_id": toy_envs.ToyEnv()}, "gymnasium.register"),
        ({"evaluate": "run"}, "load_agent"),
    ],
    ids=["integer keys", "array", "fraction", "env object", "evaluate"],
)
def test_unusable_value_is_refused_before_training(flags, message):
    with pytest.raises(td3.RunError, match=message):
        td3.train(td3.Args(**BASE_FLAGS | flags))
    assert not any(Path().iterdir())


def test_tilde_in_a_path_is_the_home_directory(monkeypatch, tmp_path):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    assert td3.train(td3.Args(**BASE_FLAGS, run_dir="~/run")).folder == tmp_path / "home/run"
    assert td3.train(td3.Args(resume="~/run")).folder == tmp_path / "home/run"
    assert td3.load_agent("~/run/best.pt").args.batch_size == 8


@pytest.mark.parametrize("transfer", [lambda args: args, copy.deepcopy, lambda args: pickle.loads(pickle.dumps(args))])
def test_resume_applies_a_given_default_and_keeps_omitted_flags(transfer):
    train_run(td3, eval_episodes=0)
    args = td3.train(transfer(td3.Args(resume="run", eval_episodes=5))).args
    assert args.eval_episodes == 5
    assert args.total_timesteps == 60


def test_resume_applies_flags_assigned_after_construction():
    train_run(td3, total_timesteps=31)
    args = td3.Args()
    args.resume = "run"
    args.total_timesteps = 40
    assert td3.train(args).evaluations[-1]["step"] == 40


def test_sigterm_saves_the_run_and_restores_the_handler():
    handler = signal.getsignal(signal.SIGTERM)
    with terminate_at_step(td3, 31):
        train_run(td3)
    assert load_checkpoint()["step"] == 31
    assert signal.getsignal(signal.SIGTERM) is handler


def test_failed_save_after_a_signal_is_reported(monkeypatch):
    def raise_disk_full(_):
        if len(toy_envs.received_actions) == 5:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(td3.RunError, match="Cannot write"), terminate_at_step(td3, 5):
        train_run(td3, **make_toy_flags())


def test_train_runs_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train_run, td3).result()["step"] == 60
