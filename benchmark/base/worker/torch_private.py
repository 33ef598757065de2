"""Every private name of torch that opperf uses. A new release of torch is most likely to break something here."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from benchmark.base.errors import UsageError

# Modules to import ahead of a compilation, so that importing them is not counted in its time.
DYNAMO = "torch._dynamo"
AOT_AUTOGRAD = "torch._functorch.aot_autograd"
EXPORT = "torch.export._trace"

# This module's attributes that are imported on first use, as `module` or `module:attribute`. The compilers take seconds
# to import, and too old a torch must get as far as `require_version`.
_LAZY = {
    "dynamo": DYNAMO,
    "export_trace": EXPORT,
    "export_package": "torch.export.pt2_archive._package",
    "functorch_config": "torch._functorch.config",
    "CompileWrapper": "torch:_TorchCompileWrapper",
    "InductorWrapper": "torch:_TorchCompileInductorWrapper",
    "inductor": "torch._inductor",
    "inductor_codecache": "torch._inductor.codecache",
    "inductor_config": "torch._inductor.config",
    "inductor_cpp": "torch._inductor.codegen.cpp",
    "inductor_compile_fx": "torch._inductor.compile_fx",
    "inductor_metrics": "torch._inductor.metrics",
    "VecISA": "torch._inductor.cpu_vec_isa:VecISA",
    "opinfo": "torch.testing._internal.common_methods_invocations",
    "LoaderIterator": "torch.utils.data.dataloader:_BaseDataLoaderIter",
    "autograd_engine": "torch.autograd:Variable._execution_engine",
    "autograd_nodes_made": "torch.autograd:_get_sequence_nr",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "without_subclass_hooks": "torch._C:DisableTorchFunctionSubclass",
    "profiler_activities": "torch.autograd:_supported_activities",
    "native_functions": "torch._C:_VariableFunctions",
    "boolean_dispatched": "torch._jit_internal:boolean_dispatched",
    "operator_names": "torch._C:_dispatch_get_all_op_names",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "schemas_of": "torch._C:_jit_get_schemas_for_operator",
    "resolve_overload": "torch._C:_jit_resolve_packet",
    "set_deterministic": "torch._C:_set_deterministic_algorithms",  # the public one imports Inductor
    "function_modes": "torch._C:_len_torch_function_stack",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "is_alias_of": "torch._C:_is_alias_of",
    "valgrind_is_supported": "torch._C:_valgrind_supported_platform",
    "valgrind_toggle": "torch._C:_valgrind_toggle",
    "valgrind_toggle_and_dump": "torch._C:_valgrind_toggle_and_dump_stats",
}


def __getattr__(name: str) -> Any:
    """Import and return one of the names in `_LAZY`."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _LAZY[name].partition(":")
    return attrgetter(attribute)(import_module(module)) if attribute else import_module(module)


version_of = attrgetter("_version")  # of a tensor: how often it has been written to
is_view = methodcaller("_is_view")
storage_id = attrgetter("_cdata")
schema_of = attrgetter("_schema")  # of an overload
qualified_name = attrgetter("_qualified_op_name")  # of a packet
is_erased = attrgetter("_erased")  # of a graph's node
map_tensors_of_module = torch.nn.Module._apply


def require_version() -> None:
    """Raise UsageError if this interpreter's torch is too old."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 9):
        raise UsageError(f"opperf needs torch 2.9 or newer, and {sys.executable} has {torch.__version__}")


def taken_apart(compiled: Any) -> tuple[Any, tuple[Any]] | None:
    """Return how pickle can rebuild a function that `torch.compile` has wrapped, or None for anything else.

    That is the decorator, with the options that `torch.compile` was given, and the plain function as its argument.
    """
    plain = getattr(compiled, "_torchdynamo_orig_callable", None)
    context = __getattr__("dynamo").eval_frame.OptimizeContext
    if plain is None or not inspect.isfunction(compiled):
        return None
    for cell in compiled.__closure__ or ():
        if isinstance(cell.cell_contents, context):
            return cell.cell_contents, (plain,)
    return None


def spinning_kernel(device_module: Any) -> Any:
    """Return the function that keeps the device busy for a given number of cycles, or None if it has none."""
    return getattr(device_module, "_sleep", None)


def has_cuda_graphs(index: int) -> bool:
    """Return whether Inductor has set up CUDA graphs on the GPU with this index."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and trees.get_manager(index, create_if_none_exists=False) is not None


