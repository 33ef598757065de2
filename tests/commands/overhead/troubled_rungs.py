"""Rungs that go wrong, and one that is slow beyond doubt."""

import os
import time

import benchmark


def slow(operator):
    def call(*args):
        time.sleep(0.001)
        return operator(*args)

    return call


benchmark.rung("slow", wrap=slow)
benchmark.rung("wrong", wrap=lambda operator: lambda *args: operator(*args) + 1)
benchmark.rung("raises", context=lambda: 1 / 0)
benchmark.rung("dies", wrap=lambda operator: lambda *args: os._exit(3))
