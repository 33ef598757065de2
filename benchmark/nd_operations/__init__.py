"""The catalogue of operators. Each module declares one category, and has its `run_<category>_operators_benchmarks`.

An operator is one line, with its default cases and any fields of `rules.rule.Rule`. `_declaring` has the shorthands.
"""

from __future__ import annotations

import importlib
import pkgutil


def _load_all() -> None:
    """Import every category, which fills `RULES`."""
    for module in pkgutil.iter_modules(__path__):
        if module.name.endswith("_operators"):
            importlib.import_module(f"{__name__}.{module.name}")
