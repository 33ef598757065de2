"""Counts the work of a call by watching the operators that it dispatches.

Bytes are the least that must move: what is read of memory that existed before the call, once, and what is written
to that memory or returned. Intermediate results do not count. For `x * x.sigmoid()` on 4 MB, that is 8 MB: x is read
and the result is written. Its *traffic*, which counts each operator's reads and writes, is 20 MB.
"""

from __future__ import annotations

import contextlib
import re
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmark.analysis.flops import ALLOCATES, MOVES
from benchmark.analysis.limits import Work
from benchmark.base.worker import torch_private
from benchmark.calls.worker.outputs import leaves, tensors_in
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.measure.worker.limits import accesses, flops
from benchmark.measure.worker.limits.accesses import Region, bytes_covered, parts_of, region_of, storage_of
from benchmark.measure.worker.limits.outside_writes import refusing_outside_writes
from benchmark.measure.worker.timer import Workload
from benchmark.models.worker.training import wrapped
from benchmark.process.worker.devices import Device

_MOST_OPERATORS = 5000  # watching one takes some 30 µs
_MOST_METADATA = 16  # numbers in a result that holds no data, such as a shape

Access = tuple[Tensor, int | None]  # a tensor, and the most of its elements that are touched; None for all


def count(workload: Workload, may_be_empty: bool, runs_users_code: bool) -> Work:
    """Return the mean work of the workload's calls. Raise LookupError if it cannot be counted.

    With `may_be_empty`, the call may return memory that nothing has written, as `torch.empty` does.
    The user's code may call kernels that are no operators, so it is also watched for their writes.
    """
    warm = replace(workload, cold=False)
    with workload.mode():
        frames = (frame for burst in warm.bursts(warm.rotation_calls, singly=True) for frame in burst)
        turns = [_work_of_call(warm.function, frame, may_be_empty, runs_users_code) for frame in frames]
    workload.position = warm.position
    return _mean_work(turns)


def _mean_work(turns: Sequence[Work]) -> Work:
    """Return the mean work of a rotation's calls, as its time is their mean too."""
    fields: dict[str, Any] = {}
    for name in ("bytes_moved", "flops", "product_flops", "traffic_bytes", "operators", "crossing_bytes"):
        values = [getattr(work, name) for work in turns]
        fields[name] = None if None in values else round(statistics.fmean(values))
    return max(turns, key=lambda work: work.product_flops)._replace(**fields)


def with_formula(work: Work, prepared: PreparedCall) -> Work:
    """Return a forward pass's work with the FLOPs that its operator's rule gives, where none could be counted."""
    formula = prepared.rule.flops if prepared.rule else None
    if not formula or len(prepared.names) > 1 or work.flops is not None:
        return work
    try:
        total = round(statistics.fmean(map(formula, prepared.calls)))
    except Exception:  # a user's call may pass its arguments in a way that the formula does not expect
        return work
    return work._replace(flops=total or None)


def of_unwatched(prepared: PreparedCall, results: Sequence[Tensor]) -> Work:
    """Return the forward work of an operator that runs under no dispatch mode: its tensors, and its rule's FLOPs."""
    moved = sum(region_of(tensor).size for tensor in (*prepared.inputs[0], *results))
    return with_formula(Work(moved, None, 0, None, None, moved, 1, ("opaque",)), prepared)


