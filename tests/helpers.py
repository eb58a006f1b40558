"""Helpers that run a script and read its run directory."""

import contextlib
import csv
import importlib.util
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parent.parent
ALGORITHMS = ["ddpg", "td3", "sac"]
PATCH_NAMES = sorted(path.stem for path in ROOT.glob("recipes/*.patch"))
CPU = torch.device("cpu")
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or tools")
BASE_FLAGS = {
    "env_id": "Pendulum-v1",
    "total_timesteps": 60,
    "learning_starts": 10,
    "batch_size": 8,
    "hidden_sizes": [16, 16],
    "eval_episodes": 1,
    "device": "cpu",
    "threads": 1,
}


def format_flags(flags):
    argv = []
    for name, value in flags.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            argv += [f"--{name}", *map(str, value)]
        else:
            argv += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return argv


def make_argv(**flags):
    return format_flags(BASE_FLAGS | flags)


def make_toy_flags(**kwargs):
    """Return the flags that select toy_envs.ToyEnv with these arguments."""
    return {"env_id": "toy_envs:Toy-v0", "env_kwargs": kwargs}


def train_run(script, run_dir="run", **flags):
    script.train(script.parse_args(make_argv(run_dir=run_dir, **flags)))
    return load_checkpoint(run_dir, script)


def resume_run(script, directory="run", **flags):
    script.train(script.parse_args(format_flags({"resume": directory} | flags), default=script.load_args(directory)))
    return load_checkpoint(directory, script)


def resume_after_delay(script, **flags):
    time.sleep(1)  # TensorBoard orders its files by the second in their names
    return resume_run(script, **flags)


def evaluate_run(script, path="run", **flags):
    """Return the output of --evaluate."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        script.main(format_flags({"evaluate": path} | flags))
    return output.getvalue()


def format_return(row):
    return f"Return: {row['return_mean']:,.2f} +/- {row['return_std']:,.2f}"


def load_script(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, Path(path).resolve())
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # as an import does, so that the script's classes can be pickled
    spec.loader.exec_module(module)
    return module


def load_edited_script(script, edits, name="mine.py"):
    """Write and import a copy of a script. edits maps each Anchor to the code that goes there."""
    source = Path(script.__file__).read_text(encoding="utf-8")
    for anchor, code in edits.items():
        source = anchor.apply_edit(source, code)
    Path(name).write_text(source, encoding="utf-8")
    return load_script(name)


def list_algorithms(patch_name):
    return [algorithm for algorithm in ALGORITHMS if patch_name.endswith(algorithm)] or ALGORITHMS


def load_patched_script(*patch_names, algorithm="td3"):
    """Apply patches from recipes/ to a copy of a script, as the manual says, and import it."""
    shutil.copy(ROOT / f"{algorithm}_continuous.py", "mine.py")
    for name in patch_names:
        subprocess.run(["patch", "--quiet", "mine.py", ROOT / f"recipes/{name}.patch"], check=True)
    return load_script("mine.py")


def start_python(*argv, **variables):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PYTHONUNBUFFERED": "1"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, argv)], env=env, **pipes)


def wait_for_exit(process, expected_code=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == expected_code, output
    return output


@contextlib.contextmanager
def terminate_at_step(script, step):
    """Send SIGTERM to this process in that step of training, and expect the run to exit."""
    seed_generators = script.seed_generators

    def seed_and_signal(*key):
        if key[0] == "agent" and key[-1] == step:
            signal.raise_signal(signal.SIGTERM)
        return seed_generators(*key)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        patch.setattr(script, "seed_generators", seed_and_signal)
        yield


def make_agent(script, obs_dim=5, action_dim=3, **flags):
    return script.Agent(script.Args(**{"hidden_sizes": (16, 12)} | flags), obs_dim, action_dim, CPU)


def run_update(agent, batch, count=2):
    """Call agent.update as the training loop does for the update with this number."""
    if hasattr(agent.args, "policy_frequency"):
        return agent.update(batch, update_actor=count % agent.args.policy_frequency == 0)
    return agent.update(batch)


def make_batch(script, size=8, obs_dim=5, action_dim=3):
    return script.Batch(
        obs=torch.randn(size, obs_dim),
        action=torch.rand(size, action_dim) * 2 - 1,
        reward=torch.randn(size),
        next_obs=torch.randn(size, obs_dim),
        terminated=(torch.rand(size) < 0.3).to(torch.get_default_dtype()),
    )


def load_checkpoint(directory="run", script=None):
    """Without a script, this is a plain torch.load, which must suffice for an unedited script's files."""
    path = Path(directory, "checkpoint.pt")
    return script.load_file(path, CPU) if script else torch.load(path, map_location="cpu")


def get_replay_rows(state):
    return torch.cat(state["replay"][":rows"])


def read_scalars(directory="run"):
    events = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_evaluations(directory="run"):
    with Path(directory, "eval.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def read_files(directory="run"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def get_weights(state):
    return {name: tensor for name, tensor in state["agent"].items() if ":" not in name}


def have_equal_weights(one, other):
    return all(torch.equal(tensor, other["agent"][name]) for name, tensor in get_weights(one).items())


def get_update_count(state, optimizer="critic"):
    return state["agent"][f":{optimizer}_optimizer"]["state"][0]["step"].item()


def assert_same(one, other):
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for key in one:
            assert_same(one[key], other[key])
    elif isinstance(one, list | tuple | deque):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, torch.Tensor | np.ndarray):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    else:
        assert one == other


def assert_same_state(one, other):
    """Compare networks, optimisers, replay, counters and the unfinished episode, bit for bit."""
    for key in ("step", "agent", "replay", "episode"):
        assert_same(one[key], other[key])


def assert_resumes_exactly(script, stop_step=31, **flags):
    train_run(script, "stopped", total_timesteps=stop_step, **flags)
    resumed = resume_run(script, "stopped", total_timesteps=60)
    assert_same_state(resumed, train_run(script, "uninterrupted", **flags))
    return resumed
