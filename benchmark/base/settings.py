"""The conditions under which a call is measured (`Settings`), and how its worker process starts (`Launch`)."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmark.base.backend_names import backend_name
from benchmark.base.dtypes import dtype_of
from benchmark.base.errors import UsageError, unknown
from benchmark.base.options import Option, choice, options_of, switch, whole_number
from benchmark.base.switches import SWITCHES, alternatives, joined, switches_in
from benchmark.base.units import plural

PASSES = ("forward", "backward")
PRESETS = ("quick", "default", "large", "llm")


def device_name(ctx: object) -> str:
    """Return torch's name for a device given as `gpu`, `gpu(1)`, `cpu(0)`, `cuda:1` or a `torch.device`."""
    match = re.fullmatch(r"([a-z_][a-z0-9_]*)(?::(\d+)|\((\d*)\))?", str(ctx).strip().lower())
    if not match:
        raise UsageError(f"unknown device {str(ctx)!r}; write cpu, gpu, gpu(1) or a torch device such as cuda:1")
    kind = "cuda" if match[1] == "gpu" else match[1]
    index = int(match[2] or match[3] or 0)
    return kind if kind == "cpu" or index == 0 else f"{kind}:{index}"


def _autocast_dtype(what: str, value: object) -> str | None:
    """Return the name of the dtype that a value of `--autocast` stands for, or None for off."""
    if str(value).lower() in ("off", "none", "false"):
        return None
    return choice(f"dtype for {what}", dtype_of(value).name, ("bfloat16", "float16"))


@dataclass(frozen=True)
class Setting(Option):
    """An option that is a condition of measurement. It is also a key of `ab`'s sides, part of a row's key, and a
    column.
    """

    phrase: Callable[[Any], str] = str  # words a value for use in a sentence, as in "2 threads"
    of_process: bool = False  # sides that differ in it cannot share a worker
    split: Callable[[Any], Sequence[Any]] | None = None  # gives its values, where cutting at commas would not


@dataclass(frozen=True)
class Settings:
    """One value for each setting. A device or thread count of None means the machine's default, which a worker
    resolves.
    """

    device: str | None = Setting(
        None,
        "Run on this device: cpu, gpu, gpu(1) or a torch device such as cuda:1 (default: the GPU if there is one).",
        "DEVICE",
        lambda _, value: device_name(value),
        flag_name="ctx",
        of_process=True,
    ).field()
    dtype: str = Setting(
        "float32",
        "Give this dtype, such as bfloat16, to each tensor that names none.",
        "DTYPE",
        lambda _, value: dtype_of(value).name,
    ).field()
    threads: int | None = Setting(
        None,
        "Let each operator use this many CPU threads (default: torch's own number).",
        "N",
        whole_number,
        phrase=lambda count: plural(count, "thread"),
        of_process=True,
    ).field()
    backend: str = Setting(
        "eager",
        "Run the calls with eager, inductor, aoti, onnxruntime, numpy, native, a torch.compile backend or your own"
        " mine.NAME, with any options after a +, as in inductor+dynamic.",
        "BACKEND",
        lambda _, value: backend_name(value),
    ).field()
    cache: str = Setting(
        "warm",
        "With cold, flush the processor's caches before each call; with warm, leave them as they are.",
        choices=("warm", "cold"),
        phrase="{} cache".format,
    ).field()
    allocator: str = Setting(
        "system",
        "With warm, keep freed memory in the process, which takes page faults out of the time; with system, allocate as"
        " an ordinary program does.",
        choices=("system", "warm"),
        phrase="{} allocator".format,
        of_process=True,
    ).field()
    inputs: str = Setting(
        "fresh",
        "With fresh, vary the input values of a call that is quicker on values that it has just seen; with same, always"
        " repeat one set of inputs.",
        choices=("fresh", "same"),
        phrase="{} inputs".format,
    ).field()
    grad_mode: str = Setting(
        "off",
        "Time the forward pass under torch.no_grad (off), while autograd records a graph (record), or under"
        " torch.inference_mode.",
        choices=("off", "record", "inference"),
        phrase="grad mode {}".format,
    ).field()
    flush_denormal: bool = Setting(
        False,
        "Treat denormal floating-point numbers as zero on the CPU (default: off).",
        read=switch,
        phrase="denormals flushed".format,
        of_process=True,
    ).field()
    autocast: str | None = Setting(
        None,
        "Run the forward pass under torch.autocast to this dtype: bf16, f16 or off (default: off).",
        "DTYPE",
        _autocast_dtype,
        phrase="autocast to {}".format,
    ).field()
    switches: str | None = Setting(
        None,
        f"Set one of torch's global switches, as in tf32=on: {', '.join(SWITCHES)} (default: as torch sets them).",
        "KEY=VALUE",
        lambda _, value: joined(value),
        flag_name="torch",
        repeatable=True,
        of_process=True,
        split=alternatives,
    ).field()

    @property
    def rounding(self) -> str | None:
        """The dtype that products may be rounded to, whatever dtype their results have. TF32 has float16's digits."""
        return self.autocast or ("float16" if switches_in(self.switches).get("tf32") == "on" else None)

    def mixes_dtypes_with(self, other: Settings) -> bool:
        """Return whether two sides compute in different dtypes, through `dtype` or through `autocast`."""
        return (self.dtype, self.autocast) != (other.dtype, other.autocast)

    def rounding_beside(self, other: Settings) -> list[str]:
        """Return the dtypes whose rounding must be allowed for when this side's outputs are compared with another's."""
        dtypes = [self.rounding] if self.rounding else []
        if self.dtype != other.dtype and dtype_of(self.dtype).kind == "float":
            dtypes.append(self.dtype)
        return dtypes

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def of_process(self) -> tuple[Any, ...]:
        """The values that hold for a whole process. Sides can share a worker only if these are equal."""
        return tuple(getattr(self, name) for name, setting in SETTINGS.items() if setting.of_process)


