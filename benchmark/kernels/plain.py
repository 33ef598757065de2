"""The native kernels' operators in plain torch: what each kernel is checked against and has to beat."""

from __future__ import annotations

from collections.abc import Callable

import torch

TILE_ROWS = 32
TILE_COLS = 64

# Filled only while a graph is captured for rewriting, with operators that keep each conversion one node.
_stand_ins: dict[str, Callable[..., torch.Tensor]] = {}


def signed_log1p(x: torch.Tensor) -> torch.Tensor:
    """Return sign(x) * log1p(|x|), in four separate operators."""
    return torch.sign(x) * torch.log1p(torch.abs(x))


def stick(x: torch.Tensor) -> torch.Tensor:
    """Convert float32 [batch, rows, cols] into float16 tiles of 32 rows and 64 columns, padded with zeros.

    The element at (b, r, c) goes to [b, c // 64, r // 32, r % 32, c % 64].
    """
    if x.dim() != 3 or x.dtype != torch.float32:
        raise ValueError(f"stick takes float32 [batch, rows, cols], not {x.dtype} {list(x.shape)}")
    if _stand_ins:
        return _stand_ins["stick"](x)
    batch, rows, cols = x.shape
    row_tiles, col_tiles = _tiles(rows, TILE_ROWS), _tiles(cols, TILE_COLS)
    whole, rest = cols // TILE_COLS, cols % TILE_COLS
    if rest == 0 and rows % TILE_ROWS == 0:
        strips = _strips(x, whole).to(torch.float16, memory_format=torch.contiguous_format)
    elif torch.compiler.is_compiling():
        # A compiler fuses the padding with the cast, but makes slow code of the writes to slices below.
        wide = torch.constant_pad_nd(x, (0, TILE_COLS - rest)) if rest else x
        padded = torch.constant_pad_nd(_strips(wide, col_tiles), (0, 0, 0, row_tiles * TILE_ROWS - rows))
        strips = padded.to(torch.float16, memory_format=torch.contiguous_format)
    else:
        # Casting straight into place takes one pass over the data, where `pad` would add another.
        strips = x.new_empty((batch, col_tiles, row_tiles * TILE_ROWS, TILE_COLS), dtype=torch.float16)
        strips[:, :whole, :rows] = _strips(x[:, :, : cols - rest], whole)
        strips[:, :, rows:] = 0
        if rest:
            strips[:, whole, :rows, :rest] = x[:, :, cols - rest :]
            strips[:, whole, :rows, rest:] = 0
    return strips.view(batch, col_tiles, row_tiles, TILE_ROWS, TILE_COLS)


def unstick(y: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Undo `stick`: convert float16 tiles back into a contiguous float32 [batch, rows, cols]."""
    tiles = (_tiles(cols, TILE_COLS), _tiles(rows, TILE_ROWS), TILE_ROWS, TILE_COLS)
    if rows < 0 or cols < 0 or y.shape[1:] != tiles or y.dtype != torch.float16:
        raise ValueError(
            f"unstick to {rows} rows and {cols} columns takes float16 "
            f"[batch, ceil(cols / 64), ceil(rows / 32), 32, 64], not {y.dtype} {list(y.shape)}"
        )
    if _stand_ins:
        return _stand_ins["unstick"](y, rows, cols)
    whole, rest = cols // TILE_COLS, cols % TILE_COLS
    by_row = y.flatten(2, 3)[:, :, :rows].transpose(1, 2)
    if rest == 0:
        return by_row.to(torch.float32, memory_format=torch.contiguous_format).flatten(2)
    x = y.new_empty((y.shape[0], rows, cols), dtype=torch.float32)
    x[:, :, : cols - rest].unflatten(2, (whole, TILE_COLS)).copy_(by_row[:, :, :whole])
    x[:, :, cols - rest :] = by_row[:, :, whole, :rest]
    return x


def _tiles(size: int, tile: int) -> int:
    """Return how many tiles it takes to cover `size`."""
    return (size + tile - 1) // tile


def _strips(x: torch.Tensor, count: int) -> torch.Tensor:
    """View [b, r, count * 64] as [b, count, r, 64]: strips of 64 columns.

    The tiles of a strip lie one after the other in the result of `stick`, so its rows do too.
    """
    return x.unflatten(2, (count, TILE_COLS)).transpose(1, 2)
