"""The benchmark's own logic. Speed itself is never asserted."""

import contextlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import speed
import techniques
import timed_env
from helpers import make_agent, make_batch, run_update, start_python, wait_for_exit

import td3_continuous as td3


def test_timing_wrapper_excludes_start_up_and_the_time_between_rounds(monkeypatch, capsys):
    env = timed_env.make_timed_env("Pendulum-v1", random_steps=1200, seconds=10)
    now = 0.0

    def wait_for_round():
        nonlocal now
        now += 100

    monkeypatch.setattr(timed_env.time, "perf_counter", lambda: now)
    monkeypatch.setattr("builtins.input", wait_for_round)
    env.reset(seed=0)
    for step in range(1, 1400):
        now += 0.001 if step <= 1200 else 60 if step == 1202 else 0.125  # random steps, a compilation, learning
        env.step([0.0])
    _, *rounds = (json.loads(text) for text in capsys.readouterr().out.split(timed_env.REPORT_PREFIX)[1:])
    assert [report["steps_per_second"] for report in rounds] == pytest.approx([8, 8])
    assert rounds[0]["random_steps_per_second"] == pytest.approx(1000)


def test_ratio_is_taken_within_each_round():
    timer = SimpleNamespace(rates=[10, 60, 90])
    reference = SimpleNamespace(rates=[10, 20, 45])
    assert speed.format_ratio(timer, reference) == "2.00 (1.50 to 2.50)"


def test_failed_process_is_reported_with_its_output():
    with contextlib.ExitStack() as stack, pytest.raises(SystemExit, match="(?s)stopped early.*ZeroDivisionError"):
        speed.Timer([sys.executable, "-c", "1 / 0"], 1, "cpu", stack)


def test_technique_variants_change_the_update():
    fused, unfused = techniques.TECHNIQUES["Fused Adam"]
    _, all_gradients = techniques.TECHNIQUES["Only the needed gradients"]
    for variant in fused, unfused, all_gradients:
        with variant.patch:
            agent = make_agent(td3)
            agent.critic_optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
            run_update(agent, make_batch(td3))
        assert bool(agent.critic_optimizer.defaults["fused"]) == (variant is not unfused)
        assert (agent.critics[0].net[0].weight.grad is not None) == (variant is all_gradients)
    assert techniques.make_timer(fused, batch_size=8)() > 0


@pytest.mark.skipif(sys.platform != "linux", reason="pinning needs Linux")
def test_one_core_case_pins_subprocesses_and_restores_affinity():
    before = os.sched_getaffinity(0)
    with speed.pin_cores(speed.CASES["one-core"]):
        assert wait_for_exit(start_python("-c", "import os; print(len(os.sched_getaffinity(0)))")) == "1\n"
    assert os.sched_getaffinity(0) == before


def test_script_is_timed_through_its_command_line(capsys):
    speed.main(speed.Args(("pendulum",), ("td3",), ("ours",), repeats=2, seconds=0.1), ["--threads", "1"])
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert cells[1:3] == ["td3", "ours"]
    assert float(cells[3].replace(",", "")) > 0


def test_edited_copy_can_be_benchmarked():
    with pytest.raises(ValueError, match="mine.py is not ours"):
        speed.Args(contenders=("ours", "mine.py"))
    Path("mine.py").touch()
    args = speed.Args(contenders=("ours", "mine.py"))
    ours, edited_script = (speed.make_command(name, "td3", speed.Case(), args) for name in args.contenders)
    assert edited_script[1] == str(Path("mine.py").resolve())
    assert edited_script[2:] == ours[2:]


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks need privileges")
def test_only_peers_run_in_the_peer_interpreter():
    with pytest.raises(ValueError, match="--peer-python ./python is not an executable"):
        speed.Args(peer_python="./python")
    Path("python").symlink_to(sys.executable)  # as in a virtual environment
    args = speed.Args(peer_python="./python")
    interpreters = [speed.make_command(name, "td3", speed.Case(), args)[0] for name in args.contenders]
    assert interpreters == [sys.executable] * 2 + [str(Path.cwd() / "python")] * 2


@pytest.mark.parametrize(("case_name", "expected"), [("hopper", 128), ("batch-64", 64)])
def test_edited_copy_keeps_its_batch_size_unless_the_case_sets_one(case_name, expected):
    command = speed.make_command("mine.py", "td3", speed.CASES[case_name], speed.Args())
    assert td3.parse_args(command[2:], default=td3.Args(batch_size=128)).batch_size == expected
