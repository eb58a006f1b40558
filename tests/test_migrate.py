"""Runs that release 1.0 made (see format_1/make.py) open whole."""

import importlib
import itertools
import os
import shutil
from pathlib import Path

import curves
import migrate
import pytest
import torch
from helpers import (
    CPU,
    ROOT,
    assert_same,
    evaluate_run,
    format_return,
    get_replay_rows,
    get_update_count,
    load_checkpoint,
    read_evaluations,
    read_files,
    read_scalars,
    resume_run,
    run_update,
    start_python,
    wait_for_exit,
)

import td3_continuous as td3

FIXTURE_DIRECTORY = ROOT / "tests/format_1"


@pytest.fixture(params=["ddpg", "td3", "sac", "sac-fixed"])
def name(request):
    shutil.copytree(FIXTURE_DIRECTORY / request.param, "run")
    return request.param


@pytest.fixture
def script(name):
    return importlib.import_module(f"{name.split('-')[0]}_continuous")


@pytest.mark.parametrize("deleted", [[], ["checkpoint.pt"]])
def test_migration_keeps_the_evaluation_return(script, deleted):
    for file in deleted:
        Path("run", file).unlink()
    with pytest.raises(SystemExit, match="python tools/migrate.py run"):
        evaluate_run(script)
    migrate.main([Path("run")])
    assert format_return(read_evaluations()[-1]) in evaluate_run(script)


def test_updates_after_migration_match_release_1(name, script):
    migrate.main([Path("run")])
    agent = script.Agent(script.load_args("run"), 3, 1, CPU)
    expected = torch.load(FIXTURE_DIRECTORY / f"{name}.pt")
    script.set_state(agent, load_checkpoint()["agent"])
    for count, batch in enumerate(expected["batches"], 1):
        torch.manual_seed(count)
        run_update(agent, script.Batch(*batch), count)
    obs, action, *_ = expected["batches"][0]
    outputs = {"actor": agent.actor(obs), "q": torch.stack([critic(obs, action) for critic in agent.critics])}
    outputs["target_q"] = torch.stack([critic(obs, action) for critic in agent.target_critics])
    outputs |= {"log_alpha": agent.log_alpha} if "sac" in name else {"target_actor": agent.target_actor(obs)}
    torch.testing.assert_close(outputs, expected["outputs"], rtol=1e-4, atol=1e-5)


def test_resume_keeps_replay_the_episode_and_the_logs(script, capsys):
    old = load_checkpoint()
    rows = read_evaluations()
    returns = read_scalars()["charts/episodic_return"]
    migrate.main([Path()])
    resumed = resume_run(script)
    assert torch.equal(get_replay_rows(resumed), torch.cat(old["replay"]))
    assert resumed["episode"][1:] == (old["episode"][1].tolist(), old["episode"][2])
    assert resumed["seconds"] > old["seconds"]
    assert torch.equal(resumed["agent"].get("noise", torch.ones(1)), old["agent"].get("noise", torch.ones(1)))
    assert get_update_count(resume_run(script, total_timesteps=50)) == 40
    assert "new episode" not in capsys.readouterr().out
    assert read_evaluations()[:-1] == rows
    assert read_evaluations()[-1]["step"] == 50
    assert read_scalars()["charts/episodic_return"][:-1] == returns
    assert read_scalars()["charts/episodic_length"][-1] == (48, 12)


def test_interrupted_migration_completes_when_repeated(monkeypatch):
    shutil.copytree(FIXTURE_DIRECTORY / "td3", "uninterrupted")
    migrate.main([Path("uninterrupted")])
    for failing_call in range(3):  # it replaces three files
        directory = Path(shutil.copytree(FIXTURE_DIRECTORY / "td3", f"stopped-{failing_call}"))
        calls = itertools.count()

        def replace(*paths, replace=os.replace, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise KeyboardInterrupt
            replace(*paths)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", replace)
            migrate.main([directory])
        migrate.main([directory])
        migrate.main([directory])
        assert read_files(directory).keys() == read_files("uninterrupted").keys()
        for file in ("checkpoint.pt", "agent.pt"):
            assert_same(torch.load(directory / file), torch.load(f"uninterrupted/{file}"))
        assert td3.load_args(directory) == td3.load_args("uninterrupted")


def test_failed_migration_is_reported_and_changes_only_other_runs():
    for directory in ("damaged", "edited", "good"):
        shutil.copytree(FIXTURE_DIRECTORY / "td3", f"runs/{directory}")
    Path("runs/damaged/checkpoint.pt").write_bytes(b"half")
    state = load_checkpoint("runs/edited")
    torch.save(state | {"agent": state["agent"] | {"mine": torch.ones(1)}}, "runs/edited/checkpoint.pt")
    before = [read_files(f"runs/{directory}") | {".lock": b""} for directory in ("damaged", "edited")]
    output = wait_for_exit(start_python(ROOT / "tools/migrate.py", "runs", "nowhere"), 1)
    assert all(text in output for text in ["damaged: not converted", "['mine']", "good: converted", "nowhere: there"])
    assert [read_files(f"runs/{directory}") | {".lock": b""} for directory in ("damaged", "edited")] == before


def test_plots_read_both_formats(name):
    old = curves.read_run(Path("run"))
    migrate.main([Path("run")])
    assert old.finished
    assert curves.read_run(Path("run")).rows == old.rows
