"""The saved agents, and --evaluate."""

import shutil
from pathlib import Path

import edit_anchors as anchors
import pytest
import torch
from helpers import (
    BASE_FLAGS,
    assert_same,
    evaluate_run,
    format_return,
    get_weights,
    load_edited_script,
    load_script,
    make_agent,
    make_toy_flags,
    read_evaluations,
    read_files,
    resume_run,
    train_run,
)

import td3_continuous as td3


def mock_returns(monkeypatch, *returns):
    remaining = iter(returns)
    monkeypatch.setattr(td3, "evaluate", lambda *_: {"return_mean": next(remaining)})


def test_evaluate_repeats_the_last_evaluation_and_writes_no_file(script):
    train_run(script, eval_episodes=2)
    Path("run/checkpoint.pt").unlink()
    before = read_files()
    (row,) = read_evaluations()
    baseline = evaluate_run(script)
    assert baseline == f"{format_return(row)} (n = 2)\n"
    assert "(n = 3)" in evaluate_run(script, eval_episodes=3)
    assert len({baseline, evaluate_run(script, seed=2), evaluate_run(script, env_kwargs={"g": 2.0})}) == 3
    assert read_files() == before


def test_saved_files_are_plain_state_dicts(script):
    state = train_run(script)
    agent = make_agent(script, 3, 1, hidden_sizes=[16, 16])
    agent.load_state_dict(torch.load("run/agent.pt"))
    assert_same(dict(agent.state_dict()), get_weights(state))
    assert_same(torch.load("run/policy.pt"), agent.actor.state_dict())


def test_best_agent_repeats_the_best_evaluation():
    train_run(td3, eval_every=10, policy_lr=0.01)
    rows = read_evaluations()
    best = max(rows, key=lambda row: row["return_mean"])
    assert format_return(best) != format_return(rows[-1])
    assert format_return(best) in evaluate_run(td3, "run/best.pt")
    assert format_return(rows[-1]) in evaluate_run(td3)


def test_best_agent_is_kept_on_resume_from_an_older_checkpoint(monkeypatch):
    mock_returns(monkeypatch, 1, 9, 2, 5)
    train_run(td3, total_timesteps=20, eval_every=20)
    shutil.copy("run/checkpoint.pt", "older.pt")
    best = get_weights(resume_run(td3, total_timesteps=40))
    resume_run(td3, total_timesteps=60)
    shutil.copy("older.pt", "run/checkpoint.pt")  # as a kill would have left it
    resume_run(td3, total_timesteps=30)
    assert [row["return_mean"] for row in read_evaluations()] == [1, 5]
    assert_same(torch.load("run/best.pt"), best)


def test_agent_with_mismatched_shapes_raises():
    train_run(td3, total_timesteps=11, **make_toy_flags())
    with pytest.raises(SystemExit, match="missing, damaged or from other networks"):
        evaluate_run(td3, env_kwargs={"observations": "dict"})


def test_best_agent_is_evaluated_again_when_eval_episodes_changes(monkeypatch):
    mock_returns(monkeypatch, 100, 5, 3, 7)  # the second is best.pt's on the new episodes
    first_weights = get_weights(train_run(td3, total_timesteps=20))
    resume_run(td3, total_timesteps=30, eval_episodes=20)
    assert_same(torch.load("run/best.pt"), first_weights)
    last_weights = get_weights(resume_run(td3, total_timesteps=40))
    assert_same(torch.load("run/best.pt"), last_weights)
    assert [row["return_mean"] for row in read_evaluations()] == [100, 3, 7]


@pytest.mark.parametrize("path", ["run", "run/best.pt"])
def test_load_agent_returns_the_trained_policy(script, path):
    trained = script.train(script.Args(**BASE_FLAGS, run_dir="run"))
    loaded = script.load_agent(path)
    obs = torch.randn(4, 3)
    assert torch.equal(loaded.act(obs, explore=False), trained.act(obs, explore=False))
    assert not loaded.training


@pytest.mark.parametrize("path", ["run", "run/best.pt"])
def test_script_with_another_policy_is_refused_and_names_the_saved_copy(path):
    train_run(load_edited_script(td3, {anchors.ACTOR_INIT: "self.net[1] = nn.Tanh()"}))
    (saved_script,) = Path("run").glob("*.py")
    with pytest.raises(SystemExit, match=f"other actions.*{saved_script.name}"):
        evaluate_run(td3, path)
    assert format_return(read_evaluations()[-1]) in evaluate_run(load_script(saved_script), path)


def test_script_with_the_same_policy_opens_the_run_and_reports_the_other_code(capsys):
    train_run(load_edited_script(td3, {anchors.CRITIC_INIT: "self.net[1] = nn.Tanh()"}))
    assert format_return(read_evaluations()[-1]) in evaluate_run(td3)
    assert "trained with other code" in capsys.readouterr().err
