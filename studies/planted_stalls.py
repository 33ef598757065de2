"""Plants stalls of each cause into real GPU traces, and counts how often `parse` names the cause and its place.

    python studies/planted_stalls.py TRACE...

Each trial delays the host at a few random moments between its operators, or slows all of it down, and then plays the
device's queue again: a kernel starts when the one before it has ended and its launch has been made. A trial counts if
that adds at least a tenth to the span. It is right if the planted cause gained more idle time than any other, and if
the first culprit of that cause is the planted operator or line. Traces need one stream, and one thread that launches.
"""

import argparse
import bisect
import gzip
import itertools
import json
import random
from collections import Counter
from pathlib import Path

import benchmark

CAUSES = ("launch", "sync", "data_loading", "python")
LATENCY_US = 5  # from the end of a launch to the start of its kernel on an idle device
LEAST_GROWTH = 1.1
LINE = "train.py(41): planted"


class Trace:
    """The operators, launches and kernels of a real trace, without the waits that it had."""

    def __init__(self, path):
        events = [event for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if "dur" in event]
        launches = [event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver")]
        launches = {event["args"]["correlation"]: event for event in launches if "Launch" in event["name"]}
        kernels = [event for event in events if event.get("cat") == "kernel"]
        kernels = sorted((k for k in kernels if k["args"]["correlation"] in launches), key=lambda k: k["ts"])
        self.pairs = [(launches[kernel["args"]["correlation"]], kernel) for kernel in kernels]
        first = self.pairs[len(self.pairs) // 20][0]  # the start of a step often waits for the one before
        self.thread = {"pid": first["pid"], "tid": first["tid"]}
        self.pairs = [pair for pair in self.pairs if pair[0]["ts"] >= first["ts"]]
        operators = [event for event in events if event.get("cat") == "cpu_op" and event["ts"] >= first["ts"]]
        self.operators = sorted(operators, key=lambda event: event["ts"])
        ends = itertools.accumulate((event["ts"] + event["dur"] for event in self.operators), max)
        self.pauses = [end for end, event in zip(ends, self.operators[1:], strict=False) if end < event["ts"]]

    def played(self, stalls=(), cause=None, slowdown=1.0):
        """Return the trace's text with stalls, as (moment, µs). A wait lasts until the queue is empty."""
        origin, moments, delays = self.pairs[0][0]["ts"], [], [0.0]
        stalls, events, free_at = sorted(stalls), [], 0.0

        def host(time, side=bisect.bisect_left):
            return (time - origin) * slowdown + delays[side(moments, time)]

        def moved(event):
            start = host(event["ts"])
            return event | {"ts": start, "dur": host(event["ts"] + event["dur"]) - start}

        for launch, kernel in self.pairs:
            while stalls and stalls[0][0] < launch["ts"]:
                moment, length = stalls.pop(0)
                start = host(moment) + 0.001
                length += max(free_at - start, 0) if cause == "sync" else 0
                events += self.stall(cause, start, length)
                moments.append(moment)
                delays.append(delays[-1] + length + 0.002)
            launch = moved(launch)
            start = max(free_at + 1, launch["ts"] + launch["dur"] + LATENCY_US)
            free_at = start + kernel["dur"]
            events += [launch, kernel | {"ts": start}]
        return json.dumps({"traceEvents": events + [moved(event) for event in self.operators]})

    def stall(self, cause, start, length):
        names = {
            "python": {},
            "data_loading": {"user_annotation": "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"},
            "sync": {"cpu_op": "aten::item", "cuda_runtime": "cudaStreamSynchronize"},
        }[cause] | {"python_function": LINE}
        return [
            {"ph": "X", "cat": cat, "name": name, "ts": start, "dur": length, **self.thread}
            for cat, name in names.items()
        ]


def device_of(text):
    return benchmark.parse(text).header["timeline"][0]


def trial(trace, plain, cause, generator):
    """Return whether the cause and its place were named, or None if the stall hardly lengthened the span."""
    if cause == "launch":
        device = device_of(trace.played(slowdown=generator.uniform(1.5, 6)))
    else:
        count = generator.randint(10, 60) if cause == "sync" else generator.randint(1, 5)
        length = generator.uniform(5, 20) if cause == "sync" else plain["span_us"] * generator.uniform(0.2, 2) / count
        device = device_of(trace.played([(moment, length) for moment in generator.sample(trace.pauses, count)], cause))
    if device["span_us"] < LEAST_GROWTH * plain["span_us"]:
        return None
    gained = {name: device["idle_us_by_cause"][name] - plain["idle_us_by_cause"][name] for name in CAUSES}
    culprit = next((entry for entry in device["culprits"] if entry["cause"] == cause), {})
    has_place = bool(culprit.get("op")) if cause == "launch" else culprit.get("line") == LINE
    return max(gained, key=gained.get) == cause and has_place


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--trials", type=int, default=10, help="for each trace and cause")
    arguments = parser.parse_args()
    generator, outcomes = random.Random(0), Counter()
    for path in arguments.traces:
        trace = Trace(path)
        plain = device_of(trace.played())
        for cause, _ in itertools.product(CAUSES, range(arguments.trials)):
            outcomes[cause, (is_right := trial(trace, plain, cause, generator))] += 1
            if is_right is False:
                print(f"missed: {cause} in {path}")
    for cause in CAUSES:
        right, wrong, small = (outcomes[cause, outcome] for outcome in (True, False, None))
        print(f"{cause}: {right} of {right + wrong} named; {small} more were too small to count")


if __name__ == "__main__":
    main()
