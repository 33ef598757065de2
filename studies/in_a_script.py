"""Do opperf's times, verdicts, advice and saved cases hold in an ordinary script?

    python studies/in_a_script.py FOLDER [--part times,pairs,advice,models] [--code today|COMMIT] [--only SUBSTRING]

The judge is plain PyTorch, in a fresh process for each call. opperf runs through its command line, on one thread.
FOLDER keeps the judge's answers in judge.json, and opperf's files in results-CODE. What it has is not measured again:
pass --again after a change to opperf, and delete judge.json after a change to the judge, the models or the machine.
"""

import argparse
import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from in_a_script.cases import ADVICE, MODELS, PAIRS, TIMES, Call
from repeatability import ROOT, opperf, release_in

FILES = Path(__file__).absolute().with_suffix("")
LOAD_FUNCTIONS = ("--load", FILES / "recurring.py")
TIME_TOLERANCE = 0.15
MODEL_TOLERANCE = 0.2
ALLOCATOR_VARIABLES = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD", "THP_MEM_ALLOC_ENABLE")

Record = dict[str, Any]


@cache
def quiet_us() -> float:
    """Return the time of the judge's yardstick outside the machine's slow spells."""
    return json.loads(subprocess.check_output([sys.executable, FILES / "judge.py"]))["quiet_us"]


class JudgeError(Exception):
    """The judge could not run a job."""


@dataclass(frozen=True)
class Study:
    """Runs the judge and one version of opperf, and keeps the results of both."""

    judge_file: Path
    code: Path
    results: Path
    only: str
    again: bool

    def selects(self, *cases: object) -> bool:
        """Return whether --only matches the text of any of the cases."""
        return any(self.only in str(case) for case in cases)

    def judge(self, job: Record, variables: dict[str, str] | None = None) -> Record:
        """Return the judge's answer, from a process with the default allocator unless `variables` change it."""
        answers = json.loads(self.judge_file.read_text()) if self.judge_file.exists() else {}
        key = json.dumps([job, variables or {}])
        if key not in answers:
            plain = {name: value for name, value in os.environ.items() if not name.startswith(ALLOCATOR_VARIABLES)}
            command = [sys.executable, str(FILES / "judge.py"), json.dumps(job), str(quiet_us())]
            process = subprocess.run(command, env=plain | (variables or {}), capture_output=True, text=True)
            if process.returncode:
                raise JudgeError(process.stderr.strip() or f"exit status {process.returncode}")
            answers[key] = json.loads(process.stdout.splitlines()[-1])
            self.judge_file.write_text(json.dumps(answers, indent=1))
        return answers[key]

    def judge_call(self, call: Call, setup: str = "", variables: dict[str, str] | None = None) -> Record:
        """Return the time and the page faults of a call in a script."""
        job = {
            "python": call.python,
            "inputs": {name: asdict(spec) for name, spec in call.inputs.items()},
            "backward": call.direction == "backward",
            "least_calls": call.least_calls,
            "setup": setup,
        }
        return self.judge(job, variables)

    def measure(self, name: str, *words: object) -> Record:
        """Return the JSON of an opperf command. Its file is named after `name` and the command."""
        digest = hashlib.sha256("\n".join(map(str, words)).encode()).hexdigest()[:10]
        file = self.results / f"{name}-{digest}.json"
        if self.again or not file.exists() or not json.loads(file.read_text()).get("complete", True):
            file.unlink(missing_ok=True)
            opperf(self.code, *words, "--ctx", "cpu", "--threads", 1, "-o", file, "--force")
        if not file.exists():
            sys.exit(f"opperf {words[0]} saved no result for {name}.")
        return json.loads(file.read_text())


def bare(call: object) -> str:
    """Return a call's text without the prefixes and spaces that opperf may drop."""
    return re.sub(r"\b(torch|F)\.|\s", "", str(call))


def as_code(text: object) -> str:
    """Format Python or a call for a table's cell, without the usual range of values."""
    return "`" + str(text).replace(", values=(-1, 1)", "").replace("\n", "; ").replace("|", r"\|") + "`"


