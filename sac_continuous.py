# /// script
# requires-python = ">=3.15"
# dependencies = ["torch~=2.16.0", "gymnasium[mujoco]~=1.4.0", "mujoco>=3.13,<4.3", "tyro~=1.0.17", "tensorboard",
#     "filelock~=4.7"]
# ///
"""SAC: Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications" (arXiv:1812.05905).

A stochastic actor π and critics Qᵢ learn from replayed transitions (s, a, r, s′). Qᵢ′ is the target network of Qᵢ.
    (1) policy       a = tanh(u),  u ~ N(m(s), σ(s)²),  log π(a|s) = log N(u) - Σ log(1 - tanh(u)²)
    (2) target       y = r + γ (1 - terminated) (minᵢ Qᵢ′(s′, a′) - α log π(a′|s′)),  a′ ~ π(s′)
    (3) critic       minimise Σᵢ mean (Qᵢ(s, a) - y)²
    (4) actor        minimise mean (α log π(a|s) - minᵢ Qᵢ(s, a)),  a ~ π(s)
    (5) temperature  minimise log α · (entropy - target entropy),  entropy = -mean log π(a|s)
    (6) targets      θ′ ← θ′ + τ (θ - θ′)
"""

import contextlib
import copy
import copyreg
import csv
import dataclasses
import io
import json
import math
import os
import pickle
import random
import re
import shlex
import signal
import subprocess
import sys
import time
import traceback
import types
import warnings
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # before torch loads, so that idle OpenMP threads release their cores
import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter


@dataclasses.dataclass
class Args:
    env_id: str = "Hopper-v4"  # a Gymnasium id, or my_module:MyEnv-v0 for a module in the working directory
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)  # arguments for gym.make: '{"name": 0.01}'
    seed: int = 1  # seeds the networks, the noise and the environments
    total_timesteps: int = 1_000_000  # environment steps to train for; any count may be written as 1e6
    learning_starts: int | None = None  # steps of random actions; if unset, 5,000, or a quarter of a shorter run
    buffer_size: int = 1_000_000  # capacity of the replay buffer, in transitions
    batch_size: int = 256  # transitions in each update
    gamma: float = 0.99  # discount factor
    tau: float = 0.005  # interpolation factor of the target network update
    policy_lr: float = 3e-4  # learning rate of the actor and the temperature
    q_lr: float = 3e-4  # learning rate of the critics
    hidden_sizes: Sequence[int] = (256, 256)  # widths of the hidden layers of every network
    updates_per_step: int = 1  # updates for each environment step
    alpha: float | None = None  # a fixed temperature; if unset, it is learned, starting from 1
    target_entropy: float | None = None  # for a learned temperature; if unset, minus the number of action dimensions
    device: str = "auto"  # cpu, cuda or cuda:N; auto selects CUDA if it is available
    threads: int = min(4, torch.get_num_threads())  # CPU threads; use 1 when each core has a run
    compile: bool = False  # compile the update: faster steps after a slower start; needs a C++ compiler
    cuda_graphs: bool = True  # on a GPU, replay the update as a CUDA graph; disable to debug it
    eval_every: int = 25_000  # steps between deterministic evaluations; there is also one at the end
    eval_episodes: int = 5  # episodes in each; 0 creates no second environment, for a robot that exists only once
    checkpoint_minutes: float = 10.0  # minutes between checkpoints; a run also saves whenever it ends or stops
    run_dir: Path | None = None  # output directory; if unset, runs/{env}__{script}__{seed}__{time}
    resume: Path | None = None  # continue the run in this directory, with its saved flags
    evaluate: Path | None = None  # instead of training, evaluate this directory's agent, or a file such as its best.pt

    __slots__ = ("given_flags", "__dict__")  # a slot keeps given_flags out of vars(args)

    def __new__(cls, *_: Any, **flags: Any) -> Self:
        args: Any = super().__new__(cls)
        args.given_flags = set(flags)  # Args(resume=DIR) takes every other flag from the saved run
        return args


def make_env(args: Args) -> gym.Env:
    """Create an environment for training, evaluation or a tool. Wrappers go here."""
    env = gym.make(args.env_id, **copy.deepcopy(args.env_kwargs))
    return env


def make_mlp(input_size: int, hidden_sizes: Sequence[int], output_size: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for hidden_size in hidden_sizes:
        layers += [nn.Linear(input_size, hidden_size), nn.ReLU(inplace=True)]
        input_size = hidden_size
    return nn.Sequential(*layers, nn.Linear(input_size, output_size))


class Actor(nn.Module):
    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.net = make_mlp(obs_dim, hidden_sizes, 2 * action_dim)  # m(s) and log σ(s)

    def forward(self, obs: Tensor) -> Tensor:  # the deterministic action
        mean, _ = self.net(obs).chunk(2, dim=-1)
        return mean.tanh()  # in [-1, 1]; EnvAdapter rescales actions to the environment's bounds

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:  # (1): actions (B, action_dim), log-probabilities (B,)
        mean, log_std = self.net(obs).chunk(2, dim=-1)
        log_std = log_std.clamp(-20, 2)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))  # log(1 - tanh(u)²), exact at large |u| too
        return u.tanh(), (log_normal - log_slope).sum(dim=-1)


class QNetwork(nn.Module):
    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.net = make_mlp(obs_dim + action_dim, hidden_sizes, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], dim=1)).squeeze(1)  # (B, 1) -> (B,)


class Batch(NamedTuple):
    obs: Tensor  # (B, obs_dim)
    action: Tensor  # (B, action_dim)
    reward: Tensor  # (B,)
    next_obs: Tensor  # (B, obs_dim)
    terminated: Tensor  # (B,), 1 at a terminal state; 0 at a time limit, where the target still bootstraps


