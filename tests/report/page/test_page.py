"""The page, in a real browser."""

from pathlib import Path

import pytest

from benchmark.commands.history.command import History
from benchmark.commands.report.merging import merge
from benchmark.results import views
from benchmark.results.document import Table
from benchmark.results.loading import load_result
from benchmark.results.page import comparisons
from benchmark.results.public import Results

HOSTILE = "</script><img src=x onerror=alert(1)><!--<script>$script ${x} &amp; \"'"
SAVED = sorted((Path(__file__).parents[2] / "fixtures" / "format1").glob("*.json"))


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
    return page.locator("tr.row > td:first-child").all_text_contents()


def test_a_run_opens_on_what_matters_and_its_table_works(show):
    rows = [row("add", 10, 2), row("add", 1000, 900), row("add", 1000, 30, "inductor"), row("mul", 10, 1100)]
    page = show(run([*rows, row("wrong", 10, 5000, status="mismatch")]))
    assert card(page, "Slowest").locator(".number").all_text_contents() == ["3.30 ms", "2.70 ms", "90.0 µs", "6.00 µs"]
    assert card(page, "Furthest").locator(".number").all_text_contents() == ["0.1%", "0.1%", "3.3%", "50%"]
    assert card(page, "Time against size").locator(".legend span").all_text_contents() == ["eager", "inductor"]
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
    page = show(merge([run([row("add", 1, x), row("mul", 1, y)], day)._to_result() for day, (x, y) in days.items()]))
    assert card(page, "What changed").locator(".item .code").all_text_contents() == ["mul(T([1]))"] * 2
    assert card(page, "What changed").locator(".number").all_text_contents() == ["1.500×"] * 2
    assert card(page, "Slowest").locator(".number").all_text_contents() == ["90.0 µs", "30.0 µs"]
    over_time = card(page, "Over time")
    assert over_time.locator("option").all_text_contents() == ["mul(T([1]))", "add(T([1]))"]
    assert over_time.locator(".points").first.get_attribute("d").count("M") == 3


def test_labels_stay_text(show):
    rows = [row(HOSTILE, size, 5, name, flags=[HOSTILE]) for size, name in ((1, HOSTILE), (2, "__proto__"))]
    rows.append(row("a\u202e\ud800", 1, 1, command="opperf run\nrm x", count=None, backward={"op_us": float("nan")}))
    result = merge([run(rows, day, HOSTILE)._to_result() for day in (1, 2)])
    result.notes = [HOSTILE]
    page = show(result)
    page.locator("tr.row").first.click()
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert cases(page)[0] == f"{HOSTILE}(T([1]))" and page.locator(".warning").text_content() == HOSTILE
    assert page.locator("tr.row button").last.get_attribute("title") == "opperf run\\u000arm x"


def test_twenty_thousand_rows_make_a_small_document(show):
    page = show(run([row(f"op{number % 500}", number + 1, number + 1) for number in range(20_000)]))
    assert page.locator("#count").text_content() == "1 to 50 of 20,000"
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


@pytest.mark.parametrize(
    "path", [one for one in SAVED if one.stem in ("run", "ab", "parse")], ids=lambda path: path.stem
)
def test_the_table_has_the_cells_of_the_text(show, path):
    result = load_result(path)
    tables = [part for part in views.document(result).parts if isinstance(part, Table)]
    page = show(result)
    headings = page.locator("#rows th").all_text_contents()
    lines = [
        dict(zip(headings, one.locator("td").all_text_contents(), strict=True)) for one in page.locator("tr.row").all()
    ]
    first = dict(zip(tables[0].headings, tables[0].cells[0], strict=True))
    assert any(first.items() <= line.items() for line in lines)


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
    try:
        page = show(run([row("a_rather_long_operator", 1000 + n, n + 1) for n in range(3)]))
        page.locator("tr.row > td").first.click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert all(one.bounding_box()["x"] + one.bounding_box()["width"] <= 390 for one in page.locator("dd").all())
        assert card(page, "Slowest").locator(".code").first.bounding_box()["width"] > 200
    finally:
        tab.set_viewport_size({"width": 1280, "height": 720})


def test_what_a_chart_leaves_out_is_said(show):
    before = [*(row(f"op{n}", 1, 400) for n in range(11)), row("breaks", 1, 1), row("gone", 1, 1, status="error")]
    after = [*(row(f"op{n}", 1, 1) for n in range(11)), row("breaks", 1, 1, status="crashed"), row("op0", 2, 1)]
    page = show(merge([run(before, 1)._to_result(), run(after, 2)._to_result()]))
    changed = card(page, "What changed")
    assert "10 of 22" in changed.text_content() and "Began to fail: breaks(T([1]))." in changed.text_content()
    assert changed.locator(".number").first.text_content() == "0.0025×"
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


def test_the_gaps_of_a_search_are_those_of_its_table():
    result = load_result(SAVED[0].with_stem("minimize"))
    drawn = [point[1] for one in comparisons.search(result).charts[0].drawings[""].series for point in one.points]
    assert {one.gap_us / one.copies for one in result.survey} <= {*drawn}


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_every_kind_has_a_page(show, path):
    result = load_result(path)
    page = show(result)
    assert page.locator("tr.row").count() == min(len(views.records(result)), 50)
    assert page.locator(".charts > section").count() > 0 or result.kind in ("list", "range")
    assert "NaN" not in page.locator("#page").inner_html() and "undefined" not in page.locator("#page").inner_text()


def test_a_history_draws_its_step_and_names_the_runs(show):
    runs = [run([row("add", 10, 10 if day < 5 else 15)], day) for day in range(1, 9)]
    for number, one in enumerate(runs):
        one.header["label"] = f"night {number}" if number != 4 else HOSTILE
    page = show(History(files=runs).execute())
    steps = card(page, "Steps")
    assert steps.locator("path.line").count() == 1 and f"first changed: {HOSTILE}" in steps.inner_text()
    assert cases(page) == ["slower"] * 2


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
