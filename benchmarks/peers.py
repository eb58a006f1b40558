"""Train with Stable-Baselines3 or SBX, given the same flags as our scripts and set up to do the same work."""

import importlib
import json
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro


def make_model(
    library: Literal["stable_baselines3", "sbx"],
    algorithm: Literal["ddpg", "td3", "sac"],
    /,
    env_id: str,
    env_kwargs: str = "{}",
    seed: int = 1,
    learning_starts: int = 1000,
    batch_size: int = 256,
    hidden_sizes: tuple[int, ...] = (256, 256),
    updates_per_step: int = 1,
    device: str = "cpu",
) -> Any:
    from stable_baselines3.common.noise import NormalActionNoise

    env = gym.make(env_id, **json.loads(env_kwargs))
    zeros = np.zeros(gym.spaces.flatdim(env.action_space))
    return getattr(importlib.import_module(library), algorithm.upper())(
        "MlpPolicy",
        env,
        learning_rate=3e-4,
        buffer_size=1_000_000,
        learning_starts=learning_starts,
        batch_size=batch_size,
        train_freq=1,
        gradient_steps=updates_per_step,
        action_noise=None if algorithm == "sac" else NormalActionNoise(zeros, zeros + 0.1),
        policy_kwargs={"net_arch": list(hidden_sizes)},
        seed=seed,
        device=device,
    )


if __name__ == "__main__":
    tyro.cli(make_model).learn(10**9, log_interval=None)
