"""A worker's main program, run by path: `python -P boot.py ROLE DESCRIPTOR PARENT`.

It imports the package by its location and adds nothing to sys.path, so that under another Python the torch that
gets imported is that Python's, not the one installed beside opperf.
"""

import importlib.util
import os
import sys


def _import_package() -> None:
    """Import the `benchmark` package from the folder that holds this file."""
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location(
        "benchmark", os.path.join(folder, "__init__.py"), submodule_search_locations=[folder]
    )
    assert spec is not None and spec.loader is not None
    sys.modules["benchmark"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("opperf needs Python 3.11 or newer")
    _import_package()
    from benchmark.worker.lifetime import main

    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