def as_time(microseconds: float) -> str:
    """Format a time with three digits."""
    rounded = float(f"{microseconds:.3g}")
    return f"{rounded:g} µs" if rounded < 1000 else f"{rounded / 1000:g} ms"


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_headings(*headings: str) -> None:
    """Print the head of a Markdown table."""
    print_row(*headings)
    print("|---" * len(headings) + "|")


def share(count: int, total: int) -> str:
    """Format a count with its total and its percentage."""
    return f"{count} of {total} ({count / total:.0%})" if total else "0 of 0"


def score_times(study: Study) -> str:
    """Print each pass's best_us beside the script's time, and return the summary. A pass without a time is a miss."""
    calls = [call for call in TIMES if study.selects(call)]
    rows = {}
    for direction in ("forward", "backward"):
        if chosen := [call for call in calls if call.direction == direction]:
            result = study.measure(f"times-{direction}", "run", *chosen, *LOAD_FUNCTIONS, "--pass", direction)
            rows |= {(bare(row["case"]), direction): row for row in result["rows"]}
    print_headings("call", "pass", "opperf", "interval", "script", "opperf / script", "faults", "holds", "flags")
    outcomes: Counter[str] = Counter()
    widths = []
    for call in calls:
        row, script = rows[bare(call), call.direction], study.judge_call(call)
        measured = row[call.direction] or {}
        best_us, interval = measured.get("best_us"), measured.get("best_interval_us")
        if best_us and abs(best_us / script["us"] - 1) <= TIME_TOLERANCE:
            outcome = "close"
        elif interval and interval[0] <= script["us"] <= interval[1]:
            outcome = "in interval"
        else:
            outcome = "**no**"
        outcomes[outcome] += 1
        if best_us and interval:
            widths.append((interval[1] - interval[0]) / best_us)
        print_row(
            as_code(call),
            call.direction,
            as_time(best_us) if best_us else row["status"],
            " to ".join(map(as_time, interval or ())),
            as_time(script["us"]),
            f"{best_us / script['us']:.2f}" if best_us else "",
            f"{script['page_faults']:,.0f}",
            outcome,
            ", ".join(row["flags"]),
        )
    width = f"{statistics.median(widths):.0%}" if widths else "unknown"
    return (
        f"times: {share(outcomes['close'], len(calls))} are within {TIME_TOLERANCE:.0%} of the script;"
        f" {share(outcomes['close'] + outcomes['in interval'], len(calls))} are that or hold it in their interval;"
        f" the median interval, end to end over the time, is {width}."
    )


def score_pairs(study: Study) -> str:
    """Print each verdict of `ab` beside the script's ratio, and return the summary."""
    print_headings("A", "B", "pass", "ab: B / A", "verdict", "script: B / A", "faults: A, B", "reversed", "reason")
    verdicts: Counter[str] = Counter()
    reversals = 0
    for first, second in PAIRS:
        if not study.selects(first, second):
            continue
        (row,) = study.measure("pair", "ab", first, second, *LOAD_FUNCTIONS, "--pass", first.direction)["rows"]
        script_a, script_b = study.judge_call(first), study.judge_call(second)
        ratio, verdict = script_b["us"] / script_a["us"], row["verdict"]
        is_reversed = (verdict == "faster" and ratio > 1) or (verdict == "slower" and ratio < 1)
        verdicts[verdict] += 1
        reversals += is_reversed
        print_row(
            as_code(first),
            as_code(second.python),
            first.direction,
            f"{row['ratio']:.3g}" if row["ratio"] else "",
            verdict,
            f"{ratio:.3g}",
            f"{script_a['page_faults']:,.0f}; {script_b['page_faults']:,.0f}",
            "**yes**" if is_reversed else "no",
            row["reason"] or "",
        )
    decided = verdicts["faster"] + verdicts["slower"]
    others = verdicts.total() - decided - verdicts["unsure"] - verdicts["same"]
    return (
        f"pairs: {decided} of {verdicts.total()} are faster or slower, and the script reverses {reversals};"
        f" {verdicts['unsure']} are unsure, {verdicts['same']} the same, and {others} have another verdict."
    )


