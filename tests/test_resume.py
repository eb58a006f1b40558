"""Resuming a saved run."""

import json
import shutil
from pathlib import Path

import edit_anchors as anchors
import pytest
import torch
from helpers import (
    assert_resumes_exactly,
    assert_same_state,
    get_replay_rows,
    load_edited_script,
    load_script,
    make_argv,
    make_toy_flags,
    read_evaluations,
    read_files,
    read_scalars,
    resume_after_delay,
    resume_run,
    train_run,
)

import ddpg_continuous as ddpg
import td3_continuous as td3


@pytest.mark.parametrize("stop_step", [11, 12, 24, 31, 47])  # the first updates, an episode's end, a wrapped replay
def test_finished_run_extends_exactly(script, stop_step):
    flags = {"buffer_size": 40, "env_kwargs": {"max_episode_steps": 12}}
    assert_resumes_exactly(script, stop_step, **flags | ({"noise_type": "ou"} if script is ddpg else {}))
    assert [row["step"] for row in read_evaluations("stopped")] == [stop_step, 60]
    assert json.loads(Path("stopped/args.json").read_text())["flags"]["total_timesteps"] == 60


def test_env_with_hidden_state_starts_a_new_episode(capsys):
    train_run(td3, total_timesteps=31, **make_toy_flags(hidden_state=True))
    resume_after_delay(td3, total_timesteps=40)
    assert "a new episode starts" in capsys.readouterr().out
    assert [step for step, _ in read_scalars()["charts/episodic_length"]][-4:] == [30, 34, 37, 40]


def test_resuming_a_finished_run_changes_nothing():
    before = train_run(td3)
    rows = read_evaluations()
    assert_same_state(resume_run(td3), before)
    assert read_evaluations() == rows


def test_moved_run_directory_resumes():
    train_run(td3, total_timesteps=31)
    shutil.move("run", "moved here")
    assert resume_run(td3, "moved here", total_timesteps=40)["step"] == 40
    assert not Path("run").exists()


def test_replay_of_many_chunks_resumes_whole_and_omits_empty_rows():
    fill_buffer = "if not args.resume:\n    replay.rows[:70_000].normal_()\n    replay.added = 70_000"
    script = load_edited_script(td3, {anchors.BEFORE_LOOP: fill_buffer})
    saved_rows = get_replay_rows(train_run(script, total_timesteps=20, **make_toy_flags()))
    assert len(saved_rows) == 70_020
    assert Path("run/checkpoint.pt").stat().st_size < 1.05 * saved_rows.nbytes
    assert torch.equal(get_replay_rows(resume_run(script, total_timesteps=30))[:-10], saved_rows)


def test_buffer_size_may_change_while_it_exceeds_the_saved_run():
    train_run(td3, total_timesteps=31)
    resumed = resume_run(td3, total_timesteps=60, buffer_size=40)
    assert_same_state(resumed, train_run(td3, "uninterrupted", buffer_size=40))


def test_resume_with_the_saved_script_keeps_the_script_name():
    train_run(td3, total_timesteps=20)
    (saved_script,) = Path("run").glob("*.py")
    resume_run(load_script(saved_script), total_timesteps=30)
    metadata = json.loads(Path("run/args.json").read_text())
    assert metadata["script"] == "td3_continuous"
    assert metadata["code"] == [saved_script.name]


def test_directory_with_only_saved_agents_is_not_overwritten():
    train_run(td3, total_timesteps=11)
    for name in "checkpoint.pt", "policy.pt", "eval.csv":
        Path("run", name).unlink()
    before = read_files()
    with pytest.raises(td3.RunError, match="run holds a run"):
        train_run(td3)
    assert read_files() == before


def test_run_keeps_each_version_of_its_code(capsys):
    def read_saved_sources():
        names = json.loads(Path("run/args.json").read_text())["code"]
        return [Path("run", name).read_text(encoding="utf-8") for name in names]

    train_run(td3, total_timesteps=20)
    resume_run(td3, total_timesteps=30)
    assert read_saved_sources() == [td3.SOURCE_CODE]
    assert "code has changed" not in capsys.readouterr().out
    changed = load_edited_script(td3, {anchors.MODULE_LEVEL: "# a comment"})
    resume_run(changed, total_timesteps=40)
    assert read_saved_sources() == [td3.SOURCE_CODE, changed.SOURCE_CODE]
    assert "code has changed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env_id": "Hopper-v4"}, "--env-id cannot change"),
        ({"env_kwargs": {"g": 1}}, "--env-kwargs cannot change"),
        ({"hidden_sizes": [16, 32]}, "--hidden-sizes cannot change"),
        ({"q_lr": 0.1}, "--q-lr cannot change"),
        ({"buffer_size": 11}, "--buffer-size cannot change"),
        ({"seed": 2}, "--seed cannot change"),
        ({"total_timesteps": 11}, "--total-timesteps must be at least the run's 12"),
    ],
)
def test_contradicting_flags_are_refused(flags, message):
    train_run(td3, total_timesteps=12)
    before = read_files()
    with pytest.raises(td3.RunError, match=message):
        resume_run(td3, **flags)
    assert read_files() == before


@pytest.mark.parametrize("kept_fraction", [0, 0.5, None])
@pytest.mark.parametrize(("name", "message"), [("checkpoint.pt", "checkpoint.pt is missing"), ("args.json", "no run")])
def test_damaged_files_are_refused(name, kept_fraction, message):
    train_run(td3, total_timesteps=11)
    path = Path("run", name)
    data = read_files()[name]
    if kept_fraction is None:
        path.unlink()
    else:
        path.write_bytes(data[: int(kept_fraction * len(data))])
    before = read_files()
    with pytest.raises(td3.RunError, match=message):
        resume_run(td3)
    assert read_files() == before


def test_wrong_run_directory_raises_and_is_unchanged(script):
    other = ddpg if script is td3 else td3
    train_run(other, total_timesteps=11)
    before = read_files()
    with pytest.raises(script.RunError, match="nowhere holds no run"):
        resume_run(script, "nowhere")
    with pytest.raises(script.RunError, match=f"differ from the run.*Use {other.__name__}"):
        resume_run(script)
    with pytest.raises(script.RunError, match="run holds a run"):
        train_run(script)
    assert read_files() == before
    assert not Path("nowhere").exists()


def test_simultaneous_runs_get_distinct_directories():
    for _ in range(3):
        td3.train(td3.parse_args(make_argv(total_timesteps=11, **make_toy_flags())))
    assert len(list(Path("runs").iterdir())) == 3
