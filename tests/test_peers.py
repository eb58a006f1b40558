"""Our agents against Stable-Baselines3's, which share no code or reading of the papers with ours."""

import importlib
from pathlib import Path

import curves
import peer_run
import peers
import pytest
import sb3_sac
import sbx_crossq
import sbx_sac
import torch
from helpers import ALGORITHMS, make_agent, make_batch, run_update
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def flatten_weights(agent, name):
    """Return a network's weights as one vector, in the order of Stable-Baselines3's parameters."""
    network = getattr(agent, name)
    if "critic" in name:
        return parameters_to_vector(network.parameters())
    *hidden, weight, bias = network.parameters()
    heads = 2 if hasattr(network, "sample") else 1  # their SAC has one layer for the mean and one for log std
    last = [tensor for head in zip(weight.chunk(heads), bias.chunk(heads), strict=True) for tensor in head]
    return parameters_to_vector(hidden + last)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_updates_match_stable_baselines3(algorithm, float64, monkeypatch):
    script = importlib.import_module(f"{algorithm}_continuous")
    model = peers.make_model("stable_baselines3", algorithm, "Hopper-v5", hidden_sizes=(16, 12))
    model.set_logger(Logger(None, []))
    monkeypatch.setattr("stable_baselines3.common.policies.preprocess_obs", lambda obs, *_, **__: obs)  # keep float64
    agent = make_agent(script, obs_dim=11)
    networks = {"actor": model.actor, "critics": model.critic, "target_critics": model.critic_target}
    if algorithm == "sac":
        model.actor.action_dist.epsilon = 0  # they add 1e-6 inside the tanh correction
        model.critic.optimizer.param_groups[0]["eps"] /= 2  # they halve the loss, which only Adam's eps can notice
    else:
        networks["target_actor"] = model.actor_target
    for name, network in networks.items():
        vector_to_parameters(flatten_weights(agent, name).detach(), network.parameters())

    for count in range(1, 101):
        batch = make_batch(script, obs_dim=11)
        obs, action, reward, next_obs, terminated = batch
        samples = ReplayBufferSamples(obs, action, next_obs, terminated[:, None], reward[:, None])
        monkeypatch.setattr(model.replay_buffer, "sample", lambda *_, samples=samples, **__: samples)
        with torch.random.fork_rng():  # both draw the same noise
            noises = [torch.randn_like(action), torch.randn_like(action)]  # their SAC uses these in the other order
        monkeypatch.setattr("torch.distributions.normal._standard_normal", lambda *_, n=noises, **__: n.pop())
        with torch.random.fork_rng():
            model.train(gradient_steps=1)
        run_update(agent, batch, count)

    for name, network in networks.items():
        expected = parameters_to_vector(network.parameters())
        torch.testing.assert_close(flatten_weights(agent, name), expected, rtol=0, atol=1e-10)
    if algorithm == "sac":
        assert agent.log_alpha.item() == pytest.approx(model.log_ent_coef.item(), abs=1e-10)


def test_peer_run_directory_is_readable_by_plot():
    args = peer_run.Args(Path("run"), "Pendulum-v1", total_timesteps=25, learning_starts=20, eval_every=10, threads=1)
    peer_run.train(args, sb3_sac.PEER)
    run = curves.read_run(Path("run"))
    assert run.finished
    assert list(run.rows) == [10, 20, 25]
    returns = [row["return_mean"] for row in run.rows.values()]
    assert returns[0] == returns[1] != returns[2]  # the same episodes each time, and the actor that is being trained
    with pytest.raises(peer_run.sac.RunError, match="Choose a new --run-dir"):
        peer_run.train(args, sb3_sac.PEER)


def test_converted_sbx_networks_have_equal_outputs():
    pytest.importorskip("sbx")
    model = peers.make_model("sbx", "sac", "Hopper-v5", hidden_sizes=(16, 8))
    agent = peer_run.Agent(*sbx_sac.get_networks(model))
    obs = torch.randn(4, 11)
    action = model.predict(obs.numpy(), deterministic=True)[0]
    critics = model.policy.qf_state
    torch.testing.assert_close(agent.act(obs, explore=False), torch.tensor(action))
    torch.testing.assert_close(
        agent.get_value(obs), torch.tensor(critics.apply_fn(critics.params, obs.numpy(), action)[0].tolist())
    )


def test_converted_crossq_networks_have_equal_outputs():
    pytest.importorskip("sbx")
    model = sbx_crossq.make_model("Hopper-v5", seed=1, learning_starts=10)
    model.learn(30)  # so that the running statistics are not the initial ones
    agent = peer_run.Agent(*sbx_crossq.get_networks(model))
    obs = torch.randn(4, 11)
    action = model.predict(obs.numpy(), deterministic=True)[0]
    critics = model.policy.qf_state
    q = critics.apply_fn({"params": critics.params, "batch_stats": critics.batch_stats}, obs.numpy(), action)
    torch.testing.assert_close(agent.act(obs, explore=False), torch.tensor(action))
    torch.testing.assert_close(agent.get_value(obs), torch.tensor(q[0].tolist()))
