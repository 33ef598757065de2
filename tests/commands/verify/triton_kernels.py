"""A Triton kernel that scales each row by a weight and squashes it, with faults that can be switched on."""

import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh


@triton.autotune([triton.Config({}, num_warps=2), triton.Config({}, num_warps=4)], key=["width"])
@triton.jit
def _scale(X, W, Y, width, factor, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row = tl.program_id(0) if FAULT == "overflow" else tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    start = row * width
    x = tl.load(X + start + columns, mask=inside)
    w = tl.load(W + columns, mask=inside | (FAULT == "read"))
    y = tanh((x * w).to(tl.float32) * factor.to(tl.float32))
    tl.store(Y + start + columns, y, mask=inside | (FAULT == "write"))


def scale(x, w, fault=""):
    assert x.is_cuda and w.shape == x.shape[1:]
    x, (rows, width) = x.contiguous(), x.shape
    y = torch.empty_like(x)
    _scale[(rows,)](x, w.contiguous(), y, width, 0.5, BLOCK=triton.next_power_of_2(width), FAULT=fault)
    return y


@triton.jit
def _negate_rows(X, Y, rows, width, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    for row in range(first, rows, 2):
        places = row * width + columns
        tl.store(Y + places, -tl.load(X + places, mask=columns < width), mask=columns < width)


def negate_rows(x, is_wide):
    y = torch.empty_like(x)
    _negate_rows[(2,)](x, y, *x.shape, BLOCK=triton.next_power_of_2(x.shape[1]), WIDE=is_wide)
    return y


@triton.jit
def _look_up(Indices, Table, Y, width, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    index = tl.load(Indices + row).to(tl.int64 if WIDE else tl.int32)
    first = index * width
    tl.store(Y + row * width + columns, tl.load(Table + first + columns, mask=columns < width), mask=columns < width)


def look_up(indices, table, is_wide):
    y = table.new_empty(len(indices), width := table.shape[1])
    _look_up[(len(indices),)](indices, table, y, width, BLOCK=triton.next_power_of_2(width), WIDE=is_wide)
    return y