SETTINGS: dict[str, Setting] = options_of(Settings)
SETTING_NAMES = tuple(SETTINGS)
# The field that each keyword means: both `ctx` and `device` mean `device`.
SETTING_KEYS = {key: name for name, setting in SETTINGS.items() for key in (setting.word.replace("-", "_"), name)}


@dataclass(frozen=True)
class SourceTree:
    """One version of a project, whose modules a worker imports in the place of any that are installed."""

    root: str
    import_folders: tuple[str, ...]  # that hold its top-level modules
    other_root: str | None = None  # another version, at which an editable install or PYTHONPATH may point
    is_checkout: bool = False  # opperf has made it, and may write to it


@dataclass(frozen=True)
class Launch:
    """How a worker process starts. Without `python`, it runs in this interpreter."""

    python: str | None = None
    env: tuple[tuple[str, str], ...] = ()  # variables to set, with their values
    preload: str | None = None  # a shared library, such as another allocator
    load: tuple[str, ...] = ()  # the files and modules of `--load`
    unset: tuple[str, ...] = ()  # variables that are not inherited
    in_callgrind: bool = False  # it runs under callgrind, which counts instructions
    leaves_heap_alone: bool = False  # glibc's heap takes whichever state the calls lead it to; see `worker.heap`
    folder: str | None = None  # to work in, if that is not the parent's
    tree: SourceTree | None = None  # the version of the user's project to import
    tests: tuple[str, ...] = ()  # pytest collects these, and its session lasts as long as the worker

    @property
    def interpreter(self) -> Launch:
        """The part of this launch that a fork server starts with. The rest is applied after the fork."""
        return replace(self, load=(), folder=None, tree=None, tests=(), leaves_heap_alone=False)


def setting_name(key: str) -> str:
    """Return the field of `Settings` that a flag or keyword means."""
    if (name := SETTING_KEYS.get(key.replace("-", "_"))) is None:
        raise unknown("setting", key, SETTING_KEYS)
    return name


def expand_settings(given: Mapping[str, Any]) -> list[Settings]:
    """Return every combination of the given settings, each of which is a single value, a list or a comma list."""
    options: dict[str, list[Any]] = {}
    for key, value in given.items():
        if value is None:
            continue
        name = setting_name(key)
        if split := SETTINGS[name].split:
            value = split(value) or [None]
        elif isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        items = value if isinstance(value, list | tuple | range) else [value]
        if not items:
            raise UsageError(f"{key} needs at least one value")
        options[name] = list(dict.fromkeys(map(SETTINGS[name].value_of, items)))
    return [Settings(**dict(zip(options, values, strict=True))) for values in itertools.product(*options.values())]
