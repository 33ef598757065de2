"""A made-up host and GPU, whose trace has times that a test can work out by hand."""

import contextlib
import json

from tests.dumps.traces import event

LATENCY = 5  # from the start of a launch to that of its kernel, on an idle GPU
H100 = "NVIDIA H100 80GB HBM3"


def shapes(*dims, dtype="c10::BFloat16", values=()):
    """Return the recorded arguments of a call with these tensors, followed by these values."""
    kinds = ["" if value == "" else "ScalarList" if value.startswith("[") else "Scalar" for value in values]
    return {
        "Input Dims": [*dims, *[[]] * len(values)],
        "Input type": [dtype] * len(dims) + kinds,
        "Concrete Inputs": [""] * len(dims) + list(values),
    }


class Program:
    """Each method is something that the host does, starting where the last one ended."""

    def __init__(self, gpu=H100, device=0):
        self.gpu, self.device = gpu, device
        self.events = []
        self.now = 0
        self.free_at = {}  # by stream
        self.capturing = False

    def runtime(self, name, length=2, **args):
        correlation = len(self.events) + 1000
        self.events.append(event(name, self.now, length, "cuda_runtime", correlation=correlation, **args))
        return correlation

    def kernel(self, name, length, correlation, stream=7):
        start = max(self.now + LATENCY, self.free_at.get(stream, 0))
        self.free_at[stream] = start + length
        self.events.append(event(name, start, length, "kernel", pid=self.device, tid=stream, correlation=correlation))

    def call(self, op, kernel_us, host_us=10, kernel=None, stream=7, named=False, **args):
        """Run an operator that launches one kernel."""
        kernel = kernel or f"{op}_kernel"
        self.events.append(event(op if "::" in op else f"aten::{op}", self.now, host_us, **args))
        correlation = self.runtime("cudaLaunchKernel", **({"kernel": kernel} if named else {}))
        if not self.capturing:
            self.kernel(kernel, kernel_us, correlation, stream)
        self.now += host_us

    def item(self):
        length = max([*self.free_at.values(), self.now]) + 4 - self.now
        self.events.append(event("aten::item", self.now, length))
        self.runtime("cudaStreamSynchronize", length)
        self.now += length

    @contextlib.contextmanager
    def label(self, name, cat="user_annotation"):
        start = self.now
        yield
        self.events.append(event(name, start, self.now - start, cat))

    def pause(self, length, label=None, cat="user_annotation"):
        with self.label(label, cat) if label else contextlib.nullcontext():
            self.now += length

    @contextlib.contextmanager
    def capture(self):
        self.runtime("cudaStreamBeginCapture")
        self.now += 5
        self.capturing = True
        yield
        self.capturing = False
        self.runtime("cudaStreamEndCapture")
        self.now += 5

    def replay(self, *kernels):
        correlation = self.runtime("cudaGraphLaunch")
        for name, length in kernels:
            self.kernel(name, length, correlation)
        self.now += 10

    @property
    def text(self):
        properties = [{"id": self.device, "name": self.gpu, "numSms": 132}]
        return json.dumps({"deviceProperties": properties, "traceEvents": self.events}, indent=1)

    def save(self, path):
        path.write_text(self.text)
        return path
