"""For each kind of result, the page has all of the Markdown, and its charts draw the numbers of its tables."""

import math
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import benchmark
from benchmark.commands import COMMANDS
from benchmark.commands.report.merging import merge
from benchmark.results.exports import render
from benchmark.results.loading import load_result
from benchmark.results.public import Results
from tests.dumps.gpu import Program, shapes

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format1"
SCALES = {"ns": 1e-3, "µs": 1, "ms": 1e3, "s": 1e6, "%": 0.01}
CPU = {"device": "cpu", "dtype": "float32", "threads": 1, "environment": "e"}


def made(kind, rows, **header):
    return Results(
        kind, {"e": {"cpu": "a CPU", "source": "trace.json", "dump_format": "a trace"}}, rows, header
    )._to_result()


def saved(kind):
    return load_result(FIXTURES / f"{kind}.json")


def catalogue(day=1, factor=1):
    def timed(us, size):
        limits = {"bound": "compute", "limit_share": 1 / (1 + us), "flops": size**2, "bytes_moved": 8 * size}
        return {"best_us": us, "best_interval_us": [us * 0.98, us * 1.02], "gflop_per_s": size**2 / us / 1e3, **limits}

    rows = [
        {"case": f"{op}(T([{size}]))", "op": op, "category": category, "command": f"opperf run {op}", **CPU}
        | {"forward": timed(cost * size / 8, size), "backward": timed(cost * size / 3, size)}
        for op, category, cost in (("relu", "activation", 1), ("gelu", "activation", 3 * factor), ("mm", "gemm", 7))
        for size in (8, 32, 128, 512, 2048)
    ]
    peaks = [CPU | {"limit": "matmul", "gflop_per_s": 100}, CPU | {"limit": "memory", "gb_per_s": 9, "dtype": None}]
    return made("run", rows, peaks=peaks, created=f"2026-01-0{day}T00:00:00+00:00", label=f"night {day}")


def verdict(case, ratio, **fields):
    name = "slower" if ratio > 1.1 else "faster" if ratio < 0.9 else "same"
    row = {"case": case, "pass": "forward", "metric": "wall", "verdict": name, "a_us": 10.0, "b_us": 10 * ratio}
    return row | {"ratio": ratio, "interval": [ratio * 0.98, ratio * 1.02], "command": "opperf ab"} | fields


def candidates():
    ratios = {("b(n)", 2): 1.5, ("c(n)", 2): 1460, ("b(n)", 8): 0.5, ("c(n)", 8): 0.51}
    rows = [
        verdict(f"a({n})", ratio, names=["a(n)", name], sweep={"n": n}, explanation=["allocations: 1 → 5"])
        for (name, n), ratio in ratios.items()
    ]
    return made("ab", rows, threshold=0.03)


def two_models():
    operators = [{"op": f"op{n}", "a_us": 10, "b_us": 30 - n} for n in range(11)]
    return made("ab", [verdict("nets.net", 2, operators=operators)], threshold=0.03)


def many_verdicts():
    """The new run's own times are not the base's times the ratio, since the machine's speed differed."""
    rows = [verdict(f"f({n})", 1.3**n if n < 4 else 1 + n / 1000, a_us=n + 1.0, b_us=777.0) for n in range(20)]
    return made("compare", rows, threshold=0.1, notes=["A note."])


def some_operators():
    """As `parse --op` leaves them: their shares are of the whole profile."""

    def operator(name, us, share):
        totals = {"calls": 2, "cpu_us": us, "device_us": us * 3}
        times = {"forward": totals, "backward": totals | {"cpu_us": 2 * us}}
        return {"op": name, "environment": "e", "cpu_share": share, "device_share": share / 2, **times}

    return made("parse", [operator("mm", 830, 0.083), operator("relu", 255, 0.0255)], warnings=["it is cut short"])


def gpu_trace(product_us=200):
    program = Program()
    for number in range(2):
        with program.label(f"ProfilerStep#{number}"):
            program.pause(900 + number, "load_batch")
            program.call("mm", product_us, **shapes([4096, 4096], [4096, 4096]))
            program.call("add", 40, **shapes([4096, 4096], [4096], values=["1"]))
            program.item()
    return benchmark.parse(program.text)


def steps():
    levels = {"points": [10, 10, 10, 15, 15], "levels": [[0, 2, 10], [3, 4, 15]], "at": "n4", "before": "n3", "run": 3}
    runs = [{"label": f"n{n}"} for n in range(1, 6)]
    return made(
        "history", [verdict("f()", 1.5, explanation=["torch 1 → 2"], **levels)], runs=runs, series=1, threshold=0.1
    )


