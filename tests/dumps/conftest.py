import warnings

import pytest

from benchmark.commands.parse.command import DumpWarning


@pytest.fixture(autouse=True)
def warnings_are_read_from_the_result():
    with warnings.catch_warnings(action="ignore", category=DumpWarning):
        yield
