"""What each PyTorch operator costs, forward and backward, and whether a change made it faster or slower."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from benchmark.core.version import VERSION as __version__

if TYPE_CHECKING:
    from benchmark._do_bench import do_bench
    from benchmark.api import ab, advise, bisect, compare, doctor, history, load, model, parse, run, verify
    from benchmark.core.rungs import rung
    from benchmark.core.tensor_spec import T
    from benchmark.report.results import Results
    from benchmark.rules.spellings import spelling
    from benchmark.rules.user_rules import register

__all__ = [
    "Results",
    "T",
    "__version__",
    "ab",
    "advise",
    "bisect",
    "compare",
    "do_bench",
    "doctor",
    "history",
    "load",
    "model",
    "parse",
    "register",
    "run",
    "rung",
    "spelling",
    "verify",
]

# Imported on first use: workers and `--help` load this package too.
_HOMES = {
    "T": "core.tensor_spec",
    "do_bench": "_do_bench",
    "register": "rules.user_rules",
    "rung": "core.rungs",
    "spelling": "rules.spellings",
    "Results": "report.results",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def load_ipython_extension(shell: Any) -> None:
    """For `%load_ext benchmark`, which gives `%opperf` and `%%opperf`."""
    importlib.import_module(f"{__name__}._notebook").load(shell)


def __dir__() -> list[str]:
    return __all__
