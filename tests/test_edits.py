"""Common edits to a copy of a script either work or raise an error that names the cause."""

import math
import shutil
from pathlib import Path

import edit_anchors as anchors
import pytest
import torch
from helpers import (
    assert_resumes_exactly,
    assert_same,
    evaluate_run,
    format_return,
    get_replay_rows,
    get_update_count,
    have_equal_weights,
    load_edited_script,
    load_script,
    make_agent,
    make_argv,
    make_toy_flags,
    read_evaluations,
    read_scalars,
    resume_run,
    train_run,
)
from torch import nn

import td3_continuous as td3


@pytest.mark.parametrize(
    "edits",
    [
        {anchors.BEFORE_CRITIC_STEP: "nn.utils.clip_grad_norm_(self.critics.parameters(), 0.1)"},
        {anchors.AGENT_INIT: "self.critic_optimizer = torch.optim.AdamW(self.critics.parameters())"},
    ],
    ids=["clipping", "AdamW"],
)
def test_optimiser_edit_changes_weights_and_resumes(script, edits):
    state = assert_resumes_exactly(load_edited_script(script, edits))
    assert not have_equal_weights(state, train_run(script))


def test_wrapper_in_make_env_applies_to_training_and_evaluation():
    edits = {anchors.MAKE_ENV_END: "env = gym.wrappers.TransformReward(env, lambda reward: 5 * reward)"}
    script = load_edited_script(td3, edits)
    state = train_run(script, **make_toy_flags())
    assert set(get_replay_rows(state)[:, 2].tolist()) == {5}
    assert read_evaluations()[0]["return_mean"] == 15
    assert "Return: 15.00" in evaluate_run(script)


def test_n_step_returns_store_fewer_rows_than_steps_and_resume():
    add_three_steps = """
        replay.pending.append(Transition(obs, action, reward))
        if len(replay.pending) == 3:
            total = sum(args.gamma**i * transition.reward for i, transition in enumerate(replay.pending))
            replay.add(replay.pending[0].obs, replay.pending[0].action, total, next_obs, terminated)
    """
    edits = {
        anchors.MODULE_LEVEL: "Transition = NamedTuple('Transition', [('obs', Any), ('action', Any), ('reward', Any)])",
        anchors.BUFFER_INIT: "self.pending = deque(maxlen=3)",
        anchors.REPLAY_ADD_CALL: add_three_steps,
    }
    state = assert_resumes_exactly(load_edited_script(td3, edits))
    assert len(get_replay_rows(state)) == 58


def test_buffer_keeps_more_rows_than_the_run_has_steps():
    add_demonstrations = """
        for index in range(500):
            replay.add(np.zeros(3), np.zeros(1), index, np.zeros(3), False)
    """
    rows = get_replay_rows(assert_resumes_exactly(load_edited_script(td3, {anchors.BEFORE_LOOP: add_demonstrations})))
    assert len(rows) == 560
    assert rows[:500, 4].tolist() == list(range(500))


@pytest.mark.parametrize("initial_mean", ["nn.Buffer(torch.zeros(obs_dim))", "torch.zeros(obs_dim)"])
def test_evaluation_uses_statistics_on_the_agent(initial_mean):
    edits = {
        anchors.AGENT_INIT: f"self.mean = {initial_mean}",
        anchors.ACT_START: "obs = obs - self.mean",
        anchors.UPDATE_START: "self.mean.lerp_(batch.obs.mean(dim=0) + 30, 0.1)",
    }
    script = load_edited_script(td3, edits)
    train_run(script)
    expected = format_return(read_evaluations()[-1])
    assert expected in evaluate_run(script)
    assert expected in evaluate_run(script, "run/best.pt")
    state = torch.load("run/agent.pt")
    torch.save({key: 0 * tensor if "mean" in key else tensor for key, tensor in state.items()}, "run/zero.pt")
    assert expected not in evaluate_run(script, "run/zero.pt")


def test_layer_norm_keeps_rows_independent(script):
    script = load_edited_script(script, {anchors.CRITIC_INIT: "self.net.insert(1, nn.LayerNorm(16))"})
    assert_resumes_exactly(script, batch_size=16)
    critic = script.QNetwork(3, 1, [16])
    obs = torch.randn(16, 3)
    action = torch.randn(16, 1)
    torch.testing.assert_close(critic(obs, action)[:2], critic(obs[:2], action[:2]))


def test_batch_norm_statistics_are_separate_for_each_critic(script):
    script = load_edited_script(script, {anchors.CRITIC_INIT: "self.net.insert(1, nn.BatchNorm1d(16))"})
    agent = assert_resumes_exactly(script)["agent"]
    means = [tensor for name, tensor in agent.items() if name.startswith("critics") and "running_mean" in name]
    assert len({tensor.sum().item() for tensor in means} - {0}) == len(means) > 0