def bisection():
    rows = [
        {"commit": letter * 40, "verdict": "slower", "counts_as": side, "ratio": ratio, "interval": [1, ratio * 1.1]}
        for letter, side, ratio in (("b", "bad", 1.5), ("c", "good", 1.04))
    ]
    ends = {
        "ends": verdict("f()", 1.5),
        "confirmation": verdict("f()", 1.4),
        "parent": "c" * 40,
        "changed_files": ["x"],
    }
    return made("bisect", rows, good="a" * 40, bad="b" * 40, commit="b" * 40, threshold=0.03, **ends)


def checks(candidate="g(x)", is_wrong=True):
    rows = [{"check": name, "verdict": "pass", "trials": 3} for name in ("outputs", "precision", "values")]
    rows += [{"check": name, "verdict": "skipped", "reason": "the reference has none"} for name in ("weights", "eval")]
    if is_wrong:
        layers = [{"module": "norm", "kind": "LayerNorm", "own_error": 0.5, "is_wrong": True}]
        rows.append({"check": "shapes", "verdict": "fail", "reason": "wrong at width 3", "layers": layers})
    else:
        speed = {"pass": "forward", "speed": "slower", "a_us": 1, "b_us": 400, "ratio": 400, "interval": [390, 1460]}
        rows.append({"check": "speed", "verdict": "pass", **speed})
    return [
        {"case": "f(x)", "candidate": candidate, "command": f"opperf verify --only {row['check']}"} | row
        for row in rows
    ]


def survey():
    outputs = {"check": "outputs", "verdict": "pass"}
    rows = [
        {"case": "sin(x)", **outputs, "verdict": "skipped", "missing_kernels": ["aten::sin"]},
        {"case": "erf(x)", **outputs, "verdict": "fail", "reason": "wrong"},
        {"case": "log(x)", **outputs, "cpu_fallbacks": ["aten::log"]},
        {"case": "exp(x)", **outputs, "flags": ["slow-on-device"], "a_us": 1, "b_us": 50, "ratio": 50},
    ]
    return made("verify", [row | {"candidate": row["case"]} for row in rows], surveyed_device="mydevice")


def advice():
    rows = [
        {"case": "f(x)", "kind": kind, "suggestion": code, "original": "f(x)", "python": f"y = x.t()\n{code}"}
        | {"ratio": ratio, "interval": [ratio * 0.9, ratio * 1.1], "a_us": 50, "lowers_precision": kind == "dtype"}
        for kind, code, ratio in (("axis", "g(y)", 0.25), ("dtype", "h(y)", 0.5))
    ]
    searched = [{"case": "f(x)", "is_measured": True}, {"case": "k(x)", "is_measured": True, "tried": {"axis": 2}}]
    return made("advise", rows, searched=searched)


def fruitless_search():
    result = saved("minimize")
    result.rows = []
    return result


EXAMPLES = {
    **{path.stem: lambda kind=path.stem: saved(kind) for path in FIXTURES.glob("*.json")},
    **{make.__name__: make for make in (catalogue, candidates, two_models, many_verdicts, some_operators, steps)},
    **{make.__name__: make for make in (bisection, survey, advice, fruitless_search)},
    "gpu_trace": lambda: gpu_trace()._to_result(),
    "two_traces": lambda: benchmark.compare(gpu_trace(), gpu_trace(600))._to_result(),
    "nights": lambda: merge([catalogue(day, factor) for day, factor in enumerate((1, 2, 2), 1)]),
    "one_candidate": lambda: made("verify", checks()),
    "two_candidates": lambda: made("verify", checks("slow(x)", False) + checks()),
    "doctor": lambda: made("doctor", [{"check": "wait", "verdict": "pass", "reason": "5 ms took 5 ms", **CPU}]),
}
WITHOUT_CHARTS = ("list", "doctor", "verify")

