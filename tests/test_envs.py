"""Custom environments, and those that Gymnasium registers."""

import math
import os
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import (
    assert_resumes_exactly,
    evaluate_run,
    get_replay_rows,
    get_update_count,
    make_argv,
    make_toy_flags,
    read_evaluations,
    read_scalars,
    resume_run,
    train_run,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sac_continuous as sac
import td3_continuous as td3

REGISTERED_ENV_IDS = ["Pendulum-v1", "MountainCarContinuous-v0"] + [
    spec.id
    for spec in gym.registry.values()
    if "envs.mujoco" in str(spec.entry_point) and spec.version >= 4 and spec.id != "Pusher-v4"
]


def get_received_action(action, **kwargs):
    env = td3.EnvAdapter(td3.Args(**make_toy_flags(**kwargs)))
    env.reset()
    env.step(np.array(action, np.float32))
    return toy_envs.received_actions[-1]


def test_each_dimension_has_its_own_bounds():
    assert get_received_action([0, 0], low=[-1, 10], high=[1, 20]).tolist() == [0, 15]
    assert get_received_action([1, -1], low=[-1, 10], high=[1, 20]).tolist() == [1, 10]


@settings(derandomize=True, max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.floats(-1e4, 1e4), st.floats(0, 1e4), st.sampled_from([-1, 1]), st.sampled_from(["float32", "float64"]))
def test_extreme_actions_stay_within_any_bounds(low, width, action, dtype):
    received = get_received_action([action], low=[low], high=[low + width], dtype=dtype)  # ToyEnv asserts the bounds
    assert received[0] == pytest.approx(low if action < 0 else low + width, abs=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_saturated_actions_are_clipped_in_the_env_and_in_replay(script, dtype):
    noise = {"policy_lr": 0.3} if script is sac else {"exploration_noise": 5}
    stored = get_replay_rows(train_run(script, **noise, **make_toy_flags(low=[-0.1], high=[0.1], dtype=dtype)))[:, 1]
    assert stored.abs().max() == 1
    assert np.allclose(0.1 * stored.numpy(), np.concatenate(toy_envs.received_actions[:60]))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Gymnasium's checker warns about several of these
@pytest.mark.parametrize(
    "kwargs",
    [
        *({"observations": kind} for kind in ("dict", "tuple", "discrete", "integer", "float64", "scalar")),
        {"low": [[-1, 0, 1], [2, 3, 4]], "high": [[1, 2, 3], [4, 5, 6]], "dtype": "float64"},
        {"low": -2, "high": 2},
        {"reward_shape": []},
        {"reward_shape": [1]},
        {"reuse_array": True},
    ],
    ids=str,
)
def test_supported_spaces_train(kwargs):
    state = train_run(td3, total_timesteps=20, env_id="toy_envs:CheckedToy-v0", env_kwargs=kwargs)
    assert get_update_count(state) == 10
    assert read_evaluations()[0]["return_mean"] == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_zero_width_bound_gives_a_constant():
    state = train_run(td3, **make_toy_flags(low=[-1, 2], high=[1, 2]))
    assert {action[1] for action in toy_envs.received_actions} == {2}
    assert get_update_count(state) == 50  # a loss that is not finite would have stopped the run


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"discrete_actions": True}, "not a Box of floats.*DQN"),
        ({"dtype": "int64"}, "not a Box of floats.*Wrap"),
        ({"low": [-math.inf], "high": [math.inf]}, "unbounded.*Declare"),
        ({"low": [0], "high": [math.inf]}, "unbounded.*Declare"),
        ({"low": [-3.4e38], "high": [3.4e38]}, "unbounded.*Declare"),
        ({"observations": "sequence"}, "Sequence.*cannot be flattened"),
        ({"wrong_size": True}, "returned 5 observations, but declares 1"),
    ],
)
def test_unsupported_spaces_raise(kwargs, message):
    with pytest.raises(td3.RunError, match=message):
        train_run(td3, **make_toy_flags(**kwargs))
    assert not Path("run").exists()


