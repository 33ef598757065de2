"""Looks up a GPU's published peaks, in gpu_peaks.toml and in a user's own table."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from benchmark.base.errors import UsageError, one_line
from benchmark.base.files import StrPath, read_text
from benchmark.dumps.events import Gpu

_MAKERS_WORDS = frozenset({"nvidia", "tesla", "geforce", "amd", "instinct"})

_Rate = Annotated[float, msgspec.Meta(gt=0, lt=1e12)]


class GpuPeaks(msgspec.Struct, forbid_unknown_fields=True):
    """The most that one GPU can do."""

    gb_per_s: _Rate
    tflop_per_s: dict[Literal["f64", "f32", "tf32", "f16", "bf16", "f8", "i8"], _Rate]
    source: str = "your own table"
    other_names: list[str] = []
    multiprocessors: int | None = None


def read_peaks(path: StrPath) -> dict[str, GpuPeaks]:
    """Return the GPUs of a TOML file, by their names."""
    try:
        return msgspec.toml.decode(read_text(path), type=dict[str, GpuPeaks])
    except msgspec.MsgspecError as error:
        raise UsageError(
            f"{path} is no table of peaks ({one_line(str(error))}); write a GPU as "
            '["Its name"], gb_per_s = 900 and tflop_per_s = {f32 = 15.7, f16 = 125}, each on a line'
        ) from None


def peaks_of(gpu: Gpu | None, users_table: dict[str, GpuPeaks]) -> GpuPeaks | None:
    """Return a GPU's peaks, or None if no table has it. A trace that names no GPU gets a user's only entry."""
    if gpu is None or not gpu.name:
        return next(iter(users_table.values())) if len(users_table) == 1 else None
    for table in (users_table, read_peaks(Path(__file__).with_suffix(".toml"))):
        for name, peaks in table.items():
            is_partition = peaks.multiprocessors and gpu.multiprocessors not in (None, peaks.multiprocessors)
            if _words(gpu.name) in map(_words, [name, *peaks.other_names]) and not is_partition:
                return peaks
    return None


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _MAKERS_WORDS]
