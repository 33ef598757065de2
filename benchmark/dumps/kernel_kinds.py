"""Tells what kind of work a kernel does from its name, for NVIDIA's, AMD's and torch's own libraries."""

from __future__ import annotations

import functools
import re

from benchmark.dumps import roles

COMMUNICATION = "communication"
COPY = "copies"
ATTENTION = "attention"
CONVOLUTION = "convolutions"
MATMUL = "matrix products"
ELEMENTWISE = "element-wise"
OTHER = "other"

# The first that matches counts. A library builds attention and convolutions from its matrix products, so they lead.
_KINDS = [
    (kind, re.compile(pattern, re.IGNORECASE))
    for kind, pattern in {
        COMMUNICATION: r"cross_device_reduce|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|^hcom_|deep_ep",
        COPY: r"^mem(cpy|set)|__amd_rocclr_|CatArrayBatchedCopy|direct_copy_kernel",
        "compiled (Triton)": r"^triton_(poi|red|per|for)_",
        "optimizer and foreach": r"multi_tensor_apply",
        ELEMENTWISE: r"elementwise_kernel",
        "key-value cache": r"reshape_and_cache|kv_?cache|store_cache",
        ATTENTION: r"attention|attn|fmha|sdpa|flash_(fwd|bwd)|flash::|\bpa_|_mla_",
        CONVOLUTION: r"conv(?!ert)|fprop|[dw]grad|winograd|igemm|im2col",
        MATMUL: r"gemm|gemv|matmul|^Cijk_|nvjet|splitk|cublas|^triton_tem_|moe.*mm",
        "normalization": r"norm|\bbn_[fb]w|_bn_|welford|RowwiseMoments",
        "softmax": r"softmax",
        "reductions": r"reduce|scan|sort|topk|top_k|argmax",
        "indexing": r"index|gather|scatter|embedding(?<!rotary_embedding)",
        "activations and rotary": r"act_and_mul|silu|gelu|relu|swiglu|rotary|rope",
    }.items()
]
_CROSSES_TO_THE_HOST = re.compile(r"Memcpy.*(HtoD|DtoH|Host)|Copy(HostToDevice|DeviceToHost)", re.IGNORECASE)
_USES_TF32 = re.compile(r"[tx]f32|s168\d*gemm|tensorop_s", re.IGNORECASE)
# A kernel's own name is at the front. Its template arguments can run to thousands of characters, and name anything.
_TELLING_CHARACTERS = 250


@functools.lru_cache(maxsize=8192)
def kind_of(kernel: str) -> str:
    """Return the kind of a kernel, such as "matrix products"."""
    if roles.is_collective_kernel(kernel):
        return COMMUNICATION
    own_name = re.split(r"[<(](?!anonymous)", kernel[:_TELLING_CHARACTERS], maxsplit=1)[0]
    for text in (own_name, kernel[:_TELLING_CHARACTERS]):
        for kind, pattern in _KINDS:
            if pattern.search(text):
                return COPY if kind == ELEMENTWISE and "direct_copy_kernel" in kernel else kind
    return OTHER


def is_memory_operation(kernel: str) -> bool:
    """Return whether an event on a device is a copy or a fill that the runtime made, and so no real kernel."""
    return kernel.lower().startswith(("memcpy", "memset", "__amd_rocclr_"))


def crosses_to_the_host(kernel: str) -> bool:
    """Return whether an event on a device copies data to or from the host."""
    return _CROSSES_TO_THE_HOST.match(kernel) is not None


def uses_tf32(kernel: str) -> bool:
    return _USES_TF32.search(kernel) is not None