# The cells of each table, with its totals, as headings and lines.
READ_TABLES = """[...document.querySelectorAll(".table")].map((table) => [
  [...table.querySelectorAll("thead th")].map((cell) => cell.textContent),
  [...table.querySelectorAll("tr.row, tfoot tr")].map((line) => [...line.cells].map((cell) => cell.textContent)),
])"""
# Goes through every drawing of every chart as a reader would: points at each mark, and clicks it to open its row.
READ_CHARTS = """async () => {
  const all = (element, selector) => [...element.querySelectorAll(selector)];
  const middle = (element) => element.getBoundingClientRect().x + element.getBoundingClientRect().width / 2;
  const opened = (element, position) => {
    history.replaceState(null, "", "#" + location.hash.slice(1).replace(/(^|&)(t\\d+\\.)?row=\\d+/g, ""));
    element.dispatchEvent(new MouseEvent("click", position));
    return all(document, "tr.opened dd").map((cell) => cell.textContent);
  };
  const readItem = (item) => ({
    text: item.querySelector(".number").textContent,
    segments: all(item, ".segment").map((segment) => [segment.title, parseFloat(segment.style.width)]),
    dot: item.querySelector(".dot") && middle(item.querySelector(".dot")),
    cells: opened(item),
  });
  const readPoint = (picture, [x, y]) => {
    const box = picture.getBoundingClientRect();
    const position = { clientX: box.x + x, clientY: box.y + y };
    picture.dispatchEvent(new MouseEvent("pointermove", position));
    const tip = all(document, "#tip div").map((line) => line.textContent);
    return { y, tip, cells: opened(picture, position) };
  };
  const corners = (path) => [...path.getAttribute("d").matchAll(/M([\\d.]+) (?:[\\d.]+V)?([\\d.]+)(?:H([\\d.]+))?/g)];
  const drawings = [];
  for (const card of all(document, "#page > .charts > section")) {
    const menu = card.querySelector("select");
    for (let place = 0; place < Math.min(menu?.length ?? 1, 3); place++) {
      if (menu) (menu.selectedIndex = place), menu.dispatchEvent(new Event("change"));
      for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);
      const picture = card.querySelector("svg");
      const places = all(card, "path.points, path.blocks").flatMap(corners);
      drawings.push({
        items: all(card, ".item[data-link]").map(readItem),
        stretches: all(card, ".breakdown .segment, path.spans").length,
        ticks: all(card, ".tick").map((tick) => [tick.textContent, middle(tick)]),
        points: places.map(([, x, y, end]) => readPoint(picture, [(+x + +(end ?? x)) / 2, +y])),
      });
    }
  }
  return drawings;
}"""


def squeezed(text):
    return " ".join(text.split())


def amount(text):
    number, unit = re.search(r"([-+]?\d[\d,.]*) ?([nµm]?s\b|%)?", text).groups()
    return float(number.replace(",", "")) * SCALES.get(unit, 1)


def read_markdown(text):
    """Return its tables, as lines of cells below the headings, and every other line of text."""
    tables, others, is_in_table = [], [], False
    for token in MarkdownIt("commonmark").enable("table").parse(text):
        if token.type in ("table_open", "table_close"):
            is_in_table = token.type == "table_open"
        elif token.type == "thead_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append([])
        elif token.type == "inline":
            words = squeezed("".join(child.content for child in token.children))
            (tables[-1][-1] if is_in_table else others).append(words)
        elif token.type == "fence":
            others += [squeezed(line.removeprefix("# ")) for line in token.content.splitlines()]
        elif token.type == "html_block":
            others += re.findall("<summary>(.*)</summary>", token.content)
    return tables, others


def test_every_kind_of_result_has_an_example():
    assert {make().kind for make in EXAMPLES.values()} == set(COMMANDS) - {"report"}


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_the_page_has_every_table_and_sentence_of_the_markdown(show, name):
    result = EXAMPLES[name]()
    tables, others = read_markdown(render(result, "md"))
    page = show(result)
    on_page = [
        [dict(zip(headings, map(squeezed, line), strict=False)) for line in lines]
        for headings, lines in page.evaluate(READ_TABLES)
    ]
    assert tables
    for headings, *lines in tables:
        wanted = [dict(zip(headings, line, strict=True)) for line in lines]
        assert any(all(any(row.items() <= line.items() for line in shown) for row in wanted) for shown in on_page), (
            wanted
        )
    assert sum(map(len, on_page)) == sum(len(table) - 1 for table in tables)  # and nothing twice
    text = squeezed(page.locator("#page").text_content())
    assert [line for line in others if line not in text] == []
    assert not re.search(r"NaN|undefined|\de\+\d", page.locator("#page").inner_html())


def check_bars(items):
    """Each segment is a cell of its row, all are on one scale, and a bar's number is their sum."""
    scales = []
    for item in items:
        texts = [title.partition(": ")[2] for title, _ in item["segments"]]
        assert set(texts) <= set(item["cells"])
        assert amount(item["text"]) == pytest.approx(sum(map(amount, texts)), rel=0.01)
        scales += [(amount(text), width) for text, (_, width) in zip(texts, item["segments"], strict=True)]
    most, widest = max(scales)
    assert [width for _, width in scales] == pytest.approx([widest * size / most for size, _ in scales], abs=0.7)