def tree_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in a nested structure, as `torch.export` sees them."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def packet_of(function: Any) -> OpOverloadPacket | None:
    """Return the `torch.ops` operator, with all its overloads, behind an overload or a custom op, or else None."""
    own = getattr(function, "_opoverload", function)  # a custom_op holds its overload
    own = getattr(own, "overloadpacket", own)
    return own if isinstance(own, OpOverloadPacket) else None


def schemas_behind(function: Any) -> list[Any] | None:
    """Return the schemas of the operators that a function may call, or None if it is written in Python."""
    if isinstance(function, OpOverload):
        return [function._schema]
    if isinstance(function, OpOverloadPacket):
        return torch._C._jit_get_schemas_for_operator(function._qualified_op_name)
    is_native = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    return torch._C._jit_get_schemas_for_operator(f"aten::{function.__name__}") if is_native else None


def named_arguments(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call by the names in the overload's schema."""
    positional = zip(overload._schema.arguments, args, strict=False)
    return {parameter.name: value for parameter, value in positional} | dict(kwargs)


def written_parameters(overload: OpOverload) -> list[str]:
    """Return the names of the parameters that the overload changes in place."""
    parameters = overload._schema.arguments
    return [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]


def erase_cast_checks(graph: fx.Graph) -> None:
    """Remove the assertion that `torch.export` adds to each cast. It is no part of the model."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)


def has_kernel_on(name: str, device_type: str) -> bool:
    """Return whether an operator, named as `aten::mm`, can run on this type of device."""
    key = torch._C._dispatch_key_for_device(device_type)
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key)


def is_composite(overload: OpOverload) -> bool:
    """Return whether the overload is written in C++ as calls of other operators (CompositeImplicitAutograd).

    `has_kernel_for_dispatch_key` will not do: it counts Python decompositions, on which `decomposed` crashes.
    """
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)


def decomposed(overload: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run a composite overload as the operators that it is made of, so that a dispatch mode sees those."""
    return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode for code that is never compiled."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import torch._dynamo, which takes a second


def set_version(tensor: torch.Tensor, version: int) -> None:
    """Set the counter by which autograd notices that a tensor has been written to."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


# The functions of `torch.nn.utils.clip_grad` by which `clip_grad_norm_` takes the norm, and scales the gradients.
CLIPPING_FUNCTIONS = "_get_total_norm", "_clip_grads_with_norm_"
READ_SCALAR = torch.ops.aten._local_scalar_dense.default  # behind `item()` and `bool()`


def has_loaded_compiler() -> bool:
    """Return whether `torch.compile` has been imported, which takes seconds."""
    return "torch._dynamo" in sys.modules


GROUPED_MM = torch.ops.aten._grouped_mm
no_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass


def with_all_dispatch_keys() -> Any:
    """Return a context in which operators dispatch as they do in plain code, even inside `__torch_dispatch__`."""
    keys = torch._C.DispatchKey
    included = torch._C.DispatchKeySet(keys.BackendSelect).add(keys.ADInplaceOrView)
    return torch._C._ForceDispatchKeyGuard(included, torch._C.DispatchKeySet(keys.AutocastCPU).add(keys.AutocastCUDA))


def fake_tensors() -> Any:
    """Return a mode in which new tensors have no memory, and real ones may be mixed in."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Return whether any hook, the module's own or a global one, runs before or after its forward."""
    shared = torch.nn.modules.module
    return any(
        [
            module._forward_hooks,
            module._forward_pre_hooks,
            shared._global_forward_hooks,
            shared._global_forward_pre_hooks,
        ]
    )


def convolve(layer: Any, tensor: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Run a convolution module with other weights."""
    return layer._conv_forward(tensor, weight, bias)


def without_dispatch_modes() -> Any:
    """Return a context in which no dispatch mode sees the operators that run."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()
