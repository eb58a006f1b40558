"""Pendulum with altered rewards, to test a method's robustness: `--env-id reward_env:AlteredPendulum-v0`."""

from typing import SupportsFloat

import gymnasium as gym


class AlteredReward(gym.RewardWrapper):
    """Multiplies rewards by scale, and by 0 in this environment's first zero_steps steps."""

    def __init__(self, scale: float = 1.0, zero_steps: int = 0) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.scale = scale
        self.zero_steps = zero_steps
        self.step_count = 0

    def reward(self, reward: SupportsFloat) -> float:
        self.step_count += 1
        return self.scale * float(reward) if self.step_count > self.zero_steps else 0.0


gym.register("AlteredPendulum-v0", lambda **kwargs: AlteredReward(**kwargs), max_episode_steps=200)
