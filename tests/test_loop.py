"""What each script's training loop stores, and when it updates."""

import numpy as np
import pytest
import torch
import toy_envs
from helpers import CPU, get_replay_rows, get_update_count, have_equal_weights, make_toy_flags, train_run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ddpg_continuous as ddpg
import sac_continuous as sac
import td3_continuous as td3


@pytest.mark.parametrize("reuse_array", [False, True])
def test_replay_has_no_transition_across_a_reset(script, reuse_array):
    rows = get_replay_rows(
        train_run(script, total_timesteps=6, learning_starts=2, **make_toy_flags(reuse_array=reuse_array))
    )
    assert rows[:, [0, 2, 3]].tolist() == [[0, 1, 1], [1, 1, 2], [2, 1, 3]] * 2  # obs, reward, next_obs


@pytest.mark.parametrize(("ending", "stored"), [("truncated", 0), ("terminated", 1), ("both", 1)])
def test_truncation_is_not_stored_as_termination(script, ending, stored):
    rows = get_replay_rows(train_run(script, total_timesteps=6, learning_starts=2, **make_toy_flags(ending=ending)))
    assert rows[:, 4].tolist() == [0, 0, stored] * 2


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(capacity=st.integers(1, 8), added=st.integers(1, 20))
def test_replay_samples_exactly_the_newest_transitions(capacity, added):
    replay = td3.ReplayBuffer(capacity, 1, 1, CPU)
    replay.rows.fill_(-99)
    for i in range(added):
        replay.add([i], [2 * i], 3 * i, [i + 1], i % 2 == 1)
    obs, action, reward, next_obs, terminated = (column.flatten() for column in replay.sample(500))
    assert set(obs.tolist()) == set(range(max(0, added - capacity), added))
    assert torch.equal(
        torch.stack([action, reward, next_obs, terminated]), torch.stack([2 * obs, 3 * obs, obs + 1, obs % 2])
    )


def test_replay_wraps_in_a_run(script):
    rows = get_replay_rows(train_run(script, total_timesteps=10, learning_starts=2, buffer_size=4, **make_toy_flags()))
    assert len(rows) == 4
    assert torch.equal(rows[:, 3], rows[:, 0] + 1)


@pytest.mark.parametrize(("per_step", "frequency"), [(1, 2), (2, 2), (3, 2), (2, 3)])
def test_td3_policy_delay_counts_updates(per_step, frequency, monkeypatch):
    changed = []
    update = td3.Agent.update

    def record_update(agent, batch, **options):
        before = [network.net[-1].bias.clone() for network in (agent.actor, agent.target_critics[0])]
        metrics = update(agent, batch, **options)
        after = [network.net[-1].bias for network in (agent.actor, agent.target_critics[0])]
        changed.append({not torch.equal(*pair) for pair in zip(before, after, strict=True)})
        return metrics

    monkeypatch.setattr(td3.Agent, "update", record_update)
    train_run(td3, total_timesteps=10 + 12 // per_step, updates_per_step=per_step, policy_frequency=frequency)
    assert changed == [{count % frequency == 0} for count in range(1, 13)]


@pytest.mark.parametrize("script", [ddpg, sac])
def test_ddpg_and_sac_have_no_policy_delay(script):
    state = train_run(script, total_timesteps=15, updates_per_step=2)
    assert get_update_count(state) == get_update_count(state, "actor") == 10


def test_networks_may_have_no_hidden_layer():
    assert train_run(td3, hidden_sizes=[])["agent"]["actor.net.0.weight"].shape == (1, 3)


def test_learning_starts_may_be_zero(script):
    assert get_update_count(train_run(script, learning_starts=0, total_timesteps=3)) == 2


@pytest.mark.parametrize("total", [1_000, 10**6])
def test_default_learning_starts_is_at_most_a_quarter_of_the_run(script, total):
    with pytest.raises(ConnectionError):
        script.train(script.Args(run_dir="run", total_timesteps=total, **make_toy_flags(crash_at=1)))
    default = 5_000 if script is sac else 25_000
    assert script.load_args("run").learning_starts == (250 if total == 1_000 else default)


def test_random_steps_cover_the_action_range(script):
    actions = get_replay_rows(train_run(script, total_timesteps=601, learning_starts=600, **make_toy_flags()))[:, 1]
    assert actions.histc(4, -1, 1).min() > 120


def test_training_explores_and_evaluation_does_not(script):
    train_run(script, total_timesteps=16, policy_lr=0, eval_episodes=2, **make_toy_flags())
    training_actions, evaluation_actions = np.split(np.concatenate(toy_envs.received_actions), [16])
    assert len(set(training_actions[10:])) == 6  # two episodes with the same observations and policy
    assert evaluation_actions[:3].tolist() == evaluation_actions[3:].tolist()


@pytest.mark.parametrize("step", [11, 12, 13])
def test_ou_noise_is_zero_only_at_the_start_of_an_episode(step):
    state = train_run(ddpg, noise_type="ou", total_timesteps=step, **make_toy_flags())
    assert (state["agent"]["noise"] == 0) == (step % 3 == 0)


def test_sac_does_not_depend_on_the_units_of_actions():
    states = [train_run(sac, f"run{bound}", **make_toy_flags(low=[-bound], high=[bound])) for bound in (0.1, 1, 100)]
    assert len({state["agent"]["log_alpha"].item() for state in states} - {0}) == 1


def test_each_immutable_flag_changes_the_weights(script):
    changes = {"learning_starts": 20, "buffer_size": 12, "batch_size": 9, "gamma": 0.5, "tau": 0.5, "policy_lr": 0.01}
    changes |= {"q_lr": 0.01, "hidden_sizes": [16, 8], "updates_per_step": 2, "seed": 2, "env_kwargs": {"g": 2}}
    changes |= {
        ddpg: {"exploration_noise": 0.5, "noise_type": "ou"},
        td3: {"exploration_noise": 0.5, "num_critics": 1, "policy_frequency": 1, "policy_noise": 0, "noise_clip": 0.1},
        sac: {"alpha": 0.2, "target_entropy": 5},
    }[script]
    immutable_flags = {name for name in vars(script.Args()) if name not in script.MUTABLE_FLAGS}
    assert set(changes) == immutable_flags - script.PATH_FLAGS - {"env_id"}
    baseline = train_run(script, eval_episodes=0)
    outcomes = {name: train_run(script, name, eval_episodes=0, **{name: value}) for name, value in changes.items()}
    assert [name for name, state in outcomes.items() if have_equal_weights(baseline, state)] == []
