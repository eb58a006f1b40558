"""The ingredients of modern_sac.patch and modern_td3.patch."""

import copy
import math

import pytest
import torch
from helpers import (
    CPU,
    get_replay_rows,
    get_weights,
    load_patched_script,
    make_agent,
    make_batch,
    make_toy_flags,
    read_evaluations,
    requires_posix,
    train_run,
)
from torch import nn
from torch.testing import assert_close

pytestmark = requires_posix


@pytest.fixture(params=["sac", "td3"])
def script(request):
    return load_patched_script(f"modern_{request.param}", algorithm=request.param)


def make_scaled_agent(script, **flags):
    agent = make_agent(script, **flags)
    agent.reward_scale.fill_(2)
    return agent


def project_with_loop(target):
    mean = min(max(target, -5), 5)
    densities = []
    for index in range(51):
        atom = -5 + 0.2 * index
        densities.append(math.exp(-((atom - mean) ** 2) / (2 * (0.75 * 0.2) ** 2)))
    return [density / sum(densities) for density in densities]


def test_projection_equals_a_loop(script):
    targets = torch.cat([torch.tensor([-1e9, -5, -4.9, 0, 0.1, 5, 7]), 3 * torch.randn(50)])
    expected = torch.tensor([project_with_loop(target) for target in targets.tolist()])
    assert_close(script.QNetwork(1, 1, [4]).project_target(targets), expected)


def test_projection_keeps_the_mean_between_atoms(script):
    critic = script.QNetwork(1, 1, [4])
    targets = torch.linspace(-4, 4, 1001)
    assert_close(critic.project_target(targets) @ critic.atoms, targets, rtol=0, atol=1e-4)


