"""Convert SBX's layers, which are dicts of arrays, to torch modules, so that our evaluation can run its agents."""

from typing import Any

import numpy as np
import torch
from torch import nn


def load_arrays(module: nn.Module, **arrays: Any) -> nn.Module:
    module.load_state_dict({name: torch.tensor(np.array(array)) for name, array in arrays.items()})
    return module


def convert_linear(params: Any) -> nn.Module:
    return load_arrays(nn.Linear(*params["kernel"].shape), weight=params["kernel"].T, bias=params["bias"])


def convert_norm(params: Any, statistics: Any) -> nn.Module:
    """Outside training, BatchRenorm is BatchNorm."""
    norm = nn.BatchNorm1d(len(params["bias"]), eps=0.001).eval()
    return load_arrays(
        norm,
        weight=params["scale"],
        bias=params["bias"],
        running_mean=statistics["mean"],
        running_var=statistics["var"],
    )


def select_first_critic(critics: Any) -> dict[str, Any]:
    """SBX stacks its critics along the first dimension of each array."""
    (layers,) = critics.values()
    return {name: {key: array[0] for key, array in layer.items()} for name, layer in layers.items()}
