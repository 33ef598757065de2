"""Counts the work of a call by watching the operators that it dispatches.

Bytes are the least that must move: what is read of memory that existed before the call, once, and what is written
to that memory or returned. Intermediate results do not count.
"""

from __future__ import annotations

import contextlib
import re
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmark.analysis.limits import Work
from benchmark.base.worker import torch_private
from benchmark.calls.worker.outputs import leaves, tensors_in
from benchmark.calls.worker.prepared import PreparedCall
from benchmark.measure.worker.limits import accesses, flops
from benchmark.measure.worker.limits.accesses import Region, covered, parts_of, region_of, storage_of
from benchmark.measure.worker.timer import Workload
from benchmark.process.worker.devices import Device

_MOST_OPERATORS = 5000  # watching one takes some 30 µs
_MOST_METADATA = 16  # numbers in a result that holds no data, such as a shape


def count(workload: Workload, may_be_empty: bool) -> Work:
    warm = replace(workload, cold=False)
    with workload.mode():
        frames = (frame for burst in warm.bursts(warm.turns, singly=True) for frame in burst)
        turns = [of_call(warm.function, frame, may_be_empty) for frame in frames]
    workload.position = warm.position
    return _mean(turns)


def _mean(turns: Sequence[Work]) -> Work:
    """Of a rotation, as its time is."""
    fields: dict[str, Any] = {}
    for name in ("bytes_moved", "flops", "product_flops", "traffic_bytes", "operators", "crossing_bytes"):
        values = [getattr(work, name) for work in turns]
        fields[name] = None if None in values else round(statistics.fmean(values))
    return max(turns, key=lambda work: work.product_flops)._replace(**fields)


def with_formula(work: Work, prepared: PreparedCall) -> Work:
    """A forward pass's work, with its rule's FLOPs where none were counted."""
    formula = prepared.rule and prepared.rule.flops
    if not formula or len(prepared.names) > 1 or work.flops is not None:
        return work
    try:
        total = round(statistics.fmean(map(formula, prepared.calls)))
    except Exception:  # a user's call may spell its arguments in a way that the formula does not expect
        return work
    return work._replace(flops=total or None)


def of_call(function: Callable[..., Any], frame: Sequence[Any], may_be_empty: bool = False) -> Work:
    """Raises LookupError for a call that does its work where the dispatcher cannot see it."""
    watcher, result = _watched(function, frame)
    return watcher.work(result, may_be_empty)


def may_use_tf32(device: Device, call: Callable[[], Any]) -> bool:
    """It makes the call only on a device that allows TF32."""
    if not (kinds := device.tf32_kinds()):
        return False
    try:
        products = _watched(call, ())[0].products
    except Exception:  # too long to watch
        return True
    return any(kind in kinds and dtype in ("float32", "complex64") for kind, dtype in products)


def _watched(function: Callable[..., Any], frame: Sequence[Any]) -> tuple[_Watcher, Any]:
    compiles = torch_private.DYNAMO in sys.modules
    with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext(), _Watcher() as watcher:
        return watcher, function(*frame)


