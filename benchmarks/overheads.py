"""Time TD3's evaluation and checkpoints beside Stable-Baselines3's, and measure the memory that checkpoints add.

Needs the speed extra, and twice the size of a replay in free memory and disk: pip install ".[speed]"
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peers
import torch
import tyro
from memory import get_peak_bytes

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import td3_continuous as td3

EVAL_ENV_ID = "HalfCheetah-v5"  # its episodes are all the same length
EVAL_EPISODES = 10
EPISODE_STEPS = 1000


def time_call(function: Callable[[], object]) -> tuple[float, float]:
    """Return the duration of a call in seconds, and the process's peak memory afterwards in GB."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start, get_peak_bytes() / 1e9


def measure_ours(task: str, env_id: str, directory: Path) -> tuple[float, float]:
    path_flag = {"resume" if task == "load" else "run_dir": directory}
    flags: dict[str, Any] = {"env_id": env_id, "eval_episodes": EVAL_EPISODES, "device": "cpu"} | path_flag
    args = td3.resolve_args(td3.Args(**flags), default_learning_starts=25_000)
    with td3.configure_process(args) as device, td3.EnvAdapter(args) as env:
        agent = td3.Agent(args, env.obs_dim, env.action_dim, device)
        if task == "evaluate":
            return time_call(lambda: td3.evaluate(agent, env, args))
        replay = td3.ReplayBuffer(args.buffer_size, env.obs_dim, env.action_dim, device)
        run = td3.Run(args, agent, replay, env, td3.GraphedUpdate(agent, device))
        if task == "load":
            return time_call(run.load_checkpoint)
        with run.open():
            replay.rows.uniform_()
            replay.added = len(replay.rows)
            costs = time_call(run.save_checkpoint if task == "save" else lambda: None)
    return costs


def measure_sb3(task: str, env_id: str, directory: Path) -> tuple[float, float]:
    from stable_baselines3.common.evaluation import evaluate_policy

    model = peers.make_model("stable_baselines3", "td3", env_id)
    if task == "evaluate":
        return time_call(lambda: evaluate_policy(model, model.env, EVAL_EPISODES))

    def load_model() -> None:
        model.set_parameters(directory / "model.zip")
        model.load_replay_buffer(directory / "replay")

    if task == "load":
        return time_call(load_model)
    for array in (model.replay_buffer.observations, model.replay_buffer.next_observations, model.replay_buffer.actions):
        torch.from_numpy(array).uniform_()

    def save_model() -> None:
        model.save(directory / "model.zip")
        model.save_replay_buffer(directory / "replay")
        os.sync()  # ours is on the disk when it returns

    return time_call(save_model if task == "save" else lambda: None)


def run_in_subprocess(measure: Callable, task: str, env_id: str, directory: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, task, env_id, directory).result()


def main(env_id: str = "Humanoid-v5") -> None:
    """Time evaluation on HalfCheetah-v5, and saving and loading a full replay of 1M steps of another environment."""
    lines = [
        "| implementation | evaluation steps/s | GB, replay full | save s | peak GB | load s | peak GB |",
        "|---" * 7 + "|",
    ]
    for implementation, measure in {"ours": measure_ours, "sb3": measure_sb3}.items():
        with tempfile.TemporaryDirectory() as directory:
            eval_seconds, _ = run_in_subprocess(measure, "evaluate", EVAL_ENV_ID, Path(directory))
            _, filled_gigabytes = run_in_subprocess(measure, "fill", env_id, Path(directory, "fill"))
            save_costs = run_in_subprocess(measure, "save", env_id, Path(directory))
            load_costs = run_in_subprocess(measure, "load", env_id, Path(directory))
        cells = [implementation, f"{EVAL_EPISODES * EPISODE_STEPS / eval_seconds:,.0f}"]
        cells += [f"{value:.2f}" for value in (filled_gigabytes, *save_costs, *load_costs)]
        lines.append(f"| {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    tyro.cli(main)