class ReplayBuffer:
    def __init__(self, capacity: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        self.widths = (obs_dim, action_dim, 1, obs_dim, 1)
        with explain_errors("The replay buffer does not fit in memory. Lower --buffer-size.", RuntimeError):
            self.rows = torch.empty(capacity, sum(self.widths), device=device)  # a ring buffer of transitions
        self.added = 0

    def add(self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool) -> None:
        row = np.concatenate([obs, action, [reward], next_obs, [terminated]], dtype=np.float32)
        self.rows[self.added % len(self.rows)].copy_(torch.from_numpy(row), non_blocking=True)
        self.added += 1

    def sample(self, batch_size: int) -> Batch:
        indices = torch.randint(min(self.added, len(self.rows)), (batch_size,), device=self.rows.device)
        obs, action, reward, next_obs, terminated = self.rows.index_select(0, indices).split(self.widths, dim=1)
        return Batch(obs, action, reward.squeeze(1), next_obs, terminated.squeeze(1))


def check_shapes(expected: tuple[int, ...], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != expected:  # not an assert, which python -O would remove
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {expected}")


@torch.no_grad()
def update_target(target_network: nn.Module, network: nn.Module, tau: float) -> None:
    for target_param, param in zip(target_network.parameters(), network.parameters(), strict=True):
        target_param.lerp_(param, tau)  # θ′ ← θ′ + τ (θ - θ′)


class Agent(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.actor = Actor(obs_dim, action_dim, args.hidden_sizes)
        self.critics = nn.ModuleList(QNetwork(obs_dim, action_dim, args.hidden_sizes) for _ in range(2))
        self.target_critics = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.to(device)
        actor_and_alpha = [*self.actor.parameters(), self.log_alpha]
        # For speed only. fused: one kernel steps all parameters. capturable: the step can run in a CUDA graph.
        self.actor_optimizer = torch.optim.Adam(actor_and_alpha, args.policy_lr, fused=True, capturable=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.q_lr, fused=True, capturable=True)

    @torch.no_grad()
    def act(self, obs: Tensor, explore: bool) -> Tensor:
        return self.actor.sample(obs)[0] if explore else self.actor(obs)

    def get_value(self, obs: Tensor) -> Tensor:  # evaluation compares it with the return, to measure overestimation
        return self.critics[0](obs, self.actor(obs))

    def update(self, batch: Batch) -> dict[str, Tensor | float]:
        """Run one update, and return the metrics whose means go to TensorBoard."""
        B = len(batch.obs)
        args = self.args
        alpha = self.log_alpha.detach().exp() if args.alpha is None else args.alpha
        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(batch.next_obs)
            next_q = torch.stack([critic(batch.next_obs, next_action) for critic in self.target_critics]).amin(dim=0)
            target = batch.reward + args.gamma * (1 - batch.terminated) * (next_q - alpha * next_log_prob)  # (2)
        q_values = [critic(batch.obs, batch.action) for critic in self.critics]

        # Shape guard: (B, 1) against (B,) broadcasts to (B, B) with no error, and every Q then regresses to the
        # batch's mean target instead of its own. So each term must be exactly (B,).
        check_shapes((B,), reward=batch.reward, terminated=batch.terminated, next_q=next_q, next_log_prob=next_log_prob)
        check_shapes((B,), target=target, q1=q_values[0], q2=q_values[1])

        q_losses = torch.stack([nn.functional.mse_loss(q, target) for q in q_values])  # (3)
        self.critic_optimizer.zero_grad()
        q_losses.sum().backward()
        self.critic_optimizer.step()
        metrics = {"qf_loss": q_losses, "qf1_values": q_values[0]}

        action, log_prob = self.actor.sample(batch.obs)
        q = torch.stack([critic(batch.obs, action) for critic in self.critics]).amin(dim=0)
        check_shapes((B,), q=q, log_prob=log_prob)  # a (B, B) here would even have the right mean
        actor_loss = (alpha * log_prob - q).mean()  # (4)
        entropy = -log_prob.detach().mean()
        target_entropy = -action.shape[1] if args.target_entropy is None else args.target_entropy
        alpha_loss = self.log_alpha * (entropy - target_entropy) if args.alpha is None else 0.0  # (5)
        self.actor_optimizer.zero_grad()  # (4) reaches only the actor and (5) only α, so one step serves both
        (actor_loss + alpha_loss).backward(inputs=[*self.actor.parameters(), self.log_alpha])  # and not the critics
        self.actor_optimizer.step()
        update_target(self.target_critics, self.critics, args.tau)  # (6)
        return metrics | {"actor_loss": actor_loss, "entropy": entropy, "alpha": alpha}


def train(args: Args) -> Agent:
    args = resolve_args(args, default_learning_starts=5_000)  # validates the flags, and fills in the unset ones
    if args.alpha is not None and args.target_entropy is not None:
        raise RunError("A fixed --alpha has no --target-entropy. Pass only one of them.")
    with configure_process(args) as device, EnvAdapter(args) as env:  # flat observations, and actions in [-1, 1]
        seed_generators("networks", args.seed)
        agent = Agent(args, env.obs_dim, env.action_dim, device)
        replay = ReplayBuffer(args.buffer_size, env.obs_dim, env.action_dim, device)
        update = GraphedUpdate(agent, device)  # agent.update, replayed as a graph on a GPU or under --compile
        random_steps = args.learning_starts or 1  # the first update needs a transition to sample

        # A checkpoint holds every attribute of agent and replay, and no local or global variable.
        with Run(args, agent, replay, env, update).open() as run:  # resumes if requested, and saves on any exit
            for step in run.iterate_steps():  # counts from 1; logs, evaluates and saves between steps
                obs = env.obs
                if step <= random_steps:
                    action = torch.empty(env.action_dim).uniform_(-1, 1).numpy()
                else:
                    action = agent.act(torch.as_tensor(obs[None], device=device), explore=True)[0].cpu().numpy()
                    for _ in range(args.updates_per_step):  # before env.step, so that a GPU and the env overlap
                        run.metrics |= update(replay.sample(args.batch_size))

                next_obs, reward, terminated, truncated, info = env.step(action)
                replay.add(obs, action, reward, next_obs, terminated)  # truncation is not termination
                if terminated or truncated:
                    run.log_episode(info)
                    env.reset()
    return agent


# ---- The algorithm ends here. The rest is the same in the DDPG, TD3 and SAC scripts. ----

SCRIPT_NAME = Path(__file__).stem
SOURCE_CODE = Path(__file__).read_text(encoding="utf-8")
SOURCE_FILENAME = f"script_{zlib.crc32(SOURCE_CODE.encode()):08x}.py"
FORMAT_VERSION = 2  # of the run directory
LOG_INTERVAL = 1000  # steps
RESULT_FILENAMES = ["checkpoint.pt", "agent.pt", "best.pt", "policy.pt", "eval.csv"]


class RunError(Exception):
    """An error that the command line reports without a traceback."""


@contextlib.contextmanager
def explain_errors(message: str, *error_types: type[Exception]) -> Iterator[None]:
    """Raise errors of these types again as a RunError that starts with message."""
    try:
        yield
    except error_types as error:
        raise RunError(f"{message} ({error!s:.400})") from error


def check_finite(name: str, value: Any) -> None:
    if not np.isfinite(value).all():
        raise RunError(f"{name} is NaN or infinite. Check the environment's outputs and the learning rates.")


def seed_generators(*key: str | int) -> int:
    """Seed the global generators from key. Seeding each step leaves no generator state to save or to isolate."""
    seed = zlib.crc32(repr(key).encode()) // 4
    random.seed(seed)
    np.random.seed(seed)
    for generator in torch.default_generator, *torch.cuda.default_generators:
        generator.manual_seed(seed)
    return seed


def preserve_generators(stack: contextlib.ExitStack) -> None:
    """Restore the present state of the global generators when stack exits."""
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    for generator in torch.default_generator, *torch.cuda.default_generators:
        stack.callback(generator.set_state, generator.get_state())


@contextlib.contextmanager
def configure_process(args: Args) -> Iterator[torch.device]:
    """Apply --device and --threads, and restore the caller's settings and random generators on exit."""
    device_name = args.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")
    available_names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if device_name not in available_names and f"{device_name}:0" not in available_names:
        raise RunError(f"--device {args.device} is not available. Use cpu, or with a GPU, cuda or cuda:N.")
    test_tensor = torch.ones(2, device=device_name)
    with explain_errors("--compile needs a working C++ compiler.", RuntimeError):
        # Even when disabled this imports Triton, which crashes if an environment has loaded OpenGL first.
        torch.compile(torch.neg, disable=not args.compile)(test_tensor)

    with contextlib.ExitStack() as stack, torch.cuda.device_of(test_tensor), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(is out of date|capturable=True|debug mode)")  # v4 envs; CUDA graphs
        preserve_generators(stack)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads)
        if os.getcwd() not in sys.path:  # for --env-id my_module:MyEnv-v0
            stack.callback(sys.path.remove, os.getcwd())
            sys.path.append(os.getcwd())
        cpu = torch.cpu.get_capabilities()
        if cpu.get("avx512_vp2intersect") and cpu["sse4a"] and not cpu["amx_bf16"]:  # AMD Zen 5
            matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "bf16"  # selects oneDNN, which is faster there and still computes in float32
        yield test_tensor.device


# ---- Environment and evaluation ----


class EnvAdapter(gym.Wrapper):
    """Exposes flat float32 observations and flat actions in [-1, 1], and records the current episode."""

    def __init__(self, args: Args) -> None:
        self.seed = seed_generators("env", args.seed)
        kwargs_errors = [TypeError] if args.env_kwargs else []  # an unknown keyword argument
        with explain_errors(f"Cannot make {args.env_id}.", gym.error.Error, ImportError, *kwargs_errors):
            super().__init__(make_env(args))
        space: Any = self.action_space
        if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise RunError(f"The action space {space} is not a Box of floats. Wrap the env, or use DQN or PPO.")
        if np.abs([space.low, space.high]).max() >= 1e10:
            raise RunError(f"The action space {space} is unbounded. Declare the real action bounds.")
        if self.has_wrapper_attr("obs_rms") or self.has_wrapper_attr("return_rms"):
            raise RunError("A Normalize wrapper makes replay and evaluation inconsistent. Use recipes/normalise.patch.")
        with explain_errors("The observation space has no fixed size.", ValueError):
            self.obs_dim = gym.spaces.flatdim(self.observation_space)
        self.action_dim = space.low.size
        self.low = space.low.astype(np.float64)
        self.high = space.high.astype(np.float64)
        # An episode may never end, so evaluation and the record of actions stop at this length.
        self.step_limit = getattr(self.spec, "max_episode_steps", None) or 10_000
        self.recent_rewards = deque(maxlen=LOG_INTERVAL)
        self.step_pending = False  # Run sets it at the start of a step, to know whether an error came before env.step

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        seed = self.seed + 1 if seed is None else seed
        seed_generators("reset", seed)
        obs, info = self.env.reset(seed=seed, options=options)
        self.obs = self.flatten_obs(obs)
        self.seed = seed
        self.actions = []
        self.episode_return = 0.0
        self.episode_length = 0
        self.done = False
        return self.obs, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        check_finite("action", action)
        scaled_action = (self.high + self.low + (self.high - self.low) * action.reshape(self.low.shape)) / 2
        scaled_action = scaled_action.clip(self.low, self.high)  # rounding can exceed a bound
        seed_generators("step", self.seed, self.episode_length)
        obs, reward, terminated, truncated, info = self.env.step(np.array(scaled_action, self.action_space.dtype))
        reward = np.asarray(reward, np.float64).item()
        check_finite("reward", reward)
        self.obs = self.flatten_obs(obs)
        self.actions.append(action.tolist())
        self.recent_rewards.append(reward)
        self.episode_return += reward
        self.episode_length += 1
        if self.episode_length > self.step_limit:
            self.actions.clear()
        self.done = terminated or truncated
        self.step_pending = False
        return self.obs, reward, bool(terminated), bool(truncated), info

    def flatten_obs(self, obs: Any) -> np.ndarray:
        flat_obs = np.array(gym.spaces.flatten(self.observation_space, obs), np.float32)
        if len(flat_obs) != self.obs_dim:
            raise RunError(f"The environment returned {len(flat_obs)} observations, but declares {self.obs_dim}.")
        check_finite("observation", flat_obs)
        return flat_obs

    def restore_episode(self, seed: int, actions: list, expected_obs: list) -> None:
        """Repeat a recorded episode's actions, because simulators do not pickle exactly."""
        self.reset(seed=seed)
        for action in actions:
            if not self.done:
                self.step(np.array(action, np.float32))
        if self.obs.tolist() != expected_obs:
            print("The unfinished episode is too long or is not reproducible, so a new episode starts.")
            self.reset()
        elif self.done:
            self.reset()


def copy_agent(agent: Agent, *shared_values: Any) -> Agent:
    """Return a copy in eval mode, whose act cannot change the original's state."""
    # deepcopy raises for a tensor that autograd has computed, so its memo supplies replacements.
    values = [value for _, owner in list_objects(agent, "", set()) for value in vars(owner).values()]
    memo = {id(value): value.detach() for value in values if getattr(value, "grad_fn", None)}
    return copy.deepcopy(agent, memo | {id(value): value for value in shared_values}).eval()


def run_episode(agent: Agent, env: EnvAdapter, seed: int, gamma: float) -> dict[str, float]:
    """Return the metrics of one episode without exploration noise."""
    device = next(agent.parameters()).device
    obs, info = env.reset(seed=seed)
    q_start = agent.get_value(torch.as_tensor(obs[None], device=device)).item()
    discounted_return = 0.0
    for t in range(env.step_limit):
        action = agent.act(torch.as_tensor(obs[None], device=device), explore=False)[0].cpu().numpy()
        obs, reward, _, _, info = env.step(action)
        discounted_return += gamma**t * reward
        if env.done:
            break
    else:
        print(f"Evaluation cut an episode at {env.step_limit:,} steps. Set max_episode_steps in --env-kwargs.")
    metrics = {"return": env.episode_return, "q_start": q_start, "discounted_return": discounted_return}
    return metrics | info.get("episode_metrics", {})


def evaluate(agent: Agent, env: EnvAdapter, args: Args) -> dict[str, float]:
    """Average episodes from the same initial states each time. Each result becomes a column of eval.csv."""
    agent = copy_agent(agent)
    seeds = np.random.default_rng(args.seed).integers(2**31, size=args.eval_episodes or 5).tolist()
    episodes = [run_episode(agent, env, seed, args.gamma) for seed in seeds]
    returns = [episode.pop("return") for episode in episodes]
    return_mean = np.mean(returns)
    return_std = np.std(returns)
    print(f"Return: {return_mean:,.2f} +/- {return_std:,.2f} (n = {len(returns)})", flush=True)
    results: dict = {"return_mean": return_mean, "return_std": return_std}
    for name in episodes[0]:
        results[name] = np.mean([episode.get(name, np.nan) for episode in episodes])
        if name not in ("q_start", "discounted_return"):
            print(f"{name}: {results[name]:.3g}")
    return results


# ---- Graph capture ----

UNTRACKABLE_TYPES = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)  # they change in place


def get_container(owner: Any) -> Any:
    """Return the mapping or the sequence that holds owner's items or attributes."""
    if isinstance(owner, dict | list | tuple | deque):
        return owner
    is_library_class = isinstance(owner, type) and owner.__module__ != __name__
    if is_library_class or isinstance(owner, Tensor | types.ModuleType | types.FunctionType):
        return ()
    return getattr(owner, "__dict__", ())


def list_references(owner: Any, path: str, visited: set[int]) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yield the path, container, key and value of everything that owner holds, recursively."""
    visited.add(id(owner))
    container = get_container(owner)
    for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
        if not str(key).startswith("__"):
            value_path = f"{path}.{key!s:.40}"
            yield value_path, container, key, value
            if id(value) not in visited:
                yield from list_references(value, value_path, visited)


class Snapshot:
    """What a graph holds constant: the Python values and tensor addresses of the agent and of the script's globals."""

    def __init__(self, agent: Agent) -> None:
        self.references = [*list_references(agent, "agent", set()), *list_references(globals(), SCRIPT_NAME, set())]
        self.addresses = []
        self.lengths = []
        for path, _, _, value in self.references:
            container = get_container(value)
            if isinstance(value, Tensor):
                self.addresses.append((path, value, value.data_ptr()))
            elif isinstance(container, dict | list | deque):
                self.lengths.append((path, container, len(container)))

    def find_replaced(self) -> str | None:
        try:
            for path, container, key, value in self.references:
                if container[key] is not value:
                    return path
        except LookupError:
            return path
        return next((path for path, tensor, address in self.addresses if tensor.data_ptr() != address), None)

    def find_resized(self) -> str | None:
        return next((path for path, container, length in self.lengths if len(container) != length), None)


def capture_cuda_graph(update: Callable) -> Callable:
    """Return a function that repeats update's kernels with one launch."""
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side_stream):  # the warm-up that CUDA requires
            update()
            update()
            torch.cuda.set_sync_debug_mode("error")  # a call such as .item() must fail here, not in the capture
            update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        metrics = update()

    def replay() -> dict[str, Tensor]:
        graph.replay()
        return metrics

    return replay


