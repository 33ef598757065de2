"""Says what a trace's event is by its category, and which Python frames are worth keeping."""

from __future__ import annotations

import re
import sys

from benchmark.dumps.records import ANNOTATION, DROPPED, FRAME, KERNEL, LAUNCH, OPERATOR, OVERHEAD, UNSORTED

# The source of a category that we do not know. Its events are counted, reported, and then dropped.
UNKNOWN = -2

ONNX_NODE = "Node"
# Arrows that run from a launch to its kernel: the older autograd profiler's, and Ascend's.
LAUNCH_ARROWS = frozenset({"cpu_to_cuda", "async_npu"})
# Kineto's arrows. They are only needed where its kernels carry no ids.
KINETO_ARROW = "ac2g"

_SOURCES = {
    "cpu_op": OPERATOR,
    "custom operator": UNSORTED,
    "operator": UNSORTED,
    "": UNSORTED,
    "user_annotation": ANNOTATION,
    "python_function": FRAME,
    "overhead": OVERHEAD,
    ONNX_NODE.lower(): OPERATOR,
    "session": ANNOTATION,  # ONNX Runtime's
    **dict.fromkeys(LAUNCH_ARROWS, LAUNCH),
}
_KERNELS = re.compile(r"kernel|(gpu_)?mem(cpy|set)|(concurrent|mtia_ccp|xpu|hpu)_(kernel|events)|xpu_op")
_LAUNCHES = re.compile(r"(\w+_)?runtime|\w+_driver|hpu_op")
# These hold no work, or repeat what other events say.
_WITHOUT_WORK = re.compile(
    r"trace|gpu_user_annotation|cuda_sync|cuda_event|cpu_instant_event|cuda_profiler_range|external_correlation"
    r"|fwdbwd|forward_backward|ac2g|async_\w+|[de][en]queue|gc|python|mxnet_c_api|device storage|pool memory"
)

# `train.py(12): step`, or `<ipython-input-3>(7): <module>`
_FRAME = re.compile(r"(?P<path>.+)\(\d+\): \S+")
_TORCH = re.compile(r"(?:.*[/\\])?(?:torch|triton)[/\\]|<frozen |<string>")
_LOADER_FRAME = re.compile(r".*data_?loader\.py\(\d+\): __(?:next|iter)__")


class Sources(dict[str | None, int]):
    """Maps a category to its source: OPERATOR, KERNEL... of records.py, or UNKNOWN."""

    def __missing__(self, category: str | None) -> int:
        text = (category or "").lower()
        if text in _SOURCES:
            source = _SOURCES[text]
        elif _KERNELS.fullmatch(text):
            source = KERNEL
        elif _LAUNCHES.fullmatch(text):
            source = LAUNCH
        else:
            source = DROPPED if _WITHOUT_WORK.fullmatch(text) else UNKNOWN
        self[category] = source
        return source


class UsefulFrames(dict[str | None, bool]):
    """Maps a Python frame's name to whether it is the user's code or a library's, or else fetches a batch.

    Frames of torch and of Python itself are most of a trace with stacks, and name no line that a user could change.
    """

    def __missing__(self, name: str | None) -> bool:
        frame = _FRAME.fullmatch(name or "")
        if frame is None:
            is_useful = False
        elif is_loader_frame(frame[0]):
            is_useful = True
        else:
            package = re.split(r"[/\\.]", frame["path"], maxsplit=1)[0]
            is_useful = not _TORCH.match(frame["path"]) and package not in sys.stdlib_module_names
        self[name] = is_useful
        return is_useful


def is_loader_frame(name: str) -> bool:
    """Return whether a Python frame is a data loader's, handing out its next batch."""
    return _LOADER_FRAME.fullmatch(name) is not None
