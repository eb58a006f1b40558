"""Stable-Baselines3's SAC with our default settings, for sweep.py. Needs the speed extra."""

import functools
from typing import Any

import peer_run
import peers
from torch import nn


def get_networks(model: Any) -> tuple[nn.Module, nn.Module]:
    return nn.Sequential(model.actor.latent_pi, model.actor.mu), model.critic.q_networks[0]


make_model = functools.partial(peers.make_model, "stable_baselines3", "sac")
PEER = peer_run.Peer("sb3_sac", ["stable-baselines3", "torch"], make_model, get_networks)

if __name__ == "__main__":
    peer_run.main(PEER)
