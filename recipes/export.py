"""Export a saved agent for another program: python recipes/export.py SCRIPT DIR/best.pt

The exported policy takes raw, flat observations, and returns deterministic actions in the environment's units.
"""

import logging
import runpy
import sys
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor, nn


class Policy(nn.Module):
    """Maps a batch of observations, (B, obs_dim), to a batch of actions."""

    def __init__(self, agent: Any, env: Any) -> None:
        super().__init__()
        self.agent = agent
        self.obs_dim = env.obs_dim
        self.action_shape = env.low.shape
        self.low = nn.Buffer(torch.tensor(env.low).float().flatten())
        self.high = nn.Buffer(torch.tensor(env.high).float().flatten())

    def forward(self, obs: Tensor) -> Tensor:
        return self.unflatten_action(self.compute_flat_action(obs))

    def compute_flat_action(self, obs: Tensor) -> Tensor:
        action = self.agent.act(obs, explore=False)
        return ((self.high + self.low + (self.high - self.low) * action) / 2).clamp(self.low, self.high)

    def unflatten_action(self, action: Tensor) -> Tensor:
        return action.unflatten(-1, self.action_shape) if self.action_shape else action.squeeze(-1)


class AnyRankPolicy(Policy):
    """Also takes one observation, (obs_dim,), and float64.

    torch.export fixes the dtype and each size that the code reads. So this reads none, and indexes only dimension -1.
    """

    def forward(self, obs: Tensor) -> Tensor:
        size_matches = (torch.ones_like(obs).sum(dim=-1) == self.obs_dim).all()
        torch._assert_async(size_matches, f"An observation must have {self.obs_dim} elements.")
        obs = obs.index_select(-1, torch.arange(self.obs_dim)).type_as(self.low)
        action = self.compute_flat_action(obs.reshape(-1, self.obs_dim))
        action_template = obs.index_select(-1, torch.zeros_like(self.low, dtype=torch.long))
        return self.unflatten_action(action.reshape_as(action_template))


def export_policy(agent: Any, env: Any, output_path: Path) -> None:
    agent.requires_grad_(False)
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    if output_path.suffix == ".onnx":
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is not installed
        torch.onnx.export(
            Policy(agent, env).eval(),
            (torch.zeros(2, env.obs_dim),),
            output_path,
            input_names=["obs"],
            output_names=["action"],
            dynamic_shapes=dynamic_shapes,
            external_data=False,
            verbose=False,
        )
    else:
        example = torch.zeros(env.obs_dim + 1)  # torch.export would fix a size of 1
        program = torch.export.export(AnyRankPolicy(agent, env).eval(), (example,), dynamic_shapes=dynamic_shapes)
        torch.export.save(program, output_path)


def main(script: Path, run: Path, /, out: Path | None = None) -> None:
    """Export a saved agent as a program that needs only torch, or only ONNX Runtime.

    Args:
        script: the script that made the run
        run: a run directory, for its latest agent, or a file in it such as best.pt
        out: the output file, ending in .pt2 or .onnx; if unset, policy.pt2 in the run directory
    """
    output_path = (out or (run.parent if run.is_file() else run) / "policy.pt2").resolve()
    if output_path.suffix not in (".pt2", ".onnx") or not output_path.parent.is_dir():
        sys.exit(f"Cannot write {output_path}. It must end in .pt2 or .onnx, in a directory that exists.")
    script_globals = runpy.run_path(str(script)) if script.is_file() else {}
    if "open_agent" not in script_globals:
        sys.exit(f"{script} is not a script with open_agent. For a copy of an earlier release, see CHANGELOG.md.")
    try:
        with script_globals["open_agent"](run) as (agent, env):
            export_policy(agent, env, output_path)
    except script_globals["RunError"] as error:
        sys.exit(str(error))
    print(f"Policy: {output_path}")


if __name__ == "__main__":
    tyro.cli(main, config=[tyro.conf.DisallowNone])