def test_critic_loss_is_the_cross_entropy_with_the_projected_target(script, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    agent = make_scaled_agent(script, gamma=0.9)
    for network in agent.actor, agent.target_critics:  # so that using the wrong network would show
        for param in network.parameters():
            param.data += 0.3 * torch.randn_like(param)
    before = copy.deepcopy(agent)
    batch = make_batch(script)
    losses = agent.update(batch, update_actor=False)["qf_loss"]

    before.actor.normaliser.update_statistics(batch.obs)
    if hasattr(agent, "log_alpha"):
        next_action, next_log_prob = before.online_actor.sample(batch.next_obs)
        bonus = -0.01 * next_log_prob
    else:
        next_action = before.target_actor(batch.next_obs)
        bonus = torch.zeros(8)
    obs = before.actor.normaliser(torch.cat([batch.obs, batch.next_obs]))
    actions = torch.cat([batch.action, next_action])
    next_qs = [critic(obs, actions)[8:] for critic in before.target_critics]
    for critic, loss in zip(before.critics, losses, strict=True):
        log_probs = critic.compute_logits(obs, actions).log_softmax(dim=1)
        expected = 0
        for row in range(8):
            next_value = min(next_q[row] for next_q in next_qs) + bonus[row]
            target = batch.reward[row] / 2 + 0.9 * (1 - batch.terminated[row]) * next_value
            expected -= torch.tensor(project_with_loop(target.item())) @ log_probs[row] / 8
        assert_close(loss, expected)


@pytest.mark.parametrize("size", [1, 5, 51])  # at 51, a batch and the atoms would broadcast together
@pytest.mark.parametrize("name", ["reward", "terminated", "next_q", "logits", "target_probs"])
def test_shape_guard_covers_each_term(script, name, size):
    def add_dimension(network, method_name):
        method = getattr(network, method_name)
        setattr(network, method_name, lambda *inputs: method(*inputs)[:, None])

    agent = make_scaled_agent(script)
    batch = make_batch(script, size)
    assert agent.update(batch, update_actor=True)["actor_loss"].isfinite()
    if name in batch._fields:
        batch = batch._replace(**{name: getattr(batch, name)[:, None]})
    elif name == "next_q":
        for critic in agent.target_critics:
            add_dimension(critic, "forward")
    else:
        add_dimension(agent.critics[0], "compute_logits" if name == "logits" else "project_target")
    with pytest.raises(ValueError, match=rf"{name} has shape \({size}, 1"):
        agent.update(batch, update_actor=True)


def test_hidden_rows_have_unit_norm_after_an_update(script):
    agent = make_scaled_agent(script)
    agent.update(make_batch(script), update_actor=True)
    for network in agent.online_actor, *agent.critics:
        *hidden_layers, output_layer = (layer for layer in network.net if isinstance(layer, nn.Linear))
        for layer in hidden_layers:
            assert_close(layer.weight.norm(dim=1), torch.ones(layer.out_features))
        assert output_layer.weight.norm(dim=1).max() < 0.9


def test_actor_loss_leaves_the_batch_statistics_unchanged(script):
    agent = make_scaled_agent(script)
    agent.update(make_batch(script), update_actor=True)
    assert [critic.net[1].num_batches_tracked for critic in agent.critics] == [1, 1]
    assert all(module.training for module in agent.modules())


def test_evaluation_uses_the_averaged_actor_and_exploration_the_online_one(script, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    agent = make_scaled_agent(script)
    initial_weight = agent.actor.net[0].weight.clone()
    batch = make_batch(script)
    agent.update(batch, update_actor=True)
    assert_close(agent.actor.net[0].weight, 0.998 * initial_weight + 0.002 * agent.online_actor.net[0].weight)
    assert torch.equal(agent.act(batch.obs, explore=False), agent.actor(batch.obs))
    assert torch.equal(agent.act(batch.obs, explore=True), agent.online_actor(batch.obs))


@pytest.mark.parametrize(("ending", "largest_return"), [("terminated", 1.75), ("truncated", 2)])
def test_reward_scale_follows_the_return_through_time_limits(script, ending, largest_return):
    state = train_run(script, gamma=0.5, **make_toy_flags(reward=-1, ending=ending))
    assert state["agent"]["reward_scale"].item() == pytest.approx(largest_return / 3.5)


@pytest.mark.parametrize("factor", [2**-10, 2**10])  # powers of two scale exactly
def test_reward_units_change_only_the_reported_values(script, factor):
    expected = get_weights(train_run(script, "unscaled", **make_toy_flags()))
    expected["reward_scale"] *= factor
    assert_close(get_weights(train_run(script, **make_toy_flags(reward=factor))), expected, rtol=0, atol=0)
    assert read_evaluations()[0]["q_start"] == factor * read_evaluations("unscaled")[0]["q_start"]


def test_q_start_converges_to_the_discounted_return(script):
    flags = make_toy_flags(reward=100, length=1, ending="terminated", observations="float64")
    train_run(script, total_timesteps=400, batch_size=32, q_lr=0.02, **flags)
    assert read_evaluations()[0]["q_start"] == pytest.approx(100, rel=0.03)


def test_zero_rewards_keep_the_agent_finite(script):
    state = train_run(script, **make_toy_flags(reward=0))
    assert not get_replay_rows(state)[:, 2].any()
    assert all(tensor.isfinite().all() for tensor in get_weights(state).values())
    assert read_evaluations()[0]["q_start"] == pytest.approx(0, abs=1e-6)


def test_replay_favours_recent_rows_linearly(script):
    replay = script.ReplayBuffer(4, 1, 1, CPU)
    for index in range(6):
        replay.add([index], [0], 0, [0], False)
    frequencies = replay.sample(40_000).obs.flatten().long().bincount() / 40_000
    assert_close(frequencies, torch.tensor([0, 0, 1, 3, 5, 7]) / 16, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("flags", "direction"), [({"alpha": 0.002}, 0), ({"target_entropy": 5}, 1), ({"target_entropy": -5}, -1)]
)
def test_temperature_is_learned_unless_it_is_fixed(flags, direction):
    log_alpha = train_run(load_patched_script("modern_sac", algorithm="sac"), **flags)["agent"]["log_alpha"]
    assert (log_alpha - torch.tensor(0.01).log()).sign() == direction
