"""A case in this process, for the peers that the studies measure against."""

import torch
from torch.utils.benchmark import Timer

from benchmark import nd_operations
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.measure.worker.subjects.call import CallSubject


def subject(text: str, device: str = "cpu") -> CallSubject:
    nd_operations._load_all()
    return CallSubject(Case((parse_call(text),)), Settings(device, threads=torch.get_num_threads()), seed=0)


def timer(opened: CallSubject) -> Timer:
    """torch's Timer, at its defaults, on the very function and arguments of the pass that is open."""
    workload = opened.workload
    return Timer("function(*frame)", globals={"function": workload.function, "frame": workload.frames[0]})