def judge_suggestion(study: Study, original: Call, row: Record) -> Record:
    """Time a row of `advise` in a script: the original under other variables, or new code after its set-up."""
    if row.get("variables"):
        return study.judge_call(original, variables=row["variables"])
    setup = row.get("setup") or ""
    timed = row["python"].removeprefix(f"{setup}\n")
    return study.judge_call(replace(original, python=timed), setup)


def score_advice(study: Study) -> str:
    """Print each suggestion's ratio beside the script's, and return the summary. One that fails there is no gain."""
    calls = {bare(call): call for call in ADVICE if study.selects(call)}
    rows = study.measure("advice", "advise", *calls.values())["rows"] if calls else []
    print_headings("call", "suggestion", "kind", "advise's ratio", "script's ratio", "faults: before, after", "gain")
    gains = 0
    for row in rows:
        original = replace(calls[bare(row["case"])], python=row["original"])
        before = study.judge_call(original)
        cells = [as_code(original), as_code(row["python"]), row["kind"], f"{row['ratio']:.3g}"]
        try:
            after = judge_suggestion(study, original, row)
        except JudgeError as error:
            print_row(*cells, "", "", f"**failed**: {as_code(str(error).splitlines()[-1])}")
            continue
        ratio = after["us"] / before["us"]
        gains += ratio < 1
        faults = f"{before['page_faults']:,.0f}; {after['page_faults']:,.0f}"
        print_row(*cells, f"{ratio:.3g}", faults, "yes" if ratio < 1 else "**no**")
    advised = {bare(row["case"]) for row in rows}
    for text, call in calls.items():
        if text not in advised:
            print_row(as_code(call), "none", *[""] * 5)
    return (
        f"advice: {share(gains, len(rows))} suggestions are a gain in the script;"
        f" {len(advised)} of {len(calls)} calls got any."
    )


def score_models(study: Study) -> str:
    """Print each model's sum of saved cases beside its operators' time in a real step, and return the summary."""
    print_headings("model", "cases timed", "their sum", "operators", "step", "sum / operators", "faults", "holds")
    models = [model for model in MODELS if study.selects(model)]
    close = 0
    for model in models:
        name = re.sub(r"\W", "-", model)
        cases = study.results / f"{name}.txt"
        load = () if model.startswith("hf:") else ("--load", FILES / "models.py")
        study.measure(name, "model", model, *load, "--save-cases", cases)
        rows = study.measure(f"{name}-cases", "run", "--cases", cases, "--pass", "forward")["rows"]
        timed = [row for row in rows if (row["forward"] or {}).get("best_us")]
        sum_us = sum(row["count"] * row["forward"]["best_us"] for row in timed)
        script = study.judge({"model": model})
        ratio = sum_us / script["operators_us"]
        is_close = abs(ratio - 1) <= MODEL_TOLERANCE
        close += is_close
        print_row(
            as_code(model),
            f"{len(timed)} of {len(rows)}",
            *map(as_time, (sum_us, script["operators_us"], script["step_us"])),
            f"{ratio:.2f}",
            f"{script['page_faults']:,.0f}",
            "yes" if is_close else "**no**",
        )
    return f"models: the cases of {share(close, len(models))} add up to within {MODEL_TOLERANCE:.0%} of the operators."


PARTS = {"times": score_times, "pairs": score_pairs, "advice": score_advice, "models": score_models}


def part_names(text: str) -> Sequence[str]:
    """Split the value of --part, and refuse a name that is no part."""
    names = text.split(",")
    if unknown := [name for name in names if name not in PARTS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(PARTS)}")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--part", type=part_names, default=list(PARTS), help="Run these parts (default: all).")
    parser.add_argument("--code", default="today", help="Run opperf as of this commit (default: today's files).")
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="Keep the cases whose text has this.")
    parser.add_argument("--again", action="store_true", help="Run opperf again, and reuse only the judge's answers.")
    options = parser.parse_args()
    results = options.folder / f"results-{options.code}"
    results.mkdir(parents=True, exist_ok=True)
    code = ROOT if options.code == "today" else release_in(options.folder, options.code)
    study = Study(options.folder / "judge.json", code, results, options.only, options.again)
    for name in options.part:
        print(f"\n{PARTS[name](study)}\n", flush=True)


if __name__ == "__main__":
    main()
