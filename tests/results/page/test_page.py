"""The page, in a real browser."""

import pytest

from benchmark.base.units import format_time
from benchmark.commands.history.command import History
from benchmark.commands.report.merging import merge
from benchmark.results.charts import Axis, Link, Plot, PlotSeries, Timeline, TimeSpan, breakdown, points, roofs
from benchmark.results.document import Chart, Column, Document, number_column, table
from benchmark.results.page import as_page
from benchmark.results.public import Results

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=alert(1)><!--<script>$script ${x} &amp; \"'"


def timed(us, **fields):
    return {"wall_us": us, "wall_interval_us": [us * 0.99, us * 1.01], **fields}


def row(op, size, us, backend="eager", **fields):
    case = f"{op}(T([{size}]))"
    forward = timed(
        us, bound="memory", limit_share=1 / us, flops=size, bytes_moved=8 * size, gflop_per_s=size / us / 1e3
    )
    settings = {"device": "cpu", "dtype": "float32", "threads": 1, "backend": backend, "environment": "e"}
    passes = {"forward": forward, "backward": timed(2 * us)}
    return {"case": case, "op": op, "status": "ok", "command": f"opperf run '{case}'", **settings, **passes, **fields}


def run(rows, day=1, cpu="a CPU"):
    where = {"environment": "e", "device": "cpu", "threads": 1}
    peaks = [
        where | {"limit": "matmul", "dtype": "float32", "gflop_per_s": 100},
        where | {"limit": "memory", "working_set_bytes": 65536, "gb_per_s": 50},
    ]
    return Results("run", {"e": {"cpu": cpu}}, rows, {"created": f"2026-01-0{day}T00:00:00+00:00", "peaks": peaks})


def card(page, title):
    return page.locator("#page > .charts > section", has=page.get_by_role("heading", name=title))


def cases(page):
    return page.locator("#rows tr.row > td:first-child").all_text_contents()


def lines_of(page, title):
    lines = page.locator(".table", has=page.get_by_role("heading", name=title)).locator("tr.row").all()
    return [line.locator("td").all_text_contents() for line in lines]


