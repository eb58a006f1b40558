import re

import pytest
import torch
from helpers import ROOT, make_agent, make_batch, run_update, start_python, wait_for_exit

import sac_continuous as sac

batch_sizes = pytest.mark.parametrize("size", [1, 2, 5])


def expect_shape_error(name, shape, expected):
    return pytest.raises(ValueError, match=name + re.escape(f" has shape {shape}, expected {expected}"))


def test_q_loss_is_elementwise(script):
    agent = make_agent(script)
    for critic in agent.critics:
        critic.register_forward_hook(lambda _, __, q: 0 * q + torch.tensor([1.0, 3.0]))
    batch = make_batch(script, 2)._replace(reward=torch.tensor([1.0, 3.0]), terminated=torch.ones(2))
    assert run_update(agent, batch)["qf_loss"].sum() == 0  # broadcasting gives 2


@batch_sizes
def test_valid_shapes_pass(script, size):
    assert run_update(make_agent(script), make_batch(script, size))["actor_loss"].isfinite()


@batch_sizes
@pytest.mark.parametrize("name", ["reward", "terminated"])
def test_column_in_the_batch_raises(script, size, name):
    batch = make_batch(script, size)
    with expect_shape_error(name, (size, 1), (size,)):
        run_update(make_agent(script), batch._replace(**{name: getattr(batch, name)[:, None]}))


@batch_sizes
@pytest.mark.parametrize(("networks", "name"), [("target_critics", "^next_q"), ("critics", "^q1?")])
def test_column_from_a_critic_raises(script, size, networks, name):
    agent = make_agent(script)
    for critic in getattr(agent, networks):
        critic.register_forward_hook(lambda _, __, q: q[:, None])
    with expect_shape_error(name, (size, 1), (size,)):
        run_update(agent, make_batch(script, size))


@batch_sizes
@pytest.mark.parametrize("reshape", [torch.sum, lambda log_prob: log_prob[:, None]])
@pytest.mark.parametrize(("field", "name"), [("next_obs", "^next_log_prob"), ("obs", "^log_prob")])
def test_log_probability_with_the_wrong_shape_raises(size, reshape, field, name):
    agent = make_agent(sac)
    batch = make_batch(sac, size)
    sample = agent.actor.sample

    def sample_with_wrong_shape(obs):
        action, log_prob = sample(obs)
        return action, reshape(log_prob) if obs is getattr(batch, field) else log_prob

    agent.actor.sample = sample_with_wrong_shape
    with expect_shape_error(name, tuple(reshape(torch.zeros(size)).shape), (size,)):
        agent.update(batch)


def test_guard_raises_under_python_O():
    code = f"""import sys; sys.path.append({str(ROOT)!r}); import helpers, td3_continuous as script
batch = helpers.make_batch(script, 2)
helpers.run_update(helpers.make_agent(script), batch._replace(reward=batch.reward[:, None]))"""
    assert "ValueError: reward has shape (2, 1), expected (2,)" in wait_for_exit(start_python("-O", "-c", code), 1)
