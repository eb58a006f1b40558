"""SBX's SAC, for sweep.py. With --learning-starts 100, every setting is SBX's default.

JAX ignores --threads, so pin the process to give it one core. Needs benchmarks/requirements.txt.
"""

import functools
from typing import Any

import peer_run
import peers
from flax_layers import convert_linear, select_first_critic
from torch import nn


def convert_to_torch(dense_layers: list[Any]) -> nn.Module:
    layers = [layer for params in dense_layers for layer in (convert_linear(params), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def get_networks(model: Any) -> tuple[nn.Module, nn.Module]:
    actor = model.policy.actor_state.params["params"]  # its last two layers are the heads: the mean, then log σ
    critic = select_first_critic(model.policy.qf_state.params["params"])
    return (
        convert_to_torch([actor[name] for name in sorted(actor)[:-1]]),
        convert_to_torch([critic[name] for name in sorted(critic)]),
    )


PEER = peer_run.Peer("sbx_sac", ["sbx-rl", "jax"], functools.partial(peers.make_model, "sbx", "sac"), get_networks)

if __name__ == "__main__":
    peer_run.main(PEER)