def _work_of_call(
    function: Callable[..., Any], frame: Sequence[Any], may_be_empty: bool, runs_users_code: bool
) -> Work:
    """Make one call and return its work. Raise LookupError if it works where the dispatcher cannot see it."""
    shared_elements = [0]

    def to_numpy(original: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
        shared_elements.append(tensor.numel())
        return original(tensor, **options)

    with (
        wrapped(Tensor, "numpy", to_numpy),
        refusing_outside_writes(frame) if runs_users_code else contextlib.nullcontext(),
    ):
        watcher, result = _watch(function, frame)
    if max(shared_elements) > _MOST_METADATA:
        raise LookupError("a tensor was handed to NumPy")
    return watcher.work(result, may_be_empty)


def may_use_tf32(device: Device, call: Callable[[], Any]) -> bool:
    """Return whether a call has float32 products that the device may compute in TF32.

    The call is made only on a device that allows TF32.
    """
    if not (kinds := device.tf32_kinds()):
        return False
    try:
        products = _watch(call, ())[0].products
    except Exception:  # too long to watch
        return True
    return any(kind in kinds and dtype in ("float32", "complex64") for kind, dtype in products)


def _watch(function: Callable[..., Any], frame: Sequence[Any]) -> tuple[_Watcher, Any]:
    """Make one call eagerly under a watcher, and return the watcher and the call's result."""
    with _eagerly(), _Watcher() as watcher:
        return watcher, function(*frame)


def _eagerly() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which compiled functions run as they are written."""
    compiles = torch_private.DYNAMO in sys.modules
    return torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext()


@contextlib.contextmanager
def watching_each_operator(report: Callable[[Work | None], None]) -> Iterator[None]:
    """Report the work of each operator in the block right after it has run, or None if it cannot be counted."""
    with _eagerly(), _OperatorWatcher(report):
        yield


def _parts(value: Any) -> list[Tensor]:
    """Return the strided tensors that hold the data of an argument or result, which may be a list."""
    if isinstance(value, Tensor):
        return parts_of(value)
    if isinstance(value, list | tuple):
        return [part for item in value for part in _parts(item)]
    return []


class _Watcher(torch_private.EagerDispatchMode):
    """A dispatch mode that adds up the bytes and FLOPs of the operators that run under it.

    It holds no tensor, so the call frees its intermediate results as it always does.
    """

    def __init__(self) -> None:
        super().__init__()
        self._read: defaultdict[int, list[Region]] = defaultdict(list)
        self._written: defaultdict[int, list[Region]] = defaultdict(list)
        self._own: set[int] = set()  # storages that the call has made
        self.products: Counter[tuple[str, str]] = Counter()  # the FLOPs of products, by their kind and dtype
        self._flops: int | None = 0  # of all other operators; None once any is unknown
        self._traffic_bytes = 0
        self._crossing_bytes = 0
        self._operators = 0
        self._has_unseen_writer = False  # an operator has read what other code wrote, such as NumPy or a Triton kernel
        self._traits: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator and record it. A composite one is recorded as its parts."""
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and torch_private.is_composite(func):
            with self:  # in other modes, autograd's layer has taken it apart already
                return torch_private.decomposed(func, *args, **kwargs)
        self._operators += 1
        if self._operators > _MOST_OPERATORS:
            raise LookupError("too many operators")
        output = func(*args, **kwargs)
        self._record(func, args, kwargs, output)
        return output

    def _record(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Add one operator's bytes, traits and FLOPs. Views and bare allocations have none."""
        schema = torch_private.schema_of(func)
        name = schema.name.removeprefix("aten::")
        if name == "lift_fresh":  # filled from Python
            self._own.add(storage_of(output))
        if func.is_view or torch.Tag.inplace_view in func.tags or accesses.READS_METADATA.fullmatch(name):
            return
        arguments = torch_private.named_arguments(func, args, kwargs)
        inputs = {key: parts for key, value in arguments.items() if (parts := _parts(value))}
        known = {storage_of(part) for parts in inputs.values() for part in parts}
        made = [part for part in _parts(output) if storage_of(part) not in known]
        for storage in map(storage_of, made):
            self._own.add(storage)
            self._written.pop(storage, None)  # of an earlier storage at this address
        changed = [*torch_private.written_parameters(func), *accesses.also_written(name, arguments)]
        is_alias = not made and not changed and bool(_parts(output))
        if is_alias or ALLOCATES.fullmatch(name) or name.startswith("profiler::"):
            return

        most = accesses.elements_read(name, arguments, output)
        most |= {parameter.name: 0 for parameter in schema.arguments if parameter.is_out}
        read = [(part, most.get(key)) for key, parts in inputs.items() if most.get(key) != 0 for part in parts]
        scattered = accesses.elements_scattered(name, arguments)
        written = [(part, scattered) for key in changed for part in inputs.get(key, ())]
        written += [(part, None) for part in made]
        only_read = [part for key in inputs.keys() - changed if most.get(key) != 0 for part in inputs[key]]
        self._has_unseen_writer |= any(map(self._is_unwritten, only_read))
        self._add_bytes(name, read, written)

        stem = re.sub(r"(?<!_)_$", "", name)  # add for add_
        outputs = [part for part, _ in written]
        is_sparse = any(isinstance(value, Tensor) and value.layout != torch.strided for value in [*args, output])
        self._add_traits(stem, [part for part, _ in read], outputs, is_sparse, torch.Tag.pointwise in func.tags)
        products = None if is_sparse else flops.product_flops(stem, arguments, (func, args, kwargs), output)
        if products is not None:
            self._add_products(stem, products, read[0][0].dtype)
        elif self._flops is not None and not MOVES.fullmatch(stem):
            elementwise = None if is_sparse else flops.elementwise_flops(stem, arguments, outputs)
            self._flops = None if elementwise is None else self._flops + elementwise

    def _is_unwritten(self, tensor: Tensor) -> bool:
        """Return whether a tensor holds data in memory that the call has made, and that no operator has written."""
        storage = storage_of(tensor)
        return tensor.numel() > _MOST_METADATA and storage in self._own and storage not in self._written

    def _add_bytes(self, name: str, read: Sequence[Access], written: Sequence[Access]) -> None:
        """Record the memory that one operator has read and written. Reading an intermediate result is only traffic."""
        for part, elements in read:
            region = region_of(part, elements)
            self._traffic_bytes += region.size
            if storage_of(part) not in self._own:
                self._read[storage_of(part)].append(region)
        for part, elements in written:
            region = region_of(part, elements)
            self._traffic_bytes += region.size
            self._written[storage_of(part)].append(region)
        if name in ("copy_", "_to_copy") and read and written:
            source, target = read[0][0], written[0][0]
            if source.device != target.device:
                self._crossing_bytes += min(region_of(source).size, region_of(target).size)

    def _add_products(self, name: str, products: int, dtype: torch.dtype) -> None:
        """Add the FLOPs of a product under its kind and dtype, which say what peak it is set against."""
        kind = "convolution" if "conv" in name or "rnn" in name else "matmul"  # they come from another library
        self.products[kind, str(dtype).removeprefix("torch.")] += products * (4 if dtype.is_complex else 1)

    def _add_traits(self, name: str, read: list[Tensor], written: list[Tensor], sparse: bool, pointwise: bool) -> None:
        """Add what one operator does beyond simple element-wise arithmetic (see `Work.traits`)."""
        if "::" in name:
            self._traits.add("opaque")
        elif not (MOVES.fullmatch(name) or flops.SIMPLE.fullmatch(name)):
            self._traits.add("math" if pointwise else "algorithm")
        elif not pointwise or MOVES.fullmatch(name):
            self._traits.add("moves")
        output_strides = written[0].stride() if written else None
        is_sequential = all(_is_read_in_order(tensor, output_strides, pointwise) for tensor in read)
        if sparse or flops.JUMPS.fullmatch(name) or not is_sequential:
            self._traits.add("jumps")

    def work(self, result: Any, may_be_empty: bool) -> Work:
        """Return the work of all watched operators. Raise LookupError if `result` did not come from them alone."""
        if self._has_unseen_writer:
            raise LookupError("an intermediate result was not written by an operator")
        returned: defaultdict[int, list[Region]] = defaultdict(list)
        for part in _parts(tensors_in(result)):
            if part.numel() and storage_of(part) in self._own:
                returned[storage_of(part)].append(region_of(part))
        others = [leaf for leaf in leaves(result) if leaf is not None and not isinstance(leaf, Tensor)]
        left_torch = len(others) > _MOST_METADATA or any(hasattr(leaf, "__array__") for leaf in others)
        if left_torch or not (may_be_empty or all(storage in self._written for storage in returned)):
            raise LookupError("the result was not written by an operator")
        moved = sum(map(bytes_covered, self._read.values()))
        for storage, regions in self._written.items():
            if storage in self._own:  # only the part that is returned had to be written
                moved += min(bytes_covered(regions), bytes_covered(returned[storage]))
            else:
                moved += bytes_covered(regions)
        products = self.products.most_common(1)
        (kind, dtype), product_flops = products[0] if products else ((None, None), 0)
        total = None if self._flops is None else self._flops + self.products.total()
        updated = sum(bytes_covered(self._written[storage]) for storage in self._read if storage in self._written)
        return Work(
            bytes_moved=moved,
            flops=total or None,
            product_flops=product_flops,
            product_kind=kind,
            product_dtype=dtype,
            traffic_bytes=self._traffic_bytes,
            operators=self._operators,
            traits=tuple(sorted(self._traits)),
            in_place=updated * 4 > moved,
            crossing_bytes=self._crossing_bytes,
        )


class _OperatorWatcher(_Watcher):
    """A watcher that counts each operator by itself, as if it were a whole call."""

    def __init__(self, report: Callable[[Work | None], None]) -> None:
        super().__init__()
        self._report = report

    def _record(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        self._operators = 0  # there is no limit to their number
        if func.namespace == "profiler":
            return
        single = _Watcher()
        try:
            single._record(func, args, kwargs, output)
            work = single.work(output, may_be_empty=True)._replace(operators=1)
        except Exception:  # the step goes on, whatever kind of tensor it holds
            work = None
        self._report(work)


def _is_read_in_order(tensor: Tensor, output_strides: Sequence[int] | None, pointwise: bool) -> bool:
    """Return whether a loop over the output walks through this input from one end to the other."""
    if tensor.is_contiguous():
        return True
    region = region_of(tensor)
    if region.size != region.end - region.start:
        return False
    return not pointwise or 0 in tensor.stride() or tensor.stride() == output_strides
