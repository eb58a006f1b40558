"""The agents against their equations."""

import importlib
import math

import pytest
import torch
from helpers import make_agent, make_batch, run_update
from reference import Reference, copy_critics, copy_network
from torch.testing import assert_close

import ddpg_continuous as ddpg
import sac_continuous as sac
import td3_continuous as td3

NON_DEFAULT_FLAGS = {"gamma": 0.9, "tau": 0.1, "policy_lr": 1e-2, "q_lr": 3e-2}


def set_constant_output(network, values):
    """Make a network ignore its input: its last layer gives these values."""
    *_, weight, bias = network.parameters()
    with torch.no_grad():
        weight.zero_()
        bias.copy_(torch.tensor(values).reshape(bias.shape) if isinstance(values, list) else torch.tensor(values))


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("ddpg", {}),
        ("ddpg", NON_DEFAULT_FLAGS),
        ("td3", {}),
        ("td3", NON_DEFAULT_FLAGS | {"num_critics": 3, "policy_frequency": 3, "policy_noise": 1.0, "noise_clip": 0.9}),
        ("sac", {}),
        ("sac", NON_DEFAULT_FLAGS | {"target_entropy": 5.0}),
        ("sac", NON_DEFAULT_FLAGS | {"alpha": 0.2}),
    ],
)
def test_updates_match_the_reference_implementation(algorithm, flags, float64):
    script = importlib.import_module(f"{algorithm}_continuous")
    agent = make_agent(script, **flags)
    reference = Reference(algorithm, agent.args, agent)
    for count in range(1, 13):
        batch = make_batch(script)
        with torch.random.fork_rng():  # both draw the same noise
            expected = reference.update(*batch)
        metrics = run_update(agent, batch, count)
        assert ("actor_loss" in metrics) == ("actor_loss" in expected)
        assert {name: metrics[name].mean().item() for name in expected} == pytest.approx(expected, rel=1e-9)

    pairs = [(copy_network(agent.actor), reference.actor), (copy_critics(agent.critics), reference.critics)]
    pairs.append((copy_critics(agent.target_critics), reference.target_critics))
    if algorithm == "sac":
        assert agent.log_alpha.item() == pytest.approx(reference.log_alpha.item(), rel=1e-9)
    else:
        pairs.append((copy_network(agent.target_actor), reference.target_actor))
    for network, expected_network in pairs:
        assert_close(network.state_dict(), expected_network.state_dict(), rtol=1e-8, atol=1e-10)


def test_td3_without_its_tricks_is_ddpg():
    results = []
    for script, flags in [(ddpg, {}), (td3, {"num_critics": 1, "policy_frequency": 1, "policy_noise": 0.0})]:
        torch.manual_seed(0)
        agent = make_agent(script, **flags)
        actions = []
        for count in range(1, 9):
            torch.manual_seed(count)
            actions.append(agent.act(torch.randn(1, 5), explore=True))
            run_update(agent, make_batch(script), count)
        results.append((actions, list(agent.parameters())))
    assert_close(*results, rtol=0, atol=0)


def test_defaults_are_the_documented_ones(script):
    expected = {"gamma": 0.99, "tau": 0.005, "policy_lr": 3e-4, "q_lr": 3e-4, "batch_size": 256, "buffer_size": 10**6}
    expected |= {"hidden_sizes": (256, 256), "updates_per_step": 1}
    expected |= {
        ddpg: {"exploration_noise": 0.1, "noise_type": "gaussian"},
        td3: {
            "exploration_noise": 0.1,
            "num_critics": 2,
            "policy_frequency": 2,
            "policy_noise": 0.2,
            "noise_clip": 0.5,
        },
        sac: {"alpha": None, "target_entropy": None},
    }[script]
    assert {name: getattr(script.Args(), name) for name in expected} == expected


@pytest.mark.parametrize(("terminated", "target"), [(0.0, 10.0), (1.0, 1.0)])
def test_only_termination_stops_the_bootstrap(script, terminated, target):
    agent = make_agent(script, gamma=0.9, **({"alpha": 0.0} if script is sac else {}))
    for critic, target_critic in zip(agent.critics, agent.target_critics, strict=True):
        set_constant_output(target_critic, 10.0)
        set_constant_output(critic, 0.0)
    batch = make_batch(script)._replace(reward=torch.ones(8), terminated=torch.full((8,), terminated))
    assert run_update(agent, batch)["qf_loss"].mean().item() == pytest.approx(target**2)


