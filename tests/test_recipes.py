"""Each recipe, applied as docs/recipes.md says, runs, resumes exactly and does what it claims."""

import importlib
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ALGORITHMS,
    BASE_FLAGS,
    PATCH_NAMES,
    ROOT,
    assert_resumes_exactly,
    assert_same,
    assert_same_state,
    evaluate_run,
    format_return,
    get_replay_rows,
    list_algorithms,
    load_checkpoint,
    load_patched_script,
    make_toy_flags,
    read_evaluations,
    read_scalars,
    requires_gpu,
    requires_posix,
    resume_run,
    terminate_at_step,
    train_run,
)

import td3_continuous as td3

pytestmark = requires_posix
NORMALISING_PATCHES = [*(("normalise", name) for name in ALGORITHMS), ("modern_sac", "sac"), ("modern_td3", "td3")]


@pytest.mark.parametrize(
    "flags", [{"compile": True}, pytest.param({"device": "cuda"}, marks=requires_gpu)], ids=["trace", "cuda"]
)
@pytest.mark.parametrize("name", [name for name in PATCH_NAMES if name != "wandb"])
def test_patched_script_runs_as_a_graph_and_resumes_exactly(name, flags, skip_compiler, capsys):
    script = load_patched_script(name, algorithm=list_algorithms(name)[0])
    flags = flags | make_toy_flags(observations="float64", length=7) | {"hidden_sizes": [16]}
    expected = train_run(script, "uninterrupted", **flags | {"compile": False, "cuda_graphs": False})
    with terminate_at_step(script, 31):
        train_run(script, **flags)
    assert_same_state(resume_run(script), expected)
    assert "without a graph" not in capsys.readouterr().out


