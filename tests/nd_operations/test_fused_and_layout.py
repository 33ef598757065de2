"""Each pattern and conversion computes what its name says, by an independent spelling in NumPy."""

import numpy as np
import pytest
import torch
from scipy import special

from benchmark import nd_operations
from benchmark.base.errors import Unsupported
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.rules.rule import RULES

nd_operations._load_all()


def quick(name, dtype="float64"):
    """The quick case's inputs, and what the operator makes of them."""
    subject = CallSubject(Case((RULES[name].calls("quick")[0],)), Settings("cpu", dtype, 1, allocator="system"), 0)
    subject.open("forward")
    return subject.prepared.inputs[0], subject.workload.call()


def layer_norm(x, residual, weight, bias):
    total = x + residual
    return (total - total.mean(-1, keepdims=True)) / np.sqrt(total.var(-1, keepdims=True) + 1e-5) * weight + bias


def rms_norm(x, residual, weight):
    total = x + residual
    return np.stack([total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-6) * weight, total])


def masked_softmax(scores, mask):
    assert mask.any() and not mask.all(-1).any()
    weights = np.exp(scores / np.sqrt(16)) * ~mask
    return weights / weights.sum(-1, keepdims=True)


FUSED = {
    "signed_log1p": lambda x: np.copysign(np.log(1 + np.abs(x)), x),
    "bias_gelu": lambda x, bias: (x + bias) * special.ndtr(x + bias),
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "add_layer_norm": layer_norm,
    "rms_norm_residual": rms_norm,
    "scaled_masked_softmax": masked_softmax,
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_pattern_agrees_with_numpy(name):
    inputs, result = quick(name)
    result = torch.stack(result) if isinstance(result, tuple) else result
    np.testing.assert_allclose(result, FUSED[name](*(tensor.numpy() for tensor in inputs)), rtol=1e-9, atol=1e-12)


def test_rotary_embedding_turns_pairs_as_complex_numbers():
    random = np.random.default_rng(0)
    x, angles = random.normal(size=(2, 3, 5, 8)), random.uniform(0, 6, size=(5, 4))
    tables = [torch.from_numpy(np.tile(function(angles), 2)) for function in (np.cos, np.sin)]
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    result = RULES["rotary_embedding"].function(torch.from_numpy(x), *tables)
    np.testing.assert_allclose(result, np.concatenate([turned.real, turned.imag], -1), atol=1e-12)


# What a conversion leaves in memory, in order.
IN_MEMORY = {
    "to_channels_last": lambda x: x.transpose(0, 2, 3, 1),
    "from_channels_last": lambda x: x,
    "transpose_contiguous": lambda x: x.T,
    "split_heads": lambda x: np.stack(np.split(x, 12, axis=2), axis=1),
    "merge_heads": lambda x: np.concatenate(list(x.swapaxes(0, 1)), axis=2),
}


@pytest.mark.parametrize("name", IN_MEMORY)
def test_a_conversion_copies_into_the_order_that_it_names(name):
    (x,), result = quick(name)
    assert result.data_ptr() != x.data_ptr()
    np.testing.assert_array_equal(result.as_strided([result.numel()], [1]), IN_MEMORY[name](x.numpy()).ravel())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", ["to_mkldnn", "from_mkldnn"])
def test_onednn_conversions_change_the_format_and_not_the_values(name):
    (x,), result = quick(name, "float32")
    assert (x.is_mkldnn, result.is_mkldnn) == (name == "from_mkldnn", name == "to_mkldnn")
    assert torch.equal(x.to_dense(), result.to_dense())


def test_every_cast_changes_the_dtype():
    assert all(call.args[0].dtype != call.args[1].name for call in RULES["cast"].calls("default"))


@pytest.mark.parametrize("name", ["host_to_device", "pinned_to_device", "device_to_host"])
def test_a_transfer_is_skipped_on_a_cpu_where_it_would_copy_nothing(name):
    with pytest.raises(Unsupported, match="needs an accelerator; use --ctx gpu"):
        quick(name)


def test_onednn_conversions_are_skipped_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    with pytest.raises(Unsupported, match="without oneDNN"):
        quick("to_mkldnn", "float32")
