"""Makes the runs in this directory with release 2.0's scripts: PYTHONPATH=CHECKOUT_OF_b8370cb python make.py

Beside each run, NAME.pt holds the weights that release 2.0 reaches when it extends the run to 60 steps.
"""

import importlib
import shutil
import tempfile
from pathlib import Path

import torch

ALGORITHM_FLAGS = {"ddpg": {"noise_type": "ou"}, "td3": {}, "sac": {}}
COMMON_FLAGS = {
    "env_id": "Pendulum-v1",
    "env_kwargs": {"max_episode_steps": 12},
    "hidden_sizes": (6, 5),
    "batch_size": 8,
    "total_timesteps": 42,
    "learning_starts": 10,
    "buffer_size": 50,
    "eval_every": 20,
    "eval_episodes": 2,
    "policy_lr": 1e-2,
    "q_lr": 2e-2,
    "tau": 0.1,
    "device": "cpu",
    "threads": 1,
}

for algorithm, flags in ALGORITHM_FLAGS.items():
    script = importlib.import_module(f"{algorithm}_continuous")
    directory = Path(__file__).parent / algorithm
    script.train(script.Args(run_dir=directory, **COMMON_FLAGS, **flags))
    with tempfile.TemporaryDirectory() as extended_directory:
        shutil.copytree(directory, extended_directory, dirs_exist_ok=True)
        agent = script.train(script.Args(resume=extended_directory, total_timesteps=60))
    torch.save(agent.state_dict(), f"{directory}.pt")
    (events_path,) = directory.glob("events.*")
    events_path.rename(directory / "events.out.tfevents.0")
    for path in [directory / ".lock", *directory.glob("script_*.py")]:  # the script is in Git history
        path.unlink()
