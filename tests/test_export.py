"""An exported policy computes the agent's actions in another program, with only torch or only ONNX Runtime."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import edit_anchors as anchors
import export
import pytest
import torch
import toy_envs
from helpers import (
    load_edited_script,
    load_patched_script,
    make_toy_flags,
    requires_posix,
    start_python,
    train_run,
    wait_for_exit,
)
from torch.testing import assert_close

import td3_continuous as td3

pytestmark = requires_posix
ONNX_PYTHON = os.environ.get("ONNXRUNTIME_PYTHON", sys.executable)
requires_onnxruntime = pytest.mark.skipif(
    "ONNXRUNTIME_PYTHON" not in os.environ and not importlib.util.find_spec("onnxruntime"),
    reason="needs onnxruntime, here or in the interpreter that ONNXRUNTIME_PYTHON names",
)
actors = pytest.mark.parametrize(
    ("algorithm", "patch_names"),
    [
        ("ddpg", []),
        ("td3", []),
        ("sac", []),
        ("sac", ["normalise"]),
        ("td3", ["bfloat16"]),
        ("sac", ["modern_sac"]),
        ("td3", ["modern_td3"]),
    ],
    ids=str,
)


def train_and_load(algorithm, patch_names):
    """Return raw observations of Pendulum, and the best agent's torques for them."""
    script = load_patched_script(*patch_names, algorithm=algorithm)
    train_run(script, eval_every=20, policy_lr=0.01)
    obs = torch.randn(5, 3)
    return obs, 2 * script.load_agent("run/best.pt").act(obs, explore=False)  # torques span [-2, 2]


def run_onnxruntime(path, obs):
    code = """import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
(action,) = session.run(None, {"obs": numpy.array(json.loads(sys.argv[2]), numpy.float32)})
print(action.tolist())"""
    output = subprocess.check_output([ONNX_PYTHON, "-c", code, path, json.dumps(obs.tolist())])
    return torch.tensor(json.loads(output))


@actors
def test_torch_export_equals_the_agent(algorithm, patch_names):
    obs, expected = train_and_load(algorithm, patch_names)
    export.main(Path("mine.py"), Path("run/best.pt"))
    policy = torch.export.load("run/policy.pt2").module()
    assert_close(policy(obs), expected)
    assert_close(policy(obs[:1]), expected[:1])
    assert_close(policy(obs[0]), expected[0])
    assert_close(policy(obs[0].double()), expected[0])  # as MuJoCo returns its observations
    with pytest.raises(RuntimeError, match="must have 3 elements"):
        policy(torch.zeros(4))


@requires_onnxruntime
@actors
def test_onnx_export_equals_the_agent(algorithm, patch_names):
    obs, expected = train_and_load(algorithm, patch_names)
    export.main(Path("mine.py"), Path("run/best.pt"), out=Path("policy.onnx"))
    assert_close(run_onnxruntime("policy.onnx", obs), expected)


@requires_onnxruntime
def test_exported_program_converts_to_onnx():
    obs, expected = train_and_load("td3", [])
    export.main(Path("mine.py"), Path("run/best.pt"))
    torch.onnx.export(torch.export.load("run/policy.pt2"), f="policy.onnx")
    assert_close(run_onnxruntime("policy.onnx", obs[0]), expected[0])


@pytest.mark.parametrize(
    ("low", "high"), [([[0, 10], [20, 30]], [[2, 12], [22, 32]]), (0, 2)], ids=["matrix", "scalar"]
)
def test_actions_have_the_envs_shape_and_units(low, high):
    train_run(td3, **make_toy_flags(low=low, high=high))
    export.main(Path(td3.__file__), Path("run"))
    expected = torch.tensor(toy_envs.received_actions[-1])  # evaluation's last, for an observation of 2
    policy = torch.export.load("run/policy.pt2").module()
    assert_close(policy(torch.tensor([2.0])), expected)
    assert_close(policy(torch.full((3, 1), 2.0)), torch.stack(3 * [expected]))


def test_export_finds_a_local_env_closes_it_and_needs_only_torch_to_run():
    Path("local_env.py").write_text("""import gymnasium, toy_envs
class LocalEnv(toy_envs.ToyEnv):
    def close(self):
        print("closed")
gymnasium.register("Local-v0", LocalEnv)
""")
    train_run(td3, env_id="local_env:Local-v0")
    assert "closed\n" in wait_for_exit(start_python(export.__file__, td3.__file__, "run/best.pt"))
    code = """import sys, torch
sys.modules["gymnasium"] = sys.modules["td3_continuous"] = None
print(torch.export.load("run/policy.pt2").module()(torch.tensor([2.0])).item())"""
    action = wait_for_exit(start_python("-W", "ignore", "-c", code)).split()[-1]
    assert float(action) == pytest.approx(toy_envs.received_actions[-1].item(), abs=1e-6)


def test_export_refuses_a_script_with_another_policy():
    train_run(load_edited_script(td3, {anchors.ACTOR_INIT: "self.net[1] = nn.Tanh()"}))
    with pytest.raises(SystemExit, match="other actions"):
        export.main(Path(td3.__file__), Path("run"))
    assert not Path("run/policy.pt2").exists()


def test_export_does_not_overwrite_a_saved_agent():
    with pytest.raises(SystemExit, match=r"must end in \.pt2 or \.onnx"):
        export.main(Path(td3.__file__), Path("run"), out=Path("run/best.pt"))