def test_dropout_is_disabled_only_in_evaluation():
    script = load_edited_script(td3, {anchors.ACTOR_INIT: "self.net.insert(2, nn.Dropout(0.5))"})
    agent = script.train(script.parse_args(make_argv(hidden_sizes=[16])))
    reference = make_agent(td3, 3, 1, hidden_sizes=[16])
    reference.actor.net = nn.Sequential(*(layer for layer in agent.actor.net if not isinstance(layer, nn.Dropout)))
    expected = td3.evaluate(reference, td3.EnvAdapter(agent.args), agent.args)
    assert agent.evaluations[0]["return_mean"] == expected["return_mean"]
    assert agent.actor.training


def test_critic_with_several_outputs_fails_before_training():
    script = load_edited_script(td3, {anchors.CRITIC_INIT: "self.net.append(nn.Linear(1, 5))"})
    with pytest.raises(ValueError, match=r"get_value has shape \(1, 5\)"):
        train_run(script)
    assert not Path("run").exists()


def test_added_metrics_are_logged():
    add_episode_metric = """
        class Count(gym.Wrapper):
            def step(self, action):
                *outputs, info = self.env.step(action)
                return *outputs, info | {"episode_metrics": {"count": self.unwrapped.count}}

        env = Count(env)
    """
    edits = {
        anchors.UPDATE_END: 'metrics |= {"float": 0.25, "numpy": np.float64(2)}',
        anchors.AFTER_ENV_STEP: 'run.log_scalars("charts", success=info["success"])',
        anchors.MAKE_ENV_END: add_episode_metric,
    }
    train_run(td3, total_timesteps=20, **make_toy_flags())
    resume_run(load_edited_script(td3, edits), total_timesteps=30)
    scalars = read_scalars()
    assert scalars["losses/float"] == [(30, 0.25)]
    assert scalars["losses/numpy"] == [(30, 2)]
    assert scalars["charts/success"][-3:] == [(28, 0), (29, 0), (30, 1)]
    assert scalars["charts/count"][-1] == scalars["eval/count"][-1] == (30, 3)
    last_column = [line.split(",")[-1] for line in Path("run/eval.csv").read_text().split()]
    assert last_column == ["count", "", "3.0"]


def test_nan_metric_is_logged_and_training_continues():
    edits = {
        anchors.UPDATE_END: 'metrics["empty_mean"] = batch.reward[:0].mean()',
        anchors.AFTER_ENV_STEP: 'run.log_scalars("charts", undefined=np.nan)',
    }
    assert train_run(load_edited_script(td3, edits))["step"] == 60
    for tag in "losses/empty_mean", "charts/undefined":
        step, value = read_scalars()[tag][-1]
        assert step == 60
        assert math.isnan(value)


def test_loading_another_runs_weights_keeps_the_flags(script):
    train_run(script, "first")
    script = load_edited_script(script, {anchors.BEFORE_LOOP: 'agent.load_state_dict(torch.load("first/agent.pt"))'})
    assert get_update_count(train_run(script, policy_lr=0, seed=2)) == 50
    assert_same(torch.load("run/policy.pt"), torch.load("first/policy.pt"))


def test_renamed_copy_resumes_and_evaluates():
    train_run(td3, total_timesteps=31)
    renamed = load_script(shutil.copy(td3.__file__, "renamed.py"))
    assert resume_run(renamed, total_timesteps=60)["step"] == 60
    assert format_return(read_evaluations()[-1]) in evaluate_run(renamed)


@pytest.mark.parametrize(
    ("declaration", "value"),
    [("float = 0.5", 2.0), ('Path = Path("a")', Path("b")), ("Path | None = None", Path("b"))],
)
def test_added_flag_is_saved_and_older_runs_name_their_script(declaration, value):
    train_run(td3, total_timesteps=20)
    (saved_script,) = Path("run").glob("*.py")
    script = load_edited_script(td3, {anchors.FLAGS: f"bonus: {declaration}"})
    with pytest.raises(script.RunError, match=f"'bonus'.*{saved_script.name}"):
        resume_run(script)
    assert_resumes_exactly(script, bonus=value)
    assert script.train(script.Args(resume="stopped")).args.bonus == value
    assert resume_run(load_script(saved_script), total_timesteps=30)["step"] == 30


def test_added_flag_has_no_implicit_range():
    script = load_edited_script(td3, {anchors.FLAGS: "drop_size: int = 4\nbonus_lr: float = 1.0"})
    train_run(script, drop_size=0, bonus_lr=-1)
    assert script.load_args("run").drop_size == 0