@pytest.mark.parametrize("values", [(2.0, 7.0), (7.0, 2.0)])
@pytest.mark.parametrize(("script", "flags"), [(td3, {}), (sac, {"alpha": 0.0})])
def test_target_uses_the_minimum_over_critics(script, flags, values):
    agent = make_agent(script, gamma=1.0, **flags)
    for critic, target_critic, value in zip(agent.critics, agent.target_critics, values, strict=True):
        set_constant_output(target_critic, value)
        set_constant_output(critic, 0.0)
    batch = make_batch(script)._replace(reward=torch.zeros(8), terminated=torch.zeros(8))
    assert run_update(agent, batch)["qf_loss"].tolist() == [4, 4]


def test_target_noise_differs_by_row_and_dimension_and_is_clipped():
    agent = make_agent(td3)
    target_actions = []
    set_constant_output(agent.target_actor, 0.0)
    agent.target_critics[0].register_forward_pre_hook(lambda _, inputs: target_actions.append(inputs[1]))
    run_update(agent, make_batch(td3, 10_000)._replace(next_obs=torch.ones(10_000, 5)))
    (noise,) = target_actions
    assert noise.abs().max() == 0.5
    assert_close(noise.std(dim=0), torch.full((3,), 0.2), rtol=0.04, atol=0)
    assert_close(noise.T.corrcoef(), torch.eye(3), rtol=0, atol=0.04)


@pytest.mark.parametrize(
    ("script", "flags", "autocorrelation"), [(td3, {}, 0.0), (ddpg, {}, 0.0), (ddpg, {"noise_type": "ou"}, 0.85)]
)
def test_exploration_noise_has_the_right_scale_and_autocorrelation(script, flags, autocorrelation):
    agent = make_agent(script, **flags)
    set_constant_output(agent.actor, 0.0)
    noise = torch.cat([agent.act(torch.zeros(1, 5), explore=True) for _ in range(3000)])
    assert not agent.act(torch.zeros(1, 5), explore=False).any()
    assert (noise[1:] * noise[:-1]).mean() / noise.square().mean() == pytest.approx(autocorrelation, abs=0.03)
    assert (noise[1:] - autocorrelation * noise[:-1]).std() == pytest.approx(0.1, rel=0.03)


@pytest.mark.parametrize(("mean", "expected"), [(10.0, 17.695), (-10.0, 17.695), (0.0, -0.9189)])
def test_tanh_correction_is_exact(mean, expected, monkeypatch):
    actor = sac.Actor(5, 1, [4])
    set_constant_output(actor, [mean, 0.0])
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    assert actor.sample(torch.zeros(1, 5))[1].item() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(("raw", "log_std"), [(9.0, 2.0), (-99.0, -20.0)])
def test_log_std_is_bounded(raw, log_std, monkeypatch):
    actor = sac.Actor(5, 1, [4])
    set_constant_output(actor, [0.0, raw])
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    assert actor.sample(torch.zeros(1, 5))[1].item() == pytest.approx(-log_std - 0.9189, abs=5e-4)


def test_sac_explores_by_sampling_and_is_evaluated_at_its_mean():
    agent = make_agent(sac, action_dim=1)
    set_constant_output(agent.actor, [0.5, -1.0])
    samples = agent.act(torch.zeros(5000, 5), explore=True).atanh()
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((0.5, math.exp(-1)), abs=0.02)
    assert agent.act(torch.zeros(1, 5), explore=False).item() == pytest.approx(math.tanh(0.5))


@pytest.mark.parametrize(("log_std", "increases"), [(-8.0, True), (0.0, False)])
def test_temperature_increases_while_entropy_is_below_its_target(log_std, increases):
    agent = make_agent(sac, action_dim=1)
    set_constant_output(agent.actor, [0.0, log_std])
    assert agent.update(make_batch(sac, action_dim=1))["alpha"] == 1
    assert agent.log_alpha.sign() == (1 if increases else -1)


@pytest.mark.parametrize("script", [td3, sac])
def test_critics_have_independent_default_initialisation(script):
    first, second = (critic.net[0] for critic in make_agent(script, 11, 3, hidden_sizes=[256]).critics)
    for name in ("weight", "bias"):
        assert 0.26 < getattr(first, name).abs().max() <= 14**-0.5
        assert not torch.equal(getattr(first, name), getattr(second, name))
