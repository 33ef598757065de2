"""`model --no-weights`: a model's cases with their counts and sizes, as a part of the result and of its view."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from benchmark.base.units import format_bytes, plural
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import storage_bytes
from benchmark.calls.tree import tensors_of
from benchmark.measure.jobs import Side
from benchmark.process.messages import ListedCalls
from benchmark.results.document import Listing, Part, field_column, number_column, table
from benchmark.results.rows.profile import CaseList, ListedCase

_MOST_SHOWN = 30  # cases of a model; generation has hundreds


def case_list(listed: ListedCalls, side: Side, train: bool, environment: str, command: str | None) -> CaseList:
    """Return a model's distinct calls, with those whose inputs add up to most first."""
    cases = [
        ListedCase(case=text, count=count, input_bytes=sum(map(storage_bytes, tensors_of(parse_call(text)))))
        for text, count in Counter(text for text, _ in listed.calls).items()
    ]
    cases.sort(key=lambda case: -case.count * case.input_bytes)
    return CaseList(
        model=side.subject.text,
        train=train,
        weight_bytes=listed.weight_bytes,
        assumed=listed.assumptions,
        cases=cases,
        command=command,
        environment=environment,
        **side.settings.as_dict(),
    )


def parts_of(listed: CaseList, is_saved: bool) -> Iterator[Part]:
    """Yield what is shown of one model's cases. `is_saved` says whether they have been written to a file."""
    calls = sum(case.count for case in listed.cases)
    yield (
        f"{listed.model}, {'training' if listed.train else 'inference'}, from its configuration:"
        f" {plural(len(listed.cases), 'case')} for {plural(calls, 'call')}. Its weights would take"
        f" {format_bytes(listed.weight_bytes)} in {listed.value('dtype')}."
    )
    columns = [
        number_column("calls", lambda case: case.count, "{:,.0f}".format),
        number_column("inputs", lambda case: case.input_bytes, format_bytes, meaning="the memory of one call's inputs"),
        field_column("case"),
    ]
    yield table(columns, listed.cases[:_MOST_SHOWN])
    if len(listed.cases) > _MOST_SHOWN:
        yield f"These are the {_MOST_SHOWN} cases whose inputs add up to most. A file of cases, CSV and JSON have all."
    if listed.assumed:
        yield f"Without weights, this had to be assumed: {'; '.join(listed.assumed)}."
    if is_saved:
        yield "Nothing was timed. To time the saved cases, pass their file to opperf run --cases."
    else:
        yield "Nothing was timed. To time these, pass --save-cases FILE, and then run opperf run --cases FILE."
    if listed.command:
        yield Listing([listed.command])
