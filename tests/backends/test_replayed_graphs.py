import pytest
import torch

from benchmark.base.errors import Unsupported
from benchmark.process.worker.devices import Device
from benchmark.rules.user_rules import USER_RULES, register


@pytest.fixture
def log(monkeypatch):
    """Of the passes of `logged`, on a device that seems to replay CUDA graphs."""
    passes = []

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            passes.append("forward")
            return x * 2

        @staticmethod
        def backward(context, gradient):
            passes.append("backward")
            return gradient * 2

    monkeypatch.setattr(Device, "replays_graphs", lambda self: True)
    register("logged", lambda x: Logged.apply(x))
    yield passes
    del USER_RULES["logged"]


def test_each_backward_follows_a_forward_of_its_own_outside_the_timing(opened, log):
    workload = opened("eager", "logged(T([4]))", direction="backward").workload
    workload.clock = lambda: log.append("clock") or 0
    workload.time(1)
    log.clear()
    workload.time(3)
    assert log == ["forward", "clock", "backward", "clock"] * 3


def test_a_rotation_is_skipped(opened, log):
    with pytest.raises(Unsupported, match="CUDA graphs"):
        opened("eager", "logged(T([4]))", "logged(T([8]))", direction="backward")
