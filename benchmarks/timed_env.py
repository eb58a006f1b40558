"""An environment wrapper that times whichever program steps it: `--env-id timed_env:Timed-v0`.

It prints a report after the warm-up and after each round of steps, and starts a round for each line on stdin.
"""

import json
import time
from typing import Any

import gymnasium as gym
from memory import get_peak_bytes

REPORT_PREFIX = "Timing report: "
WARMUP_STEPS = 12  # learning steps that count as start-up: compilation and graph capture happen in them
SIMULATED_STEPS = 1000  # later random steps repeat these, so that a large buffer fills in little time
STEP_MULTIPLE = 6  # a round holds whole periods of an actor that learns at every second or third update


class TimingWrapper(gym.Wrapper):
    """Times learning in rounds of at least `seconds`, and blocks the program between them."""

    def __init__(self, env: gym.Env, random_steps: int, seconds: float) -> None:
        super().__init__(env)
        self.random_steps = random_steps
        self.seconds = seconds
        self.step_count = 0
        self.transitions: list[Any] = []
        self.start_step = 1
        self.start_time = 0.0
        self.random_step_rate = 0.0

    def step(self, action: Any) -> Any:
        self.step_count += 1
        if self.step_count == 1:
            self.start_time = time.perf_counter()
        if self.step_count == SIMULATED_STEPS:
            self.random_step_rate = self.compute_step_rate()
        if self.step_count <= SIMULATED_STEPS:
            self.transitions.append(self.env.step(action))
            return self.transitions[-1]
        if self.step_count <= self.random_steps:
            return *self.transitions[self.step_count % SIMULATED_STEPS][:4], {}

        timed_steps = self.step_count - self.random_steps - WARMUP_STEPS
        is_due = time.perf_counter() - self.start_time >= self.seconds
        if timed_steps == 0 or (timed_steps > 0 and timed_steps % STEP_MULTIPLE == 0 and is_due):
            self.report_and_wait()
        return self.env.step(action)

    def compute_step_rate(self) -> float:
        return (self.step_count - self.start_step) / (time.perf_counter() - self.start_time)

    def report_and_wait(self) -> None:
        report = {
            "steps_per_second": self.compute_step_rate(),
            "random_steps_per_second": self.random_step_rate,
            "peak_megabytes": get_peak_bytes() / 1e6,
        }
        print(REPORT_PREFIX + json.dumps(report), flush=True)
        input()
        self.start_step = self.step_count
        self.start_time = time.perf_counter()


def make_timed_env(env_id: str, **kwargs: Any) -> TimingWrapper:
    return TimingWrapper(gym.make(env_id), **kwargs)


gym.register("Timed-v0", "timed_env:make_timed_env", disable_env_checker=True, order_enforce=False)