def test_a_run_opens_on_what_matters_and_its_table_works(show):
    rows = [row("add", 10, 2), row("add", 1000, 900), row("add", 1000, 30, "inductor"), row("mul", 10, 1100)]
    page = show(run([*rows, row("wrong", 10, 5000, status="mismatch")]))
    assert card(page, "Slowest").locator(".number").all_text_contents() == ["3.30 ms", "2.70 ms", "90.0 µs", "6.00 µs"]
    assert card(page, "Furthest").locator(".number").all_text_contents() == ["0.1%", "0.1%", "3.3%", "50%"]
    assert card(page, "Time against size").locator(".legend span").all_text_contents() == [
        f"{backend}, {direction}" for backend in ("eager", "inductor") for direction in ("forward", "backward")
    ]
    assert "100 GFLOP/s" in card(page, "Roofline").locator("svg").text_content()

    page.get_by_role("button", name="forward", exact=True).click()  # by value, not by text
    assert [case[:3] for case in cases(page)] == ["wro", "mul", "add", "add", "add"]
    page.get_by_label("Search").fill("ADD 1000")
    assert len(cases(page)) == 2
    page.get_by_label("backend", exact=True).select_option("inductor")
    assert page.locator("tr.row").get_attribute("data-row") == "2"

    card(page, "Slowest").locator(".item").first.click()  # a row that the filters hide
    page.locator("tr.opened button.copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "opperf run 'mul(T([10]))'"


def test_a_point_names_and_opens_its_row(show):
    page = show(run([row("add", 10, 2), row("mul", 10, 200)]))
    picture = card(page, "Forward against").locator("svg")
    x, y = map(float, picture.locator(".points").get_attribute("d").split("M")[2].removesuffix("h0").split())
    picture.hover(position={"x": x, "y": y})
    assert page.locator("#tip").inner_text().splitlines() == ["mul(T([10]))", "forward: 200 µs", "backward: 400 µs"]
    picture.click(position={"x": x, "y": y})
    assert page.locator("tr.opened pre").text_content() == "opperf run 'mul(T([10]))'"


def test_several_runs_show_what_changed_and_each_case_over_time(show):
    days = {3: (10, 30), 1: (50, 20), 2: (10, 20)}
    page = show(merge([run([row("mul", 1, y), row("add", 1, x)], day)._to_result() for day, (x, y) in days.items()]))
    assert card(page, "Changes").locator(".item .code").all_text_contents() == ["add(T([1]))"] * 2 + ["mul(T([1]))"] * 2
    assert card(page, "Changes").locator(".number").all_text_contents() == ["0.200"] * 2 + ["1.500"] * 2
    assert card(page, "Slowest").locator(".number").all_text_contents() == ["90.0 µs", "30.0 µs"]
    over_time = card(page, "Over time")
    assert over_time.locator("option").all_text_contents() == ["add(T([1]))", "mul(T([1]))"]
    assert over_time.locator(".points").first.get_attribute("d").count("M") == 3


def test_labels_stay_text(show):
    rows = [row(HOSTILE, size, 5, name, flags=[HOSTILE]) for size, name in ((1, HOSTILE), (2, "__proto__"))]
    rows.append(row("a\u202e\ud800", 1, 1, command="opperf run\nrm x", count=None, backward={"op_us": float("nan")}))
    result = merge([run(rows, day, HOSTILE)._to_result() for day in (1, 2)])
    result.notes = [HOSTILE]
    page = show(result)
    page.locator("tr.row").first.click()
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert cases(page)[0] == f"{HOSTILE}(T([1]))" and page.locator(".notice").text_content() == HOSTILE
    assert page.locator("tr.row button").last.get_attribute("title") == "opperf run\\u000arm x"


def test_twenty_thousand_rows_make_a_small_document(show):
    page = show(run([row(f"op{number % 500}", number + 1, number + 1) for number in range(20_000)]))
    assert page.locator(".count").text_content() == "1 to 50 of 20,000"
    assert page.evaluate("document.querySelectorAll('*').length") < 3000
    page.get_by_label("Search").fill("[19999]")
    assert cases(page) == ["op498(T([19999]))"]


def test_light_and_dark(show):
    def lightness(name):
        return int(page.evaluate(f"getComputedStyle(document.body).{name}").removeprefix("rgb(").split(",")[0])

    page = show(run([]))
    assert lightness("backgroundColor") > 200 and lightness("color") < 60
    page.get_by_role("button", name="light / dark").click()
    assert lightness("backgroundColor") < 60 and lightness("color") > 200


def test_a_ratio_stands_within_its_interval_and_on_its_side_of_one(show):
    common = {"pass": "forward", "metric": "wall", "a_us": 1.0, "b_us": 1.0}
    rows = [
        common | {"case": "down", "verdict": "faster", "ratio": 0.5, "interval": [0.4, 0.6]},
        common | {"case": "up", "verdict": "slower", "ratio": 2.0, "interval": [1.9, 2.2]},
        common | {"case": "gone", "verdict": "missing", "ratio": None, "interval": None},
    ]
    page = show(Results("ab", {}, rows, {"threshold": 0.05}))
    assert card(page, "What changed").locator(".code").all_text_contents() == ["up", "down"]
    for place, is_slower in enumerate((True, False)):
        dot, whisker, one = (page.locator(name).nth(place).bounding_box() for name in (".dot", ".whisker", ".origin"))
        assert whisker["x"] < dot["x"] + dot["width"] / 2 < whisker["x"] + whisker["width"]
        assert (dot["x"] > one["x"]) == is_slower


def test_a_view_can_be_linked_and_back_returns_to_the_one_before(show):
    flags = [["noisy"], ["noisy", "busy"], ["busy"], ["noisy"]]
    texts = [f"add(T([{n}, {8 + (n > 2)}]))" for n in range(4)]
    page = show(run([row("add", 1, n + 1, flags=one, case=texts[n]) for n, one in enumerate(flags)]))
    page.get_by_label("flags").select_option("noisy")
    assert len(cases(page)) == 3
    page.get_by_label("Search").press_sequentially(",8]")
    page.get_by_role("button", name="forward", exact=True).click()
    page.locator("tr.row").first.press(" ")
    page.reload()
    assert cases(page) == ["add(T([1, 8]))", "add(T([0, 8]))"] and page.locator("tr.opened").count() == 1
    for _ in range(3):
        page.go_back()
    assert len(cases(page)) == 3 and page.get_by_label("Search").input_value() == ""


def test_the_search_is_two_keys_away(show):
    page = show(run([row("add", n + 1, n + 1) for n in range(30)]))
    page.keyboard.press("Tab"), page.keyboard.press("Enter"), page.keyboard.type("[17]")
    assert cases(page) == ["add(T([17]))"]


def test_on_a_phone_labels_and_an_opened_row_fit(show, tab):
    tab.set_viewport_size({"width": 390, "height": 800})
    page = show(run([row("a_rather_long_operator", 1000 + n, n + 1) for n in range(3)]))
    page.locator("tr.row > td").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert all(one.bounding_box()["x"] + one.bounding_box()["width"] <= 390 for one in page.locator("dd").all())
    assert card(page, "Slowest").locator(".code").first.bounding_box()["width"] > 200


def test_what_a_chart_leaves_out_is_said(show):
    before = [*(row(f"op{n}", 1, 400) for n in range(11)), row("breaks", 1, 1), row("gone", 1, 1, status="error")]
    after = [*(row(f"op{n}", 1, 1) for n in range(11)), row("breaks", 1, 1, status="crashed"), row("op0", 2, 1)]
    page = show(merge([run(before, 1)._to_result(), run(after, 2)._to_result()]))
    changed = card(page, "Changes")
    assert "10 of 22" in changed.text_content() and lines_of(page, "What changed")[0][:2] == [
        "failed",
        "breaks(T([1]))",
    ]
    assert changed.locator(".number").first.text_content() == "0.0025"
    assert "the first of each operator" in card(page, "Slowest").text_content()
    assert {"1failed", "1failed in an older run, and not run since"} <= {
        *page.locator(".figures > *").all_text_contents()
    }


def test_the_winner_is_call_b_and_doubt_shows(show):
    common = {"pass": "forward", "metric": "wall", "a_us": 1.0, "case": "slow()", "b": {"case": "quick()"}}
    found = {"faster": [0.4, 0.6], "unsure": [0.01, 99], "same": [0.99, 1.01]}
    rows = [common | {"verdict": name, "ratio": min(ends[1], 1), "interval": ends} for name, ends in found.items()]
    page = show(Results("ab", {}, rows, {"threshold": 0.05}))
    assert page.locator(".item .name").first.text_content().startswith("quick()faster, against slow()")
    assert page.locator("#rows th").all_text_contents()[:3] == ["verdict", "call A", "call B"]
    assert page.locator(".whisker.cut-low.cut-high").count() == 1
    assert len({one.evaluate("(dot) => getComputedStyle(dot).background") for one in page.locator(".dot").all()}) == 3


def test_a_history_draws_its_step_and_names_the_runs(show):
    runs = [run([row("add", 10, 10 if day < 5 else 15)], day) for day in range(1, 9)]
    for number, one in enumerate(runs):
        one.header["label"] = f"night {number}" if number != 4 else HOSTILE
    page = show(History(files=runs).execute())
    steps = card(page, "Over time")
    assert steps.locator("path.line").count() == 1 and f"first changed: {HOSTILE}" in steps.inner_text()
    assert cases(page) == ["slower"] * 2
    page.locator("tr.row").first.click()
    fields = dict(zip(*(page.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
    assert (fields["at"], fields["last unchanged"], "run" in fields) == (HOSTILE, "night 3", False)
    assert steps.locator("text.x").all_text_contents()[:2] == ["night 0", "night 2"]
    heights = [float(corner.split()[1]) for corner in steps.locator("path.line").get_attribute("d")[1:].split("L")]
    changed = steps.locator("g:nth-of-type(2) .points")
    assert float(changed.get_attribute("d").removesuffix("h0").split()[1]) == heights[-1] < heights[0]
    changed.hover(force=True)
    assert page.locator("#tip").inner_text().splitlines()[-2:] == [f"run: {HOSTILE}", f"time of a call: {fields['to']}"]


def test_a_bisection_opens_on_its_commit(show):
    rows = [
        {
            "commit": "b" * 40,
            "verdict": "slower",
            "counts_as": "bad",
            "ratio": 1.2,
            "interval": [1.1, 1.3],
            "subject": HOSTILE,
        },
        {"commit": "c" * 40, "verdict": "skipped", "counts_as": "skipped", "reason": "the build exited with 2"},
    ]
    page = show(
        Results("bisect", rows=rows, header={"good": "a" * 40, "bad": "b" * 40, "commit": "b" * 40, "threshold": 0.03})
    )
    assert f"first bad, {HOSTILE}" in card(page, "Revisions").inner_text() and cases(page) == ["b" * 10, "c" * 10]


def nights(*times, **fields):
    """Merged runs, labelled by their night. Each argument has the time of each operator, or its status."""
    runs = []
    for day, by_op in enumerate(times, 1):
        rows = [
            row(op, 1, 1, status=us, forward=None, backward=None) if isinstance(us, str) else row(op, 1, us, **fields)
            for op, us in by_op.items()
        ]
        runs.append(run(rows, day))
        runs[-1].header["label"] = f"night {day}"
    return merge([saved._to_result() for saved in runs])


def test_several_runs_date_each_change_by_its_label(show):
    series = {
        "old_step": [10, 20, 20, 20, 20, 20],
        "bad_night": [10, 10, 10, 10, 30, 10],
        "breaks": [10, 10, 10, 10, "error", "error"],
        "retired": [10, 10, 90],
    }
    by_night = [{op: times[night] for op, times in series.items() if night < len(times)} for night in range(6)]
    page = show(nights(*by_night, backward=None))
    assert [line[:-1] for line in lines_of(page, "What changed")] == [
        ["failed", "breaks(T([1]))", "", "night 5", "", "", "", "error"],
        ["slower", "old_step(T([1]))", "forward", "night 2", "10.0 µs", "20.0 µs", "2.000", ""],
        ["slower", "retired(T([1]))", "forward", "night 3", "10.0 µs", "90.0 µs", "9.000", "not run since night 3"],
    ]
    assert card(page, "Over time").locator("text.x").all_text_contents() == [f"night {n}" for n in range(1, 7)]
    assert page.locator("#rows").get_by_label("run", exact=True).locator("option").last.text_content() == "night 6"


def test_the_theme_outlives_a_reload(show):
    page = show(run([]))
    page.get_by_role("button", name="light / dark").click()
    page.reload()
    assert page.evaluate("document.documentElement.style.colorScheme") == "dark"


def test_one_operator_is_not_called_operators(show):
    figures = show(run([row("add", 1, 1)])).locator(".figures > *").all_text_contents()
    assert figures[:2] == ["1operator", "1case measured"]


def test_a_row_stays_in_its_place_when_the_one_above_it_closes(show):
    page = show(run([row("add", 10**n, n + 1) for n in range(10)] + [row("mul", n + 1, 1) for n in range(40)]))
    page.locator("tr.row").first.click()
    second = page.locator("tr.row").nth(3)
    second.evaluate("(line) => { line.scrollIntoView(); scrollBy(0, -60) }")
    before = second.bounding_box()["y"]
    second.click()
    assert second.get_attribute("aria-expanded") == "true"
    assert second.bounding_box()["y"] == pytest.approx(before, abs=2)


def test_backward_has_other_points_than_forward_even_where_no_line_joins_them(show):
    cases = {"conv2d(T([8]), stride=2)": "eager", "conv2d(T([64]))": "eager", "conv2d(T([512]))": "inductor"}
    page = show(run([row("conv2d", 1, 5, backend, case=case) for case, backend in cases.items()]))
    series = card(page, "Time against size").locator("svg g").all()
    assert [line.locator(".holes").count() for line in series] == [0, 1] * 3
    assert card(page, "Time against size").locator(".legend .hollow").count() == 2


def test_a_link_to_a_filter_opens_at_the_table(show):
    page = show(run([row(f"op{n % 9}", n + 1, n + 1, ("eager", "inductor")[n % 2]) for n in range(60)]))
    address = page.url
    page.goto("about:blank")
    page.goto(f"{address}#only.backend=inductor")
    assert page.locator(".count").text_content() == "1 to 30 of 30"
    assert 0 <= page.locator("tr.row").first.bounding_box()["y"] < 300


@pytest.mark.parametrize("width", [1440, 1100])
def test_copy_buttons_are_whole_beside_a_wide_table(show, tab, width):
    tab.set_viewport_size({"width": width, "height": 800})
    figures = timed(5, op_us=4, best_us=5, cpu_us=9, page_fault_us=1, peak_bytes=64, gb_per_s=9, bound="memory")
    wide = {"forward": figures, "backward": figures, "compile_us": 5e6, "max_error": 1e-7, "reason": "word " * 30}
    page = show(run([row("a_long_name" * 5, 1, 1, name, dtype=name, **wide) for name in ("eager", "inductor")]))
    button, frame = page.locator("tr.row button").first.bounding_box(), page.locator("#rows .scroll").bounding_box()
    assert button["x"] + button["width"] <= frame["x"] + frame["width"]
    assert "fwd op" in page.locator(".left-out").text_content()


@pytest.mark.parametrize(
    ("query", "first", "count"), [("ge", "ge", 3), ("aten::mm", "mm", 1), ("torch.ge", "ge", 1), ("mm", "mm", 2)]
)
def test_a_search_leads_with_the_operator_of_that_name(show, query, first, count):
    page = show(run([row(op, 1, 1, "inductor") for op in ("gelu", "merge", "addmm", "ge", "mm")]))
    page.get_by_label("Search").fill(query)
    assert (cases(page)[0], len(cases(page))) == (f"{first}(T([1]))", count)


def test_a_breakdown_a_timeline_and_a_roofline_draw_the_rows_of_a_table(show):
    rows = [("busy", 0, 300), ("launching", 300, 100)]
    name = Column("cause", lambda row: row[0], "code")
    time = number_column("time", lambda row: row[2], format_time)
    spans = [TimeSpan("cuda:0", row[1], row[1] + row[2], row[0], link=Link(row)) for row in rows]
    axes = Axis("FLOPs a byte", "number"), Axis("GFLOP/s", "number")
    roofline = Plot(*axes, [PlotSeries("", points(rows, time, time))], roofs(500, {"": 2}))
    parts = [
        Chart("Parts", "", breakdown(rows, time, name.text)),
        Chart("When", "", Timeline(spans), wide=True),
        Chart("Roofline", "", roofline),
        table([name, time], rows),
    ]
    page = show(Document("Charts", parts))
    busy, launching = (segment.bounding_box()["width"] for segment in page.locator(".breakdown .segment").all())
    assert busy / launching == pytest.approx(3, rel=0.02)
    assert card(page, "Parts").locator(".legend span").all_text_contents() == ["busy: 300 µs", "launching: 100 µs"]
    assert card(page, "Roofline").locator("text.label").all_text_contents() == ["500 GFLOP/s", "2 GB/s"]
    first, second = page.locator("path.spans").all()
    assert first.bounding_box()["width"] / second.bounding_box()["width"] == pytest.approx(3, rel=0.02)
    second.hover()
    assert page.locator("#tip").inner_text().splitlines()[-1] == "100 µs, starting at 300 µs"
    second.click()
    assert page.locator("tr.opened dd").all_text_contents() == ["launching", "100 µs"]


def test_a_chart_cannot_draw_a_row_that_no_table_has():
    time = number_column("time", lambda row: row[0], format_time)
    with pytest.raises(ValueError, match="none of the document's tables"):
        as_page(Document("", [Chart("Stray", "", breakdown([[1]], time, str)), table([time], [[2]])]), "")