def test_layer_norm_makes_the_critic_scale_invariant():
    critic = load_patched_script("layer_norm").QNetwork(3, 1, [16, 8])
    obs = 1e4 * torch.randn(8, 3)
    action = torch.zeros(8, 1)
    torch.testing.assert_close(critic(obs, action), critic(10 * obs, action), rtol=0, atol=1e-3)
    assert [type(layer).__name__ for layer in critic.net] == ["Linear", "LayerNorm", "ReLU"] * 2 + ["Linear"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_learning_rates_decay_linearly_to_zero(algorithm):
    def get_learning_rates(state):
        return [state["agent"][f":{name}_optimizer"]["param_groups"][0]["lr"].item() for name in ("actor", "critic")]

    script = load_patched_script("lr_schedule", algorithm=algorithm)
    with terminate_at_step(script, 15):
        train_run(script, policy_lr=4e-4, q_lr=8e-4)
    assert get_learning_rates(load_checkpoint()) == pytest.approx([3e-4, 6e-4])
    assert get_learning_rates(resume_run(script)) == [0, 0]


@pytest.mark.parametrize(("name", "algorithm"), NORMALISING_PATCHES)
def test_normaliser_learns_the_statistics_and_acts_with_them(name, algorithm):
    script = load_patched_script(name, algorithm=algorithm)
    train_run(script, batch_size=64, **make_toy_flags())  # observations are 0, 1 and 2
    agent = script.load_agent("run")
    normalisers = [module for module in agent.modules() if isinstance(module, script.Normaliser)]
    assert normalisers
    obs = torch.randn(4, 1)
    expected = (agent.act(obs, explore=False), agent.get_value(obs))
    for normaliser in normalisers:
        assert normaliser.mean[0] == pytest.approx(1, abs=0.2)
        assert normaliser.var[0] == pytest.approx(2 / 3, abs=0.1)
        normaliser.mean[0] = 5 + 3 * normaliser.mean[0]
        normaliser.var[0] *= 9
    torch.testing.assert_close((agent.act(5 + 3 * obs, explore=False), agent.get_value(5 + 3 * obs)), expected)


@pytest.mark.parametrize(("name", "algorithm"), NORMALISING_PATCHES)
def test_policy_file_includes_the_normaliser(name, algorithm):
    script = load_patched_script(name, algorithm=algorithm)
    agent = script.train(script.Args(**BASE_FLAGS, run_dir="run"))
    actor = script.Actor(3, 1, [16, 16])
    actor.load_state_dict(torch.load("run/policy.pt"))
    obs = torch.randn(4, 3)
    assert torch.equal(actor(obs), agent.act(obs, explore=False))
    stock_actor = importlib.import_module(f"{algorithm}_continuous").Actor(3, 1, [16, 16])
    with pytest.raises(RuntimeError, match="Unexpected key"):
        stock_actor.load_state_dict(torch.load("run/policy.pt"))


@pytest.mark.parametrize(("limit", "rate"), [(3, 1), (2, 0)])  # the toy succeeds at its third step
def test_success_rate_is_logged_in_training_and_evaluation(limit, rate):
    script = load_patched_script("success_rate")
    train_run(script, **make_toy_flags(max_episode_steps=limit))
    assert read_evaluations()[0]["success_rate"] == rate
    assert {value for _, value in read_scalars()["charts/success_rate"]} == {rate}
    assert f"success_rate: {rate}\n" in evaluate_run(script)


def test_wandb_receives_the_scalars_offline(monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path / "cache"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    script = load_patched_script("wandb")
    assert_same_state(assert_resumes_exactly(script), train_run(td3))
    script.wandb.teardown()
    (record,) = Path("uninterrupted/wandb").glob("offline-run-*/*.wandb")
    logged_return = read_evaluations("uninterrupted")[0]["return_mean"]
    assert json.dumps(logged_return).encode()[:12] in record.read_bytes()


def test_fine_tuning_starts_from_the_other_runs_policy():
    train_run(td3, "first", policy_lr=0.01)
    flags = {"start_from": "first/best.pt", "env_kwargs": {"g": 5}, "exploration_noise": 0, "policy_lr": 0}
    script = load_patched_script("fine_tune")
    rows = get_replay_rows(train_run(script, **flags))
    actor = td3.Actor(3, 1, [16, 16])
    assert_same(torch.load("run/policy.pt"), torch.load("first/policy.pt"))
    actor.load_state_dict(torch.load("first/policy.pt"))
    torch.testing.assert_close(rows[:, 3:4], actor(rows[:, :3]))  # in the warm-up too
    shutil.rmtree("first")
    assert resume_run(script, total_timesteps=70)["step"] == 70
    assert format_return(read_evaluations()[-1]) in evaluate_run(script)


def test_bfloat16_rounds_only_the_hidden_layers():
    critic = load_patched_script("bfloat16").QNetwork(3, 1, [16, 16])
    float32_critic = td3.QNetwork(3, 1, [16, 16])
    float32_critic.load_state_dict(critic.state_dict())
    inputs = (torch.linspace(-1, 1, 24).view(8, 3), torch.ones(8, 1))
    q = critic(*inputs)
    exact = float32_critic(*inputs)
    assert 1e-5 < (q - exact).abs().max() < 1e-2
    assert not torch.equal(q, q.bfloat16().float())


def test_randomised_physics_stays_in_range_and_resumes():
    shutil.copy(ROOT / "recipes/randomised.py", ".")
    env_id = "randomised:RandomHopper-v0"
    assert_resumes_exactly(td3, env_id=env_id)
    assert evaluate_run(td3, "stopped", env_kwargs={"spread": 0.5}) != evaluate_run(td3, "stopped")
    env = gym.make(env_id)
    nominal = gym.make("Hopper-v5").unwrapped.model
    for name in ("body_mass", "geom_friction"):
        totals = []
        for seed in range(30):
            env.reset(seed=seed)
            totals.append(getattr(env.unwrapped.model, name).sum())
        ratios = np.array(totals) / getattr(nominal, name).sum()
        assert 0.7 <= ratios.min() < 0.8
        assert 1.2 < ratios.max() <= 1.3
