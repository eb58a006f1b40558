"""Train another library's agent, and evaluate it on our episodes, in a directory for plot.py. It cannot resume."""

import contextlib
import dataclasses
import importlib.metadata
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import sac_continuous as sac


@dataclasses.dataclass
class Args:
    """Train another library's agent on the CPU. The flags mean what they do in sac_continuous.py."""

    run_dir: Path
    env_id: str = "HalfCheetah-v4"
    seed: int = 1
    total_timesteps: int = 100_000
    learning_starts: int = 5_000
    eval_every: int = 5_000
    threads: int = sac.Args.threads


class Peer(NamedTuple):
    script: str
    packages: list[str]  # whose versions the run records
    make_model: Callable[..., Any]  # takes env_id, seed and learning_starts
    get_networks: Callable[[Any], tuple[nn.Module, nn.Module]]  # a model's actor, up to its tanh, and its first critic


class Agent(nn.Module):
    """The two methods that our evaluation calls."""

    def __init__(self, actor: nn.Module, critic: nn.Module) -> None:
        super().__init__()
        self.actor = nn.Sequential(actor, nn.Tanh())
        self.critic = critic  # actions in [-1, 1], like ours

    @torch.no_grad()
    def act(self, obs: Tensor, explore: bool) -> Tensor:
        return self.actor(obs)

    def get_value(self, obs: Tensor) -> Tensor:
        return self.critic(torch.cat([obs, self.actor(obs)], dim=1))


def write_metadata(run_dir: Path, peer: Peer, flags: dict[str, Any]) -> None:
    if (run_dir / "args.json").exists():
        raise sac.RunError(f"{run_dir} holds a run. Choose a new --run-dir.")
    run_dir.mkdir(parents=True, exist_ok=True)
    versions = {name: importlib.metadata.version(name) for name in [*peer.packages, "gymnasium", "mujoco"]}
    metadata = {"script": peer.script, "flags": flags, "versions": versions}
    (run_dir / "args.json").write_text(json.dumps(metadata, indent=2) + "\n")


def train(args: Args, peer: Peer) -> None:
    flags = {name: value for name, value in vars(args).items() if name != "run_dir"}
    script_args = sac.resolve_args(sac.Args(**flags, device="cpu"), args.learning_starts)
    with sac.configure_process(script_args), sac.EnvAdapter(script_args) as eval_env:
        model = peer.make_model(args.env_id, seed=args.seed, learning_starts=args.learning_starts)
        write_metadata(args.run_dir, peer, flags)
        start_time = time.monotonic()
        with (args.run_dir / "eval.csv").open("w", buffering=1) as table:
            print("step,return_mean,return_std,q_start,discounted_return,seconds", file=table)
            while model.num_timesteps < args.total_timesteps:
                step_count = min(args.eval_every, args.total_timesteps - model.num_timesteps)
                model.learn(step_count, reset_num_timesteps=False, log_interval=None)
                with contextlib.ExitStack() as stack:
                    sac.preserve_generators(stack)  # evaluation seeds the global generators, which the peer uses
                    agent: Any = Agent(*peer.get_networks(model))
                    results = sac.evaluate(agent, eval_env, script_args)
                seconds = round(time.monotonic() - start_time, 2)
                print(model.num_timesteps, *results.values(), seconds, sep=",", file=table)


def main(peer: Peer) -> None:
    try:
        train(tyro.cli(Args), peer)
    except sac.RunError as error:
        sys.exit(str(error))