def test_endless_episode_is_cut_in_evaluation_with_a_message(capsys):
    assert train_run(td3, **make_toy_flags(length=None))["step"] == 60
    assert read_evaluations()[0]["return_mean"] == 10_000
    assert "cut an episode at 10,000 steps" in capsys.readouterr().out


def test_endless_episode_has_a_bounded_checkpoint_and_resume(capsys):
    state = train_run(
        td3, total_timesteps=10_100, learning_starts=10_099, eval_episodes=0, **make_toy_flags(length=None)
    )
    _, actions, _ = state["episode"]
    assert actions == []
    assert read_scalars()["charts/reward"][-1] == (10_100, 1)
    assert "| reward 1/step |" in capsys.readouterr().out
    toy_envs.received_actions.clear()
    resume_run(td3, total_timesteps=10_105)
    assert len(toy_envs.received_actions) == 5
    assert "a new episode starts" in capsys.readouterr().out


def test_long_episode_seen_in_training_is_evaluated_whole(capsys):
    flags = make_toy_flags(length=10_200, ending="terminated")
    train_run(td3, total_timesteps=10_201, learning_starts=10_200, **flags)
    assert read_evaluations()[0]["return_mean"] == 10_200
    assert evaluate_run(td3).startswith("Return: 10,200.00")
    assert "cut an episode" not in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::UserWarning")  # Gymnasium warns that it cannot copy the spec
def test_env_without_a_spec_is_evaluated():
    assert gym.make("Unpicklable-v0").spec is None
    train_run(td3, env_id="toy_envs:Unpicklable-v0")
    assert read_evaluations()[0]["return_mean"] == 3


def test_each_episode_has_one_reset():
    train_run(td3, total_timesteps=11, eval_episodes=2, **make_toy_flags())
    assert len(toy_envs.reset_seeds) == 4 + 2
    toy_envs.reset_seeds.clear()
    evaluate_run(td3)
    assert len(toy_envs.reset_seeds) == 2
    toy_envs.reset_seeds.clear()
    resume_run(td3, total_timesteps=13)
    assert len(toy_envs.reset_seeds) == 2 + 2


def test_env_module_is_imported_from_the_working_directory(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    name = "my_module"
    Path(f"{name}.py").write_text(f"import gymnasium, toy_envs\ngymnasium.register('{name}-v0', toy_envs.ToyEnv)")
    train_run(td3, env_id=f"{name}:{name}-v0", env_kwargs={"reward": 2})
    assert read_evaluations()[0]["return_mean"] == 6


@pytest.mark.parametrize("env_id", REGISTERED_ENV_IDS)
def test_registered_envs_train_and_resume_exactly(env_id):
    assert get_update_count(assert_resumes_exactly(td3, env_id=env_id, env_kwargs={"max_episode_steps": 9})) == 50


@pytest.mark.parametrize("kind", ["Observation", "Reward"])
def test_normalising_wrapper_is_refused(kind):
    with pytest.raises(td3.RunError, match="recipes/normalise.patch"):
        train_run(td3, env_id="toy_envs:Normalised-v0", env_kwargs={"kind": kind})
    assert not Path("run").exists()


def test_env_kwargs_are_copied_for_each_env():
    state = train_run(td3, env_id="toy_envs:Popping-v0", env_kwargs={"settings": {"reward": 2}})
    assert set(get_replay_rows(state)[:, 2].tolist()) == {2}
    assert read_evaluations()[0]["return_mean"] == 6
    assert td3.load_args("run").env_kwargs == {"settings": {"reward": 2}}


def test_singleton_env_trains_and_is_evaluated_afterwards():
    train_run(td3, env_id="toy_envs:Singleton-v0", eval_episodes=0)
    assert read_evaluations() == []
    assert "Return: 3.00 +/- 0.00 (n = 5)" in evaluate_run(td3)


def test_chdir_in_env_does_not_move_the_run_directory(tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    td3.train(
        td3.parse_args(make_argv(run_dir="run", env_id="toy_envs:Chdir-v0", env_kwargs={"directory": str(elsewhere)}))
    )
    assert Path.cwd() == elsewhere
    assert not any(elsewhere.iterdir())
    os.chdir(tmp_path)
    assert "Return: 3.00" in evaluate_run(td3)