def _parts(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return parts_of(value)
    return [part for item in value for part in _parts(item)] if isinstance(value, list | tuple) else []


class _Watcher(torch_private.EagerDispatchMode):
    """Holds no tensor, so the call frees its intermediate results as it always does."""

    def __init__(self) -> None:
        super().__init__()
        self._read: defaultdict[int, list[Region]] = defaultdict(list)
        self._written: defaultdict[int, list[Region]] = defaultdict(list)
        self._own: set[int] = set()  # storages that the call has made
        self.products: Counter[tuple[str, str]] = Counter()
        self._flops: int | None = 0
        self._traffic = self._operators = self._crossing = 0
        self._traits: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and torch_private.is_composite(func):
            with self:  # in other modes, autograd's layer has taken it apart already
                return torch_private.decomposed(func, *args, **kwargs)
        self._operators += 1
        if self._operators > _MOST_OPERATORS:
            raise LookupError("too many operators")
        output = func(*args, **kwargs)
        self._note(func, args, kwargs, output)
        return output

    def _note(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        schema = torch_private.schema_of(func)
        name = schema.name.removeprefix("aten::")
        if name == "lift_fresh":  # filled from Python
            self._own.add(storage_of(output))
        if func.is_view or torch.Tag.inplace_view in func.tags or accesses.ASKS_METADATA.fullmatch(name):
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
        if is_alias or accesses.ALLOCATES.fullmatch(name) or name.startswith("profiler::"):
            return

        most = accesses.elements_read(name, arguments, output) | {one.name: 0 for one in schema.arguments if one.is_out}
        read = [(part, most.get(key)) for key, parts in inputs.items() if most.get(key) != 0 for part in parts]
        scattered = accesses.elements_scattered(name, arguments)
        written = [(part, scattered) for key in changed for part in inputs.get(key, ())]
        written += [(part, None) for part in made]
        for part, elements in read:
            self._access(self._read, part, elements, keep=storage_of(part) not in self._own)
        for part, elements in written:
            self._access(self._written, part, elements, keep=True)
        if name in ("copy_", "_to_copy") and read and written and read[0][0].device != written[0][0].device:
            self._crossing += min(region_of(part).size for part in (read[0][0], written[0][0]))
        stem = re.sub(r"(?<!_)_$", "", name)
        outputs = [part for part, _ in written]
        is_sparse = any(isinstance(value, Tensor) and value.layout != torch.strided for value in [*args, output])
        self._describe(stem, [part for part, _ in read], outputs, is_sparse, torch.Tag.pointwise in func.tags)
        products = None if is_sparse else flops.of_products(stem, arguments, (func, args, kwargs), output)
        if products is not None:
            self._add_products(stem, products, read[0][0].dtype)
        elif self._flops is not None and not flops.MOVES.fullmatch(stem):
            plain = None if is_sparse else flops.plain(stem, arguments, outputs)
            self._flops = None if plain is None else self._flops + plain

    def _access(self, log: dict[int, list[Region]], tensor: Tensor, elements: int | None, keep: bool) -> None:
        region = region_of(tensor, elements)
        self._traffic += region.size
        if keep:
            log[storage_of(tensor)].append(region)

    def _add_products(self, name: str, products: int, dtype: torch.dtype) -> None:
        kind = "convolution" if "conv" in name or "rnn" in name else "matmul"  # they come from another library
        self.products[kind, str(dtype).removeprefix("torch.")] += products * (4 if dtype.is_complex else 1)

    def _describe(self, name: str, read: list[Tensor], written: list[Tensor], sparse: bool, pointwise: bool) -> None:
        if "::" in name:
            self._traits.add("opaque")
        elif not (flops.MOVES.fullmatch(name) or flops.SIMPLE.fullmatch(name)):
            self._traits.add("math" if pointwise else "algorithm")
        elif not pointwise or flops.MOVES.fullmatch(name):
            self._traits.add("moves")
        in_order = written[0].stride() if written else None
        if sparse or flops.JUMPS.fullmatch(name) or not all(_streams(tensor, in_order, pointwise) for tensor in read):
            self._traits.add("jumps")

    def work(self, result: Any, may_be_empty: bool) -> Work:
        returned: defaultdict[int, list[Region]] = defaultdict(list)
        for part in _parts(tensors_in(result)):
            if part.numel() and storage_of(part) in self._own:
                returned[storage_of(part)].append(region_of(part))
        others = [leaf for leaf in leaves(result) if leaf is not None and not isinstance(leaf, Tensor)]
        left_torch = len(others) > _MOST_METADATA or any(hasattr(leaf, "__array__") for leaf in others)
        if left_torch or not (may_be_empty or all(storage in self._written for storage in returned)):
            raise LookupError("the result was not written by an operator")
        moved = sum(map(covered, self._read.values()))
        for storage, regions in self._written.items():
            moved += min(covered(regions), covered(returned[storage])) if storage in self._own else covered(regions)
        products = self.products.most_common(1)
        (kind, dtype), product_flops = products[0] if products else ((None, None), 0)
        total = None if self._flops is None else self._flops + self.products.total()
        traits = tuple(sorted(self._traits))
        updated = sum(covered(self._written[storage]) for storage in self._read if storage in self._written)
        in_place = updated * 4 > moved
        counts = self._traffic, self._operators
        return Work(moved, total or None, product_flops, kind, dtype, *counts, traits, in_place, self._crossing)


def _streams(tensor: Tensor, in_order: Sequence[int] | None, pointwise: bool) -> bool:
    """Whether a loop over the output walks through this input from one end to the other."""
    if tensor.is_contiguous():
        return True
    region = region_of(tensor)
    if region.size != region.end - region.start:
        return False
    return not pointwise or 0 in tensor.stride() or tensor.stride() == in_order
