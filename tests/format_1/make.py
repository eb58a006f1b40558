"""Makes the runs in this directory with release 1.0's scripts: PYTHONPATH=CHECKOUT_OF_d284df9 python make.py

Beside each run, NAME.pt holds some batches, and the outputs of release 1.0's networks after learning from them.
"""

import importlib
from pathlib import Path

import torch

RUNS = {"ddpg": {"noise_type": "ou"}, "td3": {}, "sac": {}, "sac-fixed": {"alpha": 0.2}}
COMMON = {"env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 12}, "hidden_sizes": (6, 5), "batch_size": 8}
COMMON |= {"total_timesteps": 42, "learning_starts": 10, "buffer_size": 35, "eval_every": 20, "eval_episodes": 2}
COMMON |= {"policy_lr": 1e-2, "q_lr": 2e-2, "tau": 0.1, "device": "cpu", "threads": 1}

for name, flags in RUNS.items():
    script = importlib.import_module(f"{name.split('-')[0]}_continuous")
    directory = Path(__file__).parent / name
    agent = script.train(script.Args(run_dir=directory, **COMMON, **flags))
    (events,) = directory.glob("events.*")
    events.rename(directory / "events.out.tfevents.0")
    batches = [(*(torch.randn(shape) for shape in [(8, 3), (8, 1), (8,), (8, 3)]), torch.zeros(8)) for _ in range(10)]
    for count, batch in enumerate(batches, 1):
        torch.manual_seed(count)
        agent.update(script.Batch(*batch), **agent.schedule(count))
    obs, action, *_ = batches[0]
    outputs = {"actor": agent.actor(obs), "q": agent.critic(obs, action), "target_q": agent.target_critic(obs, action)}
    outputs |= {"log_alpha": agent.log_alpha} if name.startswith("sac") else {"target_actor": agent.target_actor(obs)}
    torch.save({"batches": batches, "outputs": {k: v.detach() for k, v in outputs.items()}}, f"{directory}.pt")
