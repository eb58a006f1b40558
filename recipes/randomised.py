"""Hopper with a new mass and friction in each episode.

Copy this file to the working directory, and train with --env-id randomised:RandomHopper-v0
"""

from typing import Any

import gymnasium as gym
import mujoco


class RandomisePhysics(gym.Wrapper):
    def __init__(self, env: Any, spread: float) -> None:
        super().__init__(env)
        self.model = env.unwrapped.model
        self.spread = spread
        self.nominal_mass = self.model.body_mass.copy()
        self.nominal_inertia = self.model.body_inertia.copy()
        self.nominal_friction = self.model.geom_friction.copy()

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        # Drawn from the env's own generator, after the seeding, so that a resumed episode gets the same values.
        mass_scale, friction_scale = self.np_random.uniform(1 - self.spread, 1 + self.spread, size=2)
        self.model.body_mass[:] = mass_scale * self.nominal_mass
        self.model.body_inertia[:] = mass_scale * self.nominal_inertia
        self.model.geom_friction[:] = friction_scale * self.nominal_friction
        mujoco.mj_setConst(self.model, mujoco.MjData(self.model))
        return result


def make_env(spread: float = 0.3, **kwargs: Any) -> RandomisePhysics:
    return RandomisePhysics(gym.make("Hopper-v5", **kwargs), spread)


gym.register("RandomHopper-v0", f"{__name__}:make_env", max_episode_steps=1000)
