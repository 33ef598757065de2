"""Files that a release has saved open whole in every later one. The fixtures are never regenerated."""

import csv
import json
import tomllib
from pathlib import Path

import pytest

import benchmark

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
SAVED_RUN = FIXTURES / "run.json"
COLUMNS = tomllib.loads((FIXTURES.parent / "csv-columns-0.1.0.toml").read_text())
KINDS = ["run", "list", "parse", "ab", "compare", "overhead", "model", "range", "minimize"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_result_opens_whole_and_renders(opperf, kind):
    path = FIXTURES / f"{kind}.json"
    assert opperf("report", path, "-o", "a.json", "-o", "a.md", "-o", "a.csv", "-o", "a.html")[0] == 0
    saved = json.loads(path.read_text())
    assert saved["kind"] == kind
    assert json.loads(Path("a.json").read_text()) == saved
    assert len(Path("a.csv").read_text().splitlines()) > len(saved["rows"]) > 0


@pytest.mark.parametrize("kind", ["run", "parse", "overhead", "model"])
def test_a_saved_result_can_be_a_baseline(opperf, kind):
    path = FIXTURES / f"{kind}.json"
    status, out, _ = opperf("compare", path, path, "-f", "json")
    assert status == 0
    assert {row["ratio"] for row in json.loads(out)["rows"]} - {None} == {1}


def test_a_loaded_result_holds_what_was_saved():
    results = benchmark.load(SAVED_RUN)
    assert isinstance(results, benchmark.Results)
    assert {"_repr_html_", "environments", "header", "kind", "rows", "save", "to_frame"} <= set(dir(results))
    saved = json.loads(SAVED_RUN.read_text())
    assert (results.kind, results.environments, results.rows) == ("run", saved["environments"], saved["rows"])


@pytest.mark.parametrize("name", ["text", "md", "csv", "json", "html", "gbench", "opperf"])
def test_an_output_format_is_still_written(opperf, name):
    status, out, _ = opperf("report", SAVED_RUN, "-f", name)
    assert status == 0
    assert json.loads(SAVED_RUN.read_text())["rows"][0]["op"] in out


@pytest.mark.parametrize(("extension", "name"), [("txt", "text"), ("markdown", "md"), ("htm", "html")])
def test_a_files_extension_chooses_its_format(opperf, extension, name):
    assert opperf("report", SAVED_RUN, "-o", f"a.{extension}")[0] == 0
    assert opperf("report", SAVED_RUN, "-o", "b", "-f", name)[0] == 0
    assert Path(f"a.{extension}").read_text() == Path("b").read_text()


@pytest.mark.parametrize("kind", COLUMNS)
def test_csv_keeps_its_columns_in_their_order(opperf, kind):
    released = COLUMNS[kind].split()
    _, out, _ = opperf("report", FIXTURES / f"{kind}.json", "-f", "csv")
    assert [column for column in next(csv.reader(out.splitlines())) if column in released] == released
