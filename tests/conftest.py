import importlib
import os
import signal

import pytest
import torch
import toy_envs
from helpers import ALGORITHMS

os.environ["JAX_PLATFORMS"] = "cpu"  # on a GPU, JAX multiplies in TF32, which is too imprecise for test_peers.py


def pytest_configure():
    """Under nohup or &, the scripts would inherit ignored signals, which the tests send. A handler is not inherited."""
    for number in signal.SIGINT, getattr(signal, "SIGHUP", signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(params=ALGORITHMS)
def script(request):
    return importlib.import_module(f"{request.param}_continuous")


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def skip_compiler(monkeypatch):
    """Make --compile replay its trace uncompiled, which is quick and must equal the eager result."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Every test is seeded, has an empty working directory and uses one thread."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda _: None)  # only a power failure would show its effect
    toy_envs.received_actions.clear()
    toy_envs.reset_seeds.clear()
    torch.manual_seed(0)
    torch.set_num_threads(1)
