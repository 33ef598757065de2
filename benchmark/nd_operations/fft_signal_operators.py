"""Fourier transforms, short-time transforms and windows."""

from __future__ import annotations

import math
from collections.abc import Callable

from benchmark.calls.tensor_spec import T
from benchmark.calls.tree import Call
from benchmark.nd_operations._declaring import argument, by_size, shape_of
from benchmark.nd_operations._runner import category_runner
from benchmark.rules.default_params import BEYOND_CACHE, COSTLY, MEDIUM, SMALL, TINY, Sizes, sized, tensors
from benchmark.rules.rule import Cases, Category, args

_signal = Category("fft_signal")
_windows = Category("fft_signal", fills=("dtype", "device"), backward=False)

# By the suffix of a transform's name. A prime length takes another algorithm than a power of two.
_SIZES = {
    "": Sizes(SMALL, (TINY, (128, 1024), (32, 1009)), (BEYOND_CACHE, (64, 2**22))),
    "2": Sizes(SMALL, (TINY, MEDIUM, (3, 224, 224)), (BEYOND_CACHE, (256, 1024, 1024))),
    "n": Sizes((16, 16, 16), ((4, 4, 4), (32, 32, 32), (48, 48, 48)), ((512, 512, 512),)),
}


def _flops(suffix: str, weight: float, one_sided_input: bool = False) -> Callable[[Call], float]:
    """Return the customary operation count of a transform of n points: `weight` * n * log2(n).

    `weight` is 5 for a complex transform and 2.5 for a real one. `suffix` ends the transform's name, and tells over how
    many dimensions it runs. With `one_sided_input`, the input is half a spectrum.
    """

    def flops(call: Call) -> float:
        shape = list(shape_of(call))
        lengths = argument(call, 1, "s" if suffix else "n", None)
        lengths = [lengths] if isinstance(lengths, int) else lengths
        dims = argument(call, 2, "dim", None)
        if dims is None:
            rank = {"": 1, "2": 2, "n": len(lengths or shape)}[suffix]
            dims = range(-rank, 0)
        dims = [dims] if isinstance(dims, int) else list(dims)
        if one_sided_input:
            shape[dims[-1]] = 2 * (shape[dims[-1]] - 1)
        for dim, length in zip(dims, lengths or (), strict=False):
            shape[dim] = shape[dim] if length == -1 else length
        return weight * math.prod(shape) * math.log2(max(math.prod(shape[dim] for dim in dims), 1))

    return flops


def _half_spectra(sizes: Sizes) -> Cases:
    """Return cases whose input is the spectrum of a real signal of each shape."""
    return sized(lambda shape: args(T([*shape[:-1], shape[-1] // 2 + 1])), sizes)


for _suffix, _sizes in _SIZES.items():
    _whole, _half = tensors(sizes=_sizes), _half_spectra(_sizes)
    _signal.op(f"fft.fft{_suffix} fft.ifft{_suffix}", _whole, kind="complex", flops=_flops(_suffix, 5))
    _signal.op(f"fft.rfft{_suffix} fft.ihfft{_suffix}", _whole, flops=_flops(_suffix, 2.5))
    _signal.op(f"fft.irfft{_suffix} fft.hfft{_suffix}", _half, kind="complex", flops=_flops(_suffix, 2.5, True))
_signal.op("fft.fftshift fft.ifftshift", tensors(sizes=COSTLY))

# (batch, samples, window, hop). The defaults end with five seconds of Whisper's front end, and one of music.
_AUDIO = Sizes(
    (1, 1024, 64, 16), ((1, 64, 16, 4), (1, 80000, 400, 160), (2, 22016, 2048, 512)), ((256, 480000, 400, 160),)
)
_TAPER = {"window": (0.5, 1)}  # nowhere zero, so that the transform can be inverted
_signal.op(
    "stft",
    by_size(
        lambda b, n, size, hop: args(T([b, n]), size, hop, window=T([size], grad=False), return_complex=True), _AUDIO
    ),
    domain=_TAPER,
)
_signal.op(
    "istft",
    by_size(
        lambda b, n, size, hop: args(
            T([b, size // 2 + 1, n // hop + 1]), size, hop, window=T([size], "f32", grad=False)
        ),
        _AUDIO,
    ),
    domain=_TAPER,
    kind="complex",
)

_LENGTHS = Sizes((400,), ((400,), (2**16,)), ((2**26,),))
for _name in ("bartlett", "blackman", "cosine", "general_hamming", "hamming", "hann", "kaiser", "nuttall"):
    _windows.op(f"signal.windows.{_name}", by_size(args, _LENGTHS))
_windows.op("signal.windows.exponential", by_size(lambda n: args(n, tau=n / 8), _LENGTHS))
_windows.op("signal.windows.gaussian", by_size(lambda n: args(n, std=n / 8), _LENGTHS))
_windows.op("signal.windows.general_cosine", by_size(lambda n: args(n, a=[0.42, 0.5, 0.08]), _LENGTHS))
_windows.op("bartlett_window blackman_window hamming_window kaiser_window", by_size(args, _LENGTHS))
_windows.op("hann_window fft.fftfreq fft.rfftfreq", by_size(args, _LENGTHS))

run_fft_signal_operators_benchmarks = category_runner("fft_signal")
