"""An out-of-tree device in Python, on torch's PrivateUse1 key. Its memory is the host's, and so are its kernels.

opperf overhead --load examples/mydevice.py --ctx mydevice
opperf run 'relu(T([64, 64]))' --load examples/mydevice.py --ctx mydevice
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "mydevice"
_setup_privateuseone_for_python_backend(NAME)
aten = torch.ops.aten
_DEVICE = torch.device(NAME, 0)
_CPU_KEY = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _relabel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """For operators that touch only sizes and strides, torch's CPU kernels work on any device."""
    return operator.redispatch(_CPU_KEY, *args, **kwargs)


def _point_at(tensor: Tensor, host: Tensor) -> Tensor:
    """The host's memory is kept on the storage, where views and autograd's aliases of a tensor find it."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _DEVICE, memory.nbytes())
    storage.host = memory  # type: ignore[attr-defined]
    geometry = host.storage_offset(), host.shape, host.stride()
    return _relabel(aten.set_.source_Storage_storage_offset, tensor, storage, *geometry)


def _with_bits_of(source: Tensor, tensor: Tensor) -> Tensor:
    """Conjugation and negation may be lazy: a bit on the tensor, which its memory does not show."""
    torch._C._set_conj(tensor, source.is_conj())
    torch._C._set_neg(tensor, source.is_neg())
    return tensor


def _to_device(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_to_device, value))
    if not torch.is_tensor(value):
        return value
    if value.layout != torch.strided or value.is_quantized:
        raise NotImplementedError(f"{NAME} has no storage for sparse or quantized tensors")
    if value._is_zerotensor():  # autograd's zeros, which have no memory
        value = torch.zeros(value.shape, dtype=value.dtype)
    return _with_bits_of(value, _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value))


def _to_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_to_host, value))
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not torch.is_tensor(value) or value.device != _DEVICE:
        return value
    memory = value.untyped_storage().host  # type: ignore[attr-defined]
    host = torch.empty(0, dtype=value.dtype).set_(memory, value.storage_offset(), value.shape, value.stride())
    return _with_bits_of(value, host)


@cache
def _tensor_only_positions(operator: Any) -> list[int]:
    """The arguments for which the operator takes no Python number. Only a few, such as `add`, take one anywhere."""
    if torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return []
    arguments = [argument for argument in operator._schema.arguments if not argument.kwarg_only]
    return [position for position, argument in enumerate(arguments) if isinstance(argument.type, torch.TensorType)]


def _wrap_numbers(operator: Any, args: Any) -> Any:
    """The 2 of `x % 2` is a tensor inside torch, but reaches a kernel in Python as a number again."""
    wrapped = list(args)
    for position in _tensor_only_positions(operator):
        if isinstance(number := args[position], int | float | complex):
            dtype = torch.result_type(next(filter(torch.is_tensor, args), number), number)
            wrapped[position] = torch.tensor(number, dtype=dtype)
    return tuple(wrapped)


def launch(operator: Any, args: Any, kwargs: Any, meets_host: bool) -> Any:
    """Where a real device would queue a kernel. `meets_host`: an argument lies in the host's own memory."""
    return operator(*args, **kwargs)


def _compute(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the operator on host tensors that share the arguments' memory."""
    host_args = _wrap_numbers(operator, _to_host(args))
    host_kwargs = {name: _to_host(value) for name, value in kwargs.items()}
    result = launch(operator, host_args, host_kwargs, any(torch.is_tensor(arg) and arg.is_cpu for arg in args))
    if not operator._schema.is_mutable:
        return _to_device(result)
    originals = {}
    for given, host in zip((*args, *kwargs.values()), (*host_args, *host_kwargs.values()), strict=True):
        if torch.is_tensor(given):
            originals[id(host)] = given
            if (given.shape, given.stride()) != (host.shape, host.stride()):  # resized, as an out= tensor may be
                _point_at(given, host)

    def returned(value: Any) -> Any:
        return originals[id(value)] if id(value) in originals else _to_device(value)

    return tuple(map(returned, result)) if isinstance(result, tuple) else returned(result)


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(_compute, "PrivateUse1")

_kernels = torch.library.Library("aten", "IMPL")
for _view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.view_as_real, aten.view_as_complex):
    _kernels.impl(_view.default, partial(_relabel, _view.default), "PrivateUse1")
# torch's generic kernels for these would expect more of a device than the fallback.
for _whole in (aten.copy_, aten.convolution, aten.convolution_backward, aten.native_layer_norm, aten.native_group_norm):
    _kernels.impl(_whole.default, partial(_compute, _whole.default), "PrivateUse1")