class ForbidHostReads(torch.overrides.TorchFunctionMode):
    """Raises where a trace would store a tensor's present value as a constant."""

    def __torch_function__(self, function: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise RuntimeError(f"update calls Tensor.{function.__name__}")
        return function(*args, **kwargs or {})


def compile_cpu_graph(update: Callable) -> Callable:
    """Trace update, gradients included, and compile the trace. torch.compile(update) would split into 13 graphs."""
    with ForbidHostReads():
        traced = torch.fx.experimental.proxy_tensor.make_fx(update)()
    traced.graph.eliminate_dead_code(lambda node: node.is_impure() and "profiler" not in str(node.target))
    for node in traced.graph.nodes:
        if "_fused_" in str(node.target):  # an optimiser's kernel, which does not compile
            node.target = torch.compiler.disable(node.target)
            node.target.__module__ = "opaque"  # or fx would unwrap it
    # GraphedUpdate checks what the trace depends on, so the compiler's own guards would only cost time.
    options: dict[str, Any] = {"cpp_wrapper": True, "guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
    compiled = torch.compile(torch.fx.GraphModule(traced, traced.graph), options=options)
    return torch.no_grad()(compiled)


class GraphedUpdate:
    """Calls agent.update, replayed as one graph for each set of options.

    A graph repeats tensor operations and runs no Python. Where that would change the result, updates run eagerly.
    """

    def __init__(self, agent: Agent, device: torch.device) -> None:
        self.agent = agent
        self.device = device
        self.update: Callable = agent.update
        self.enabled = agent.args.cuda_graphs if device.type == "cuda" else agent.args.compile
        if device.type == "cuda" and agent.args.compile:
            self.update = torch.compile(agent.update, options={"loop_ordering_after_fusion": False})  # crashes 2.11
        self.snapshot: Snapshot | None = None
        self.graphs = {}
        self.seen_keys = set()
        self.fallback_cause: str | None = None

    def __call__(self, batch: Batch, **options: Any) -> dict[str, Tensor]:
        self.check_snapshot()
        if not self.enabled:
            return self.run_eagerly(batch, options)
        key = f"{len(batch.obs)} {options}"
        if key not in self.graphs:
            return self.capture(key, batch, options)
        replay, inputs = self.graphs[key]
        torch._foreach_copy_(list(inputs), list(batch))
        return replay()

    def run_eagerly(self, batch: Batch, options: dict[str, Any]) -> dict[str, Tensor]:
        return {name: torch.as_tensor(value).detach() for name, value in self.update(batch, **options).items()}

    def capture(self, key: str, batch: Batch, options: dict[str, Any]) -> dict[str, Tensor]:
        """Update eagerly as a test. If a graph can repeat that, capture one, undo the updates and replay it."""
        snapshot = Snapshot(self.agent)
        with contextlib.ExitStack() as undo:  # so that a resumed run, which captures again, gets the same weights
            preserve_generators(undo)
            for _, tensor, _ in snapshot.addresses:
                undo.callback(tensor.data.copy_, tensor.detach().clone())
            metrics = self.run_test_update(copy.deepcopy(batch), options, snapshot)

            # An optimiser's first step adds its state, which is not a change that later updates repeat.
            is_initialising = key not in self.seen_keys and snapshot.find_resized() and not snapshot.find_replaced()
            self.seen_keys.add(key)
            self.snapshot = Snapshot(self.agent) if is_initialising else snapshot
            self.check_snapshot()
            if is_initialising or not self.enabled:
                undo.pop_all()
                return metrics

            try:
                inputs = type(batch)(*map(torch.clone, batch))
                capture_graph = capture_cuda_graph if self.device.type == "cuda" else compile_cpu_graph
                replay = capture_graph(lambda: self.run_eagerly(inputs, options))
                replay()  # the first call compiles
                self.graphs[key] = (replay, inputs)
            except Exception as error:  # the eager update succeeded, so the fault is the graph's
                self.disable(f"its capture failed: {error!r:.200}")
        return self(batch, **options)

    def run_test_update(self, batch: Batch, options: dict[str, Any], snapshot: Snapshot) -> dict[str, Tensor]:
        """Update eagerly, and disable graphs if the update has an input whose changes a snapshot would miss."""
        host_rng_state = pickle.dumps([random.getstate(), np.random.get_state()])
        gradients = [(param.grad, param.grad._version) for param in self.agent.parameters() if param.grad is not None]
        metrics = self.run_eagerly(batch, options)
        if any(gradient._version != version for gradient, version in gradients):  # _version counts in-place changes
            self.disable("update reuses the gradients of an earlier update")
        if host_rng_state != pickle.dumps([random.getstate(), np.random.get_state()]):
            self.disable("update draws from random or np.random")
        for name, value in options.items():
            if not isinstance(value, bool):
                self.disable(f"the argument {name} is not a bool")
        for path, _, _, value in snapshot.references:
            if isinstance(value, UNTRACKABLE_TYPES) or (isinstance(value, Tensor) and value.device != self.device):
                self.disable(f"{path} is not a tensor on {self.device}")
        return metrics

    def check_snapshot(self) -> None:
        if self.enabled and self.snapshot:
            path = self.snapshot.find_replaced() or self.snapshot.find_resized()
            if path:
                self.disable(f"{path} changes")

    def disable(self, cause: str) -> None:
        if self.enabled:
            print(f"Updates continue without a graph, which is slower, because {cause}.")
            self.fallback_cause = cause
        self.enabled = False


# ---- Saving and loading ----

CONSTANT_TYPES = (int, float, str, tuple, types.NoneType, Path, torch.device, torch.dtype, np.number, type)
FUNCTION_TYPES = (types.FunctionType, types.BuiltinFunctionType, np.ufunc)
MODULE_INTERNALS = set(vars(nn.Module()))
LOAD_ERRORS = (OSError, EOFError, pickle.UnpicklingError, RuntimeError, LookupError, ValueError)
copyreg.pickle(deque, lambda queue: (deque, (list(queue), queue.maxlen)))  # torch's safe loader cannot append to one


def load_file(file: Path | io.BytesIO, device: torch.device) -> Any:
    """Load tensors, numpy values, containers and this script's classes, without running code from the file."""
    safe_globals: list = [deque, np.ndarray, np.dtype, *(getattr(np.dtypes, name) for name in np.dtypes.__all__)]
    safe_globals += [np.zeros(1).__reduce__()[0], np.float32().__reduce__()[0]]  # numpy's unpickling functions
    for qualified_name in torch.serialization.get_unsafe_globals_in_checkpoint(copy.copy(file)):  # keeps file's offset
        value = globals().get(qualified_name.rpartition(".")[2])  # the script may have had another module name
        if isinstance(value, type) and value.__module__ == __name__:
            safe_globals.append((value, qualified_name))
    with torch.serialization.safe_globals(safe_globals):
        return torch.load(file, map_location={f"cuda:{index}": str(device) for index in range(64)})  # from any GPU


def write_file(path: Path, content: str | dict[str, Any]) -> None:
    """Replace path atomically, so that a crash leaves the old file or the new one."""
    temporary_path = path.with_name(".partial")
    with explain_errors(f"Cannot write {path}. Is the disk full, or the file open elsewhere?", OSError, RuntimeError):
        with temporary_path.open("wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)


def is_saveable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return True
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        load_file(file, torch.device("cpu"))
    except Exception:  # pickling can raise any type
        return False
    # A parameter in a list would come back as a copy, which no optimiser trains.
    return not any(isinstance(item, nn.Parameter) for *_, item in list_references(value, "", set()))


def is_constant(value: Any) -> bool:
    return all(isinstance(item, CONSTANT_TYPES + FUNCTION_TYPES) for *_, item in list_references([value], "", set()))


def list_objects(owner: Any, path: str, visited: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the path of owner, of its submodules and of the nested objects whose whole state is their attributes."""
    visited.add(id(owner))
    yield path, owner
    for name, value in (vars(owner) | getattr(owner, "_modules", {})).items():
        is_pure_python = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
        is_plain = is_pure_python and not hasattr(value, "state_dict")
        if (is_plain or isinstance(value, nn.Module | Args)) and id(value) not in visited:
            yield from list_objects(value, f"{path}.{name}".lstrip("."), visited)


class StateReader:
    """Reads the state of an agent or a buffer: its state_dict, and each other attribute under the key "path:name"."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.initial_attributes = {path: dict(vars(owner)) for path, owner in list_objects(root, "", set())}
        self.unsaveable = {}

    def read_state(self) -> dict[str, Any]:
        state = self.root.state_dict() if isinstance(self.root, nn.Module) else {}
        owners = {path: owner for path, owner in list_objects(self.root, "", set()) if path in self.initial_attributes}
        owner_ids = set(map(id, owners.values()))
        for path, owner in owners.items():
            for name in sorted(vars(owner).keys() - MODULE_INTERNALS):
                key = f"{path}:{name}"
                value = vars(owner)[name]
                initial_value = self.initial_attributes[path].get(name, ...)
                if value is initial_value and (isinstance(owner, Args) or is_constant(value)):
                    continue  # left to the code and the flags, which a resume may change
                if hasattr(value, "state_dict") and hasattr(initial_value, "state_dict"):
                    value = value.state_dict()
                if isinstance(owner, ReplayBuffer) and name == "rows":
                    # torch.save writes a view's whole storage. A round trip through numpy trims it without a copy.
                    chunks = value[: owner.added].split(2**15)
                    state[key] = [torch.from_numpy(chunk.numpy(force=True)) for chunk in chunks]
                elif id(value) in owner_ids:
                    continue
                elif is_saveable(value):
                    state[key] = value
                else:
                    self.unsaveable[f"{type(owner).__name__}.{name}"] = value
        return state


def set_state(root: Any, state: dict[str, Any]) -> None:
    """Restore what StateReader has read. Tensors and nested objects keep their identity."""
    if isinstance(root, nn.Module):
        root.load_state_dict({key: saved_value for key, saved_value in state.items() if ":" not in key})
    for path, owner in list(list_objects(root, "", set())):
        attributes = {key.partition(":")[2]: state[key] for key in state if key.startswith(f"{path}:")}
        chunks = attributes.pop("rows", []) if isinstance(owner, ReplayBuffer) else []
        for name, saved_value in attributes.items():
            value: Any = vars(owner).get(name)
            if hasattr(value, "load_state_dict") and isinstance(saved_value, dict):
                value.load_state_dict(saved_value)
            elif isinstance(value, Tensor) and isinstance(saved_value, Tensor):
                value.data = saved_value.to(value.device)
            else:
                setattr(owner, name, saved_value)
        if chunks:
            lengths = [len(chunk) for chunk in chunks]
            if sum(lengths) < len(owner.rows):  # added can be larger if the saved buffer had a lower capacity
                owner.added = sum(lengths)
            for rows in owner.rows[: owner.added].split(lengths):
                rows.copy_(chunks.pop(0))  # frees each chunk, so that the buffer is never in memory twice


def compute_test_actions(agent: Agent, obs_dim: int) -> Tensor:
    """Return the actions for fixed observations. A script that computes other ones has another policy."""
    seed_generators("test actions")
    observations = torch.randn(8, 1, obs_dim).to(next(agent.parameters()).device)
    return torch.cat([agent.act(obs, explore=False) for obs in observations]).cpu()


@contextlib.contextmanager
def open_agent(path: Path | str, /, **flags: Any) -> Iterator[tuple[Agent, EnvAdapter]]:
    """Yield a saved agent, on the CPU, and a new environment for it. flags override the run's."""
    path = Path(path).expanduser().resolve()
    metadata = read_metadata(path)
    args = convert_args(Args(**metadata["flags"] | flags | {"device": "cpu", "compile": False}))
    with configure_process(args) as device, EnvAdapter(args) as env:
        env.step_limit = max(env.step_limit, metadata.get("step_limit", 0))
        agent = Agent(args, env.obs_dim, env.action_dim, device).eval()
        advice = f"The run directory has the code that trained it: {metadata['code']}"
        with explain_errors(f"The agent in {path} is missing, damaged or from other networks. {advice}", *LOAD_ERRORS):
            state = load_file(path / "agent.pt" if path.is_dir() else path, device)
            set_state(agent, state)
        actions = compute_test_actions(copy_agent(agent), env.obs_dim)
        if not torch.allclose(actions, getattr(state, "test_actions", actions), atol=0.01):  # devices round differently
            raise RunError(f"This script computes other actions than the agent in {path} did. {advice}")
        if SOURCE_FILENAME not in metadata["code"]:
            print("The run was trained with other code, whose make_env may differ.", advice, file=sys.stderr)
        yield agent, env


def load_agent(path: Path | str) -> Agent:
    """Load the latest agent in a run directory, or a file in it such as best.pt."""
    with open_agent(path) as (agent, _):
        return agent


# ---- The run ----


class SignalHandler:
    """Defers a signal to the end of the step. A second Ctrl-C interrupts the step, but not the final save."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.pending_signal = 0
        self.sigint_count = 0
        self.interruptible = True
        for number in {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # nohup ignores SIGHUP
                with contextlib.suppress(ValueError):  # only the main thread can handle signals
                    stack.callback(signal.signal, number, signal.signal(number, self.handle_signal))

    def handle_signal(self, number: int, frame: Any) -> None:
        self.pending_signal = number
        if number == signal.SIGINT:
            self.sigint_count += 1
            if self.sigint_count > 1 and self.interruptible:
                traceback.print_stack(frame)
                self.raise_pending()

    def raise_pending(self) -> None:
        if self.pending_signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.pending_signal:
            sys.exit(128 + self.pending_signal)


class Run:
    """The progress of training, and the directory that holds its logs and checkpoints."""

    def __init__(self, args: Args, agent: Agent, replay: ReplayBuffer, env: EnvAdapter, update: GraphedUpdate) -> None:
        self.args = args
        self.agent = agent
        self.replay = replay
        self.env = env
        self.update = update
        self.agent_reader = StateReader(agent)
        self.replay_reader = StateReader(replay)
        self.directory = Path(str(args.run_dir))
        self.step = 0
        self.start_time = time.monotonic()
        self.metrics = {}  # from the latest updates
        self.recent_returns = deque(maxlen=10)
        self.evaluations = {}  # by step
        libraries = [torch, gym, np, sys.modules.get("mujoco")]
        self.provenance = {
            "flags": {name: value for name, value in dataclasses.asdict(args).items() if name not in PATH_FLAGS},
            "versions": {library.__name__: library.__version__ for library in libraries if library},
        }
        self.metadata: dict[str, Any] = {"format": FORMAT_VERSION, "script": SCRIPT_NAME, "code": []}

    @contextlib.contextmanager
    def open(self) -> Iterator[Self]:
        """Start or resume the run, and save a checkpoint on entry and on any exit."""
        with contextlib.ExitStack() as stack:
            self.check_agent()
            self.eval_env = stack.enter_context(EnvAdapter(self.args)) if self.args.eval_episodes else self.env
            if not self.args.resume:
                self.env.reset()
            self.lock_directory(stack)
            self.signals = SignalHandler(stack)
            if self.args.resume:
                self.load_checkpoint()
            elif any((self.directory / name).exists() for name in RESULT_FILENAMES):
                raise RunError(f"{self.directory} holds a run. Use --resume, or another --run-dir.")
            self.save_source_code()
            self.save_checkpoint()
            print(f"Training from step {self.step:,}. Curves:", join_command("tensorboard", "--logdir", self.directory))
            try:
                # purge_step discards the events that a killed run wrote after its last checkpoint.
                with SummaryWriter(self.directory, purge_step=self.step + 1) as self.writer:
                    yield self
            finally:
                self.signals.interruptible = False
                if self.env.step_pending:  # a resume takes an interrupted step again
                    self.step -= 1
                self.save_checkpoint()
                command = join_command(sys.executable, __file__, "--resume", self.directory)
                print(f"\nSaved at step {self.step:,}. To resume, or to extend the run:\n{command}", file=sys.stderr)
                self.check_saveable()
        self.signals.raise_pending()  # one may have arrived during the final save
        vars(self.agent).update(folder=self.directory, evaluations=list(self.evaluations.values()))

    def iterate_steps(self) -> Iterator[int]:
        """Yield each remaining step number, and then log, evaluate, save or exit as required."""
        args = self.args
        self.evaluate_if_due()  # an error may have interrupted it
        self.last_log = (self.step, time.perf_counter())
        while self.step < args.total_timesteps:
            self.step += 1
            self.env.step_pending = True
            seed_generators("agent", args.seed, self.step)
            yield self.step
            if self.step % LOG_INTERVAL == 0 or self.step == args.total_timesteps:
                self.log_progress()
            if self.step == args.learning_starts:  # random steps are far faster, and would skew the next rate
                self.last_log = (self.step, time.perf_counter())
            self.evaluate_if_due()
            self.signals.raise_pending()
            if time.monotonic() - self.last_save_time >= 60 * args.checkpoint_minutes:
                self.save_checkpoint()
                self.check_saveable()

    def check_agent(self) -> None:
        """Fail now if a checkpoint or an evaluation would fail later."""
        self.agent_reader.read_state()
        self.replay_reader.read_state()
        self.check_saveable()
        obs = torch.zeros(1, self.env.obs_dim, device=self.update.device)
        check_shapes((1,), get_value=copy_agent(self.agent).get_value(obs))

    def check_saveable(self) -> None:
        names = list(self.agent_reader.unsaveable | self.replay_reader.unsaveable)
        if names:
            raise RunError(f"Cannot save {names}. Use tensors, arrays, numbers, and containers or objects of those.")

    def check_divergence(self) -> None:
        losses = {name: value for name, value in self.metrics.items() if "loss" in name}
        for name, tensor in [*losses.items(), *self.agent.named_parameters()]:
            check_finite(f"At step {self.step:,}, {name}", tensor.float().numpy(force=True))

    def lock_directory(self, stack: contextlib.ExitStack) -> None:
        with explain_errors(f"Cannot create {self.directory}. Choose another --run-dir.", OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
        try:
            with explain_errors(f"Another process is training in {self.directory}.", filelock.Timeout):
                stack.enter_context(filelock.FileLock(self.directory / ".lock", timeout=0, fallback_to_soft=False))
        except OSError as error:
            print(f"Cannot lock {self.directory} ({error}). Make sure that no other process trains there.")

    def log_scalars(self, group: str, **values: float) -> None:
        for name, value in values.items():
            self.writer.add_scalar(f"{group}/{name}", value, self.step)

    def log_episode(self, info: dict[str, Any]) -> None:
        env = self.env
        self.recent_returns.append(env.episode_return)
        self.log_scalars("charts", episodic_return=env.episode_return, episodic_length=env.episode_length)
        self.log_scalars("charts", **info.get("episode_metrics", {}))
        env.step_limit = max(env.step_limit, 2 * env.episode_length)  # episodes of about this length do end

    def log_progress(self) -> None:
        self.check_divergence()
        last_step, last_time = self.last_log
        self.last_log = (self.step, time.perf_counter())
        steps_per_second = (self.step - last_step) / (time.perf_counter() - last_time)
        reward = np.mean(self.env.recent_rewards)
        self.log_scalars("charts", SPS=steps_per_second, reward=reward)
        self.log_scalars("losses", **{name: value.float().mean().item() for name, value in self.metrics.items()})

        percent = 100 * self.step // self.args.total_timesteps
        score = f"return {np.mean(self.recent_returns):,.2f}" if self.recent_returns else f"reward {reward:.3g}/step"
        minutes_left = (self.args.total_timesteps - self.step) / steps_per_second / 60
        status = f"{steps_per_second:,.0f} steps/s | {minutes_left:,.0f} min left" if self.metrics else "random actions"
        print(f"{percent:3}% | step {self.step:,} | {score} | {status}", flush=True)

    def evaluate_if_due(self) -> None:
        args = self.args
        is_due = self.step % args.eval_every == 0 or self.step == args.total_timesteps
        if not is_due or not args.eval_episodes or self.step in (0, *self.evaluations):
            return
        self.eval_env.step_limit = self.env.step_limit
        best_path = self.directory / "best.pt"
        if "best_return" not in self.metadata and best_path.exists():
            print("Evaluating best.pt again, to compare it on the same episodes.")
            best_agent = copy_agent(self.agent)
            set_state(best_agent, load_file(best_path, self.update.device))
            self.metadata["best_return"] = evaluate(best_agent, self.eval_env, args)["return_mean"]

        results = evaluate(self.agent, self.eval_env, args) | {"seconds": time.monotonic() - self.start_time}
        self.check_divergence()
        self.log_scalars("eval", **results)
        self.evaluations[self.step] = {"step": self.step} | {name: float(value) for name, value in results.items()}
        if results["return_mean"] >= self.metadata.get("best_return", -np.inf):
            self.save_agent("best.pt")
            self.metadata["best_return"] = results["return_mean"]
        self.save_metadata()
        self.save_results()

    def save_source_code(self) -> None:
        if SOURCE_FILENAME not in self.metadata["code"][-1:]:
            self.metadata["code"].append(SOURCE_FILENAME)
        write_file(self.directory / SOURCE_FILENAME, SOURCE_CODE)

    def save_metadata(self) -> None:
        metadata = self.metadata | self.provenance | {"step_limit": self.env.step_limit}
        write_file(self.directory / "args.json", json.dumps(metadata, indent=2, default=str))

    def save_agent(self, filename: str) -> None:
        state: Any = OrderedDict(item for item in self.agent_reader.read_state().items() if "optimizer" not in item[0])
        agent = copy_agent(self.agent, *self.agent_reader.unsaveable.values())
        state.test_actions = compute_test_actions(agent, self.env.obs_dim)  # not a key, so load_state_dict ignores it
        write_file(self.directory / filename, state)

    def save_results(self) -> None:
        self.save_agent("agent.pt")
        write_file(self.directory / "policy.pt", copy.deepcopy(self.agent.actor).cpu().state_dict())
        rows = self.evaluations.values()
        columns = dict.fromkeys(["step", *(name for row in rows for name in row)])  # unique, and in order
        table = io.StringIO()
        writer = csv.DictWriter(table, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_file(self.directory / "eval.csv", table.getvalue())

    def save_checkpoint(self) -> None:
        self.check_divergence()  # a diverged agent must not replace a valid one
        self.update.check_snapshot()  # so that a resume falls back to eager updates if this run is about to
        checkpoint = {
            "step": self.step,
            "seconds": time.monotonic() - self.start_time,
            "agent": self.agent_reader.read_state(),
            "replay": self.replay_reader.read_state(),
            "episode": (self.env.seed, self.env.actions, self.env.obs.tolist()),
            "evaluations": self.evaluations,
            "fallback_cause": self.update.fallback_cause,
        }
        self.save_metadata()
        write_file(self.directory / "checkpoint.pt", checkpoint)
        self.save_results()
        self.last_save_time = time.monotonic()

    def load_checkpoint(self) -> None:
        self.metadata = read_metadata(self.directory)
        if self.metadata["flags"]["eval_episodes"] != self.args.eval_episodes:
            self.metadata.pop("best_return", None)
        path = self.directory / "checkpoint.pt"
        with explain_errors(f"{path} is missing, damaged or from other networks.", *LOAD_ERRORS):
            checkpoint = load_file(path, self.update.device)
            set_state(self.agent, checkpoint["agent"])
            set_state(self.replay, checkpoint["replay"])
        self.step = checkpoint["step"]
        if self.step > self.args.total_timesteps:
            raise RunError(f"--total-timesteps must be at least the run's {self.step}.")
        self.start_time -= checkpoint["seconds"]
        self.evaluations = checkpoint["evaluations"]
        if SOURCE_FILENAME not in self.metadata["code"][-1:]:
            print(f"The code has changed since this run was saved. The new version is kept as {SOURCE_FILENAME}.")
        elif checkpoint.get("fallback_cause"):
            self.update.disable(checkpoint["fallback_cause"])
        self.env.step_limit = self.metadata.get("step_limit", self.env.step_limit)
        self.env.restore_episode(*checkpoint["episode"])


# ---- Flags and the command line ----

PATH_FLAGS = {"run_dir", "resume", "evaluate"}
HARDWARE_FLAGS = {"device", "threads", "compile", "cuda_graphs"}
MUTABLE_FLAGS = HARDWARE_FLAGS | {"total_timesteps", "eval_every", "eval_episodes", "checkpoint_minutes", "resume"}
FLAG_RANGES = [  # of all three scripts
    (0, 1, ["gamma", "tau"]),
    (0, 1e18, ["seed", "learning_starts", "policy_lr", "q_lr", "eval_episodes", "checkpoint_minutes"]),
    (0, 1e18, ["exploration_noise", "policy_noise", "noise_clip", "alpha"]),
    (1, 1e18, ["total_timesteps", "buffer_size", "batch_size", "hidden_sizes", "updates_per_step"]),
    (1, 1e18, ["num_critics", "policy_frequency", "threads", "eval_every"]),
    (-1e18, 1e18, ["target_entropy"]),
]


def join_command(*words: Any) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(map(str, words))


def parse_int(number: str | float) -> int:
    """Accept 1e6, but not 2.5."""
    return int(f"{float(number):.17g}")


def convert_to_json(value: Any) -> Any:
    """Return value as args.json stores it, unless that would change its meaning."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError(f"JSON cannot hold {value!r}; use numbers, strings, lists, and dicts with string keys")


def convert_args(args: Args) -> Args:
    """Validate args, and return a copy with the values that a resume would load, so that both train alike."""
    if not isinstance(args.env_id, str):
        raise RunError("env_id must be a string. Register the environment with gymnasium.register, and pass its id.")
    if sum(getattr(args, name) is not None for name in PATH_FLAGS) > 1:
        raise RunError("Pass only one of --run-dir, --resume and --evaluate.")
    flags = {}
    for field in dataclasses.fields(args):
        with explain_errors(f"--{field.name.replace('_', '-')} is invalid.", TypeError, ValueError):
            value = convert_to_json(getattr(args, field.name))
            if isinstance(value, float) and field.type in (int, int | None):
                value = parse_int(value)
            elif isinstance(value, str) and field.type in (Path, Path | None):
                value = Path(value).expanduser()
            elif isinstance(value, list) and isinstance(field.default, tuple):
                value = tuple(value)
            for low, high, names in FLAG_RANGES:
                if field.name in names and value is not None and not all(low <= x <= high for x in np.ravel(value)):
                    raise ValueError(f"it must be from {low} to {high}, not {value}")
        flags[field.name] = value
    return Args(**flags)


def read_metadata(path: Path | str) -> dict[str, Any]:
    """Read a run's args.json, given its directory or a file in it, and check that this script has its flags."""
    path = Path(path).expanduser()
    directory = path.parent if path.is_file() else path
    with explain_errors(f"{path} holds no run that can be read.", *LOAD_ERRORS):
        metadata = json.loads((directory / "args.json").read_text())
        if metadata["format"] != FORMAT_VERSION:
            command = join_command("python", "tools/migrate.py", directory)
            raise RunError(f"The run has format {metadata['format']}, not {FORMAT_VERSION}. Run: {command}")
        names = sorted(metadata["flags"].keys() ^ (vars(Args()).keys() - PATH_FLAGS))
    if names:
        raise RunError(f"The flags {names} differ from the run's. Use {metadata['script']}: {metadata['code']}")
    return metadata


def load_args(path: Path | str) -> Args:
    """Return the flags of a run, given its directory or a file in it."""
    return convert_args(Args(**read_metadata(path)["flags"]))


def merge_saved_args(args: Args, given_flags: set[str]) -> Args:
    """Return the flags of the run in args.resume, with the given ones that a resume may change."""
    saved_args = load_args(str(args.resume))
    default_args = convert_args(Args())
    changes = {}
    for name, value in vars(args).items():
        saved_value = getattr(saved_args, name)
        is_given = name in given_flags or value != getattr(default_args, name)
        if is_given and value != saved_value:
            is_spare_capacity = name == "buffer_size" and min(value, saved_value) >= saved_args.total_timesteps
            if name not in MUTABLE_FLAGS and not is_spare_capacity:
                raise RunError(f"--{name.replace('_', '-')} cannot change: the run has {saved_value}.")
            changes[name] = value
    return dataclasses.replace(saved_args, **changes)


def resolve_args(given_args: Any, default_learning_starts: int) -> Args:
    """Return a validated copy of the flags, in which learning_starts and run_dir are set."""
    args = convert_args(given_args)
    if args.evaluate:
        raise RunError("train does not evaluate a saved agent. Use load_agent, or --evaluate on the command line.")
    if args.resume:
        args = merge_saved_args(args, given_args.given_flags)
    if args.learning_starts is None:
        args.learning_starts = min(default_learning_starts, args.total_timesteps // 4)
    if max(args.learning_starts, 1) >= args.total_timesteps:
        raise RunError("--learning-starts leaves no update. It must be less than --total-timesteps.")
    env_name = re.sub(r"[^\w.-]", "-", args.env_id[:100])
    random_suffix = os.urandom(2).hex()  # for runs that start in the same second
    run_name = f"{env_name}__{SCRIPT_NAME}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{random_suffix}"
    args.run_dir = (args.resume or args.run_dir or Path("runs", run_name)).resolve()
    return args


def parse_args(argv: Sequence[str] | None = None, default: Any = tyro.MISSING_NONPROP) -> Args:
    """Parse the command line, accepting 1e6 for an integer and JSON for a dict."""

    def make_spec(metavar: str, parse: Callable[[str], Any]) -> tyro.constructors.PrimitiveConstructorSpec:
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar=metavar,
            instance_from_str=lambda words: parse(words[0]),
            is_instance=lambda value: True,
            str_from_instance=lambda value: [json.dumps(value)],
        )

    specs = {int: make_spec("INT", parse_int), dict[str, Any]: make_spec("JSON", lambda text: {**json.loads(text)})}
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda type_info: specs.get(type_info.type))
    return tyro.cli(Args, args=argv, default=default, registry=registry, config=[tyro.conf.DisallowNone])


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = parse_args(argv)
        saved_path = args.resume or args.evaluate
        if saved_path:
            args = parse_args(argv, default=load_args(saved_path))
        if args.evaluate:
            with open_agent(args.evaluate, **vars(args)) as (agent, env):
                evaluate(agent, env, args)
        else:
            train(args)
    except RunError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