def check_dots(items, ticks):
    """Each number is a cell of its row, and its dot stands at that number on the axis."""
    spread = math.log if ticks[0][0].endswith("×") else float
    (first, left), (last, right) = ((spread(amount(text)), x) for text, x in (ticks[0], ticks[-1]))
    for item in items:
        assert any(cell.startswith(item["text"]) for cell in item["cells"])
        place = left + (spread(amount(item["text"])) - first) / (last - first) * (right - left)
        assert item["dot"] == pytest.approx(place, abs=4)


def check_points(points):
    """What the pointer reads at a point is in the cells of its row, and a larger number stands higher."""
    heights = []
    for point in points:
        readings = [line.partition(": ")[2] for line in point["tip"][-2:] if re.search(r": -?\d", line)]
        numbers = [amount(cell) for cell in point["cells"] if re.match(r"[-+]?\d", cell)]
        for reading in readings:
            assert any(amount(reading) == pytest.approx(number, rel=0.006) for number in numbers), point
        heights.append((amount(readings[-1]), point["y"]))
    assert all(y <= other_y + 1 for size, y in heights for other, other_y in heights if size > other)


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_the_charts_agree_with_the_tables(show, name):
    result = EXAMPLES[name]()
    drawings = show(result).evaluate(READ_CHARTS)
    assert bool(drawings) == (result.kind not in WITHOUT_CHARTS)
    for drawing in drawings:
        assert drawing["items"] or drawing["points"] or drawing["stretches"]
        if drawing["ticks"]:
            check_dots(drawing["items"], drawing["ticks"])
        elif drawing["items"]:
            check_bars(drawing["items"])
        elif drawing["points"]:
            check_points(drawing["points"])


def test_a_traces_breakdown_and_timeline_have_the_times_of_its_tables(show):
    result = gpu_trace()
    (device,) = result.header["timeline"]
    page = show(result._to_result())
    times = [device["busy_us"], *sorted(filter(None, device["idle_us_by_cause"].values()), reverse=True)]
    widths = [segment.bounding_box()["width"] for segment in page.locator(".breakdown .segment").all()]
    assert [width / sum(widths) for width in widths] == pytest.approx([t / device["span_us"] for t in times], abs=0.01)
    timeline = page.locator(".charts > section", has=page.get_by_role("heading", name="The timeline of device 0"))
    assert {"busy", "data_loading"} <= set(timeline.locator(".legend span").all_text_contents())


def test_a_chart_of_some_operators_names_its_clock_and_gives_shares_of_the_whole(show):
    page = show(some_operators())
    for clock, shares in (("CPU", ["8.3%", "2.5%"]), ("device", ["4.2%", "1.3%"])):
        chart = page.locator(".charts > section", has=page.get_by_role("heading", name=f"Slowest by {clock} time"))
        assert chart.locator(".item .faint").all_text_contents() == shares


def test_an_opened_row_has_the_new_time_of_the_table(show):
    page = show(many_verdicts())
    page.locator("tr.row").first.click()
    opened = page.locator("tr.opened").inner_text()
    assert "8.79 µs" in opened and "777" not in opened


def test_a_search_without_a_finding_accounts_for_the_bars_below_it(show):
    page = show(fruitless_search())
    header = page.locator("header").inner_text()
    assert "No range was confirmed" in header and "by themselves" in header and "nodes 3,3 (+4.18 ms)" in header
    assert "less the fixed cost of a call into B" in page.locator(".note").text_content()


def test_a_fraction_of_a_nanosecond_is_not_zero(show):
    page = show(saved("overhead"))
    assert page.get_by_role("cell", name="0.0943 ns", exact=True).count() == 1
    assert page.evaluate("timeText(0.000127)") == "0.127 ns"


def copied(page, button):
    button.click()
    return page.evaluate("navigator.clipboard.readText()")


def test_each_suggestion_is_copied_by_itself_and_without_its_comments(show):
    page = show(advice())
    for buttons in (page.locator("tr.row button"), page.locator(".listing button")):
        assert [copied(page, button) for button in buttons.all()] == ["y = x.t()\ng(y)", "y = x.t()\nh(y)"]


def test_a_failure_is_the_first_row_and_its_command_is_copied_bare(show):
    page = show(EXAMPLES["one_candidate"]())
    assert page.locator("#rows td:first-child").all_text_contents() == ["shapes", "outputs", "precision", "values"]
    assert "Skipped checks: weights, eval (the reference has none)." in page.locator("#page").inner_text()
    assert copied(page, page.locator(".listing button")) == "opperf verify --only shapes"
