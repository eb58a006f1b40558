"""Small environments with known outputs."""

import functools
import os
import random
import threading
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

OBSERVATION_SPACES = {
    "dict": lambda: spaces.Dict(position=spaces.Box(-1, 1, (2, 2)), mode=spaces.Discrete(3)),
    "tuple": lambda: spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)]),
    "discrete": lambda: spaces.Discrete(4),
    "integer": lambda: spaces.Box(0, 9, (3,), np.int64),
    "float64": lambda: spaces.Box(-1, 1, (3,), np.float64),
    "scalar": lambda: spaces.Box(-1, 1, ()),
    "sequence": lambda: spaces.Sequence(spaces.Discrete(2)),
}
received_actions = []  # every action that any ToyEnv received
reset_seeds = []  # of every reset of any ToyEnv


class ToyEnv(gym.Env):
    """A counter: it resets to 0, adds 1 for a reward of 1, and is truncated at step 3. options vary that."""

    def __init__(self, low=(-1,), high=(1,), dtype="float32", **options):
        self.action_space = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        if options.get("discrete_actions"):
            self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        if "observations" in options:
            self.observation_space = OBSERVATION_SPACES[options["observations"]]()
        self.options = options
        self.total_steps = 0
        self.array = np.zeros(1, np.float32)

    def get_observation(self):
        if "observations" in self.options:
            return self.observation_space.sample()
        if self.options.get("wrong_size"):
            return np.zeros(5, np.float32)
        if self.options.get("reuse_array"):
            self.array[0] = self.count
            return self.array
        return np.array([self.total_steps if self.options.get("hidden_state") else self.count], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        reset_seeds.append(seed)
        self.count = 0
        if self.options.get("seeds_torch"):
            torch.manual_seed(self.np_random.integers(3))
        return self.get_observation(), {}

    def step(self, action):
        assert action.shape == self.action_space.shape
        assert action.dtype == self.action_space.dtype
        assert self.action_space.contains(action)
        received_actions.append(action)
        self.count += 1
        self.total_steps += 1
        obs = self.get_observation()
        reward = self.options.get("reward", 1.0)
        if self.total_steps == self.options.get("non_finite_at"):
            obs = obs + float(self.options.get("obs_offset", 0))
            reward += float(self.options.get("reward_offset", 0))
        if self.options.get("global_noise"):
            obs = obs + np.random.rand()
            reward = reward + random.random() + torch.rand(()).item()
        if self.total_steps == self.options.get("crash_at"):
            raise KeyboardInterrupt if self.options.get("interrupt") else ConnectionError("disconnected")
        if "reward_shape" in self.options:
            reward = np.full(self.options["reward_shape"], reward, np.float32)
        is_last = self.count == self.options.get("length", 3)
        ending = self.options.get("ending", "truncated")
        terminated = is_last and ending != "truncated"
        truncated = is_last and ending != "terminated"
        return obs, reward, terminated, truncated, {"success": is_last}


class SignalSender(gym.Wrapper):
    """Sends each $SIGNAL during the env's step number $SIGNAL_AT to this process or, as in kill, to $SIGNAL_PID."""

    step_count = 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == int(os.environ.get("SIGNAL_AT", 0)):
            for number in os.environ["SIGNAL"].split():
                os.kill(int(os.environ.get("SIGNAL_PID", os.getpid())), int(number))
            if "HANG" in os.environ:
                print("hanging", flush=True)
                time.sleep(300)
        return self.env.step(action)


def raise_type_error():
    return len(5)


def make_with_popped_setting(settings):
    return ToyEnv(reward=settings.pop("reward", 1.0))


def make_in_directory(directory):
    os.chdir(directory)
    return ToyEnv()


class SingletonEnv(ToyEnv):
    """A simulator that can exist only once at a time."""

    exists = False

    def __init__(self):
        assert not SingletonEnv.exists, "the simulator is in use"
        SingletonEnv.exists = True
        super().__init__()

    def close(self):
        SingletonEnv.exists = False


def make_with_lock(lock):
    return ToyEnv()


gym.register("Unpicklable-v0", functools.partial(make_with_lock, threading.Lock()))
gym.register("Toy-v0", ToyEnv, disable_env_checker=True)
gym.register("CheckedToy-v0", ToyEnv)
gym.register("Faulty-v0", raise_type_error)
gym.register("Popping-v0", make_with_popped_setting)
gym.register("Chdir-v0", make_in_directory)
gym.register("Singleton-v0", SingletonEnv)
gym.register("Normalised-v0", lambda kind: getattr(gym.wrappers, f"Normalize{kind}")(gym.make("Pendulum-v1")))
gym.register("Signalling-v0", lambda: SignalSender(gym.make("Hopper-v4")), max_episode_steps=25)
