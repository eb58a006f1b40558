"""SBX's CrossQ, for sweep.py. With --learning-starts 100, every setting but the critics' width is SBX's default.

JAX ignores --threads, so pin the process to give it one core. Needs benchmarks/requirements.txt.
"""

from typing import Any

import peer_run
from flax_layers import convert_linear, convert_norm, select_first_critic
from torch import nn

HIDDEN_SIZES = [256, 256]  # as ours; SBX's critics default to 1,024


def make_model(env_id: str, **kwargs: Any) -> Any:
    from sbx import CrossQ

    return CrossQ("MlpPolicy", env_id, policy_kwargs={"net_arch": HIDDEN_SIZES}, device="cpu", **kwargs)


def convert_to_torch(params: Any, statistics: Any) -> nn.Module:
    layers = []
    for index in range(len(HIDDEN_SIZES) + 1):  # the actor's one further layer is the head for log σ
        norm = convert_norm(params[f"BatchRenorm_{index}"], statistics[f"BatchRenorm_{index}"])
        layers += [norm, convert_linear(params[f"Dense_{index}"]), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def get_networks(model: Any) -> tuple[nn.Module, nn.Module]:
    actor = model.policy.actor_state
    critics = model.policy.qf_state
    return (
        convert_to_torch(actor.params, actor.batch_stats),
        convert_to_torch(select_first_critic(critics.params), select_first_critic(critics.batch_stats)),
    )


PEER = peer_run.Peer("sbx_crossq", ["sbx-rl", "jax"], make_model, get_networks)

if __name__ == "__main__":
    peer_run.main(PEER)
