import re

import pytest

from benchmark import parse
from benchmark.base.errors import UsageError

from .traces import SAMPLES, cells, cells_of

F, B = "forward", "backward"
HEADINGS = "Name|Self CPU %|Self CPU|CPU total %|CPU total|CPU time avg|Self CUDA|CUDA total|CPU Mem|# of Calls"
ROWS = """\
ProfilerStep*|10.00%|1.000ms|100.00%|10.000ms|10.000ms|0.000us|90.000us|0 b|1
ProfilerStep*|0.00%|0.000us|0.00%|0.000us|0.000us|9.000ms|9.000ms|0 b|1
aten::conv2d|0.10%|10.000us|40.00%|4.000ms|2.000ms|0.000us|50.000us|1.50 Mb|2
aten::convolution|0.90%|90.000us|39.90%|3.990ms|1.995ms|0.000us|50.000us|1.50 Mb|2
aten::cudnn_convolution|30.00%|3.000ms|39.00%|3.900ms|1.950ms|50.000us|50.000us|-40.00 Kb|2
cudaLaunchKernel|9.00%|900.000us|9.00%|900.000us|300.000us|0.000us|0.000us|0 b|3
void conv<float, 1024, 5>(int, float const*, fl...|0.00%|0.000us|0.00%|0.000us|0.000us|50.000us|50.000us|0 b|2
autograd::engine::evaluate_function: ConvolutionBack...|5.00%|500.000us|30.00%|3.000ms|1.500ms|0.000us|40.000us|0 b|2
ConvolutionBackward0|1.00%|100.000us|24.00%|2.400ms|1.200ms|0.000us|40.000us|0 b|2
aten::convolution_backward|23.00%|2.300ms|23.00%|2.300ms|1.150ms|40.000us|40.000us|0 b|2
aten::relu_|0.00%|0.000us|0.00%|0.000us|0.000us|0.000us|0.000us|0 b|4"""
CLEAN = {("conv2d", F): (2, 3100), ("conv2d", B): (2, 2400), ("relu_", F): (4, 0), ("(unattributed)", F): (None, 4500)}


def table(headings=HEADINGS, rows=ROWS, footer="Self CPU time total: 10.000ms\nSelf CUDA time total: 90.000us\n"):
    def line(text):
        return "".join(cell.rjust(12 if place else 55) + "  " for place, cell in enumerate(text.split("|"))) + "\n"

    rule = line("|".join(["-" * 55] + ["-" * 12] * headings.count("|")))
    return rule + line(headings) + rule + "".join(map(line, rows.splitlines())) + rule + footer


def test_own_times_are_gathered_by_operator_and_add_up_to_the_footer():
    result = parse(table())
    assert cells_of(result) == CLEAN
    assert result.header["totals"] == {"cpu_us": 10_000, "device_us": 90}
    assert cells_of(result, "device_us")["conv2d", F] == (2, 50)
    assert "no nesting" in result.header["notes"][0]


def test_inclusive_times_are_those_that_the_trace_would_give():
    inclusive = cells(table(), "inclusive_cpu_us")
    assert (inclusive["conv2d", F], inclusive["conv2d", B]) == ((2, 4000), (2, 2500))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: re.sub(r"\d+\.\d+ms", "\x1b[31m\\g<0>\x1b[0m", text),
        lambda text: f"It took 3.5ms, 20% of 17.5ms:\n\n```text\n{text}```\n\nName CPU is 5.000us 3.000us\n",
        lambda text: "".join(f"2025-01-02 10:00:{n},1 [INFO] a.py:7] {s}\n" for n, s in enumerate(text.split("\n"))),
        lambda text: "INFO:root:" + text,
        lambda text: re.sub(r"(?m)^", "> ", text),
        lambda text: re.sub(" +", " ", text),
        lambda text: re.sub("  +", "\t", text),
        lambda text: re.sub("(?m)  +|^ *", " | ", text),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("CUDA", "XPU"),
        lambda text: text + text,
    ],
    ids="utf-16 colour fenced logged logged-once quoted squeezed tabs markdown spaced xpu twice".split(),  # noqa: SIM905
)
def test_a_table_reads_the_same_however_it_was_pasted(change):
    result = parse(change(table()))
    assert (cells_of(result), result.header["warnings"]) == (CLEAN, [])


def test_old_headings_and_bare_names_are_read_and_repeated_names_are_added():
    headings = "Name|Self CPU total %|Self CPU total|CPU total %|CPU total|CPU time avg|Number of Calls|Input Shapes"
    rows = """\
model_inference|1.00%|1.000ms|99.00%|2.000s|2.000s|1|[]
mul|NaN|1.500s|75.00%|1.500s|1.500s|1|[[2, 3], []]
mul|1.00%|2.000us|1.00%|2.000us|1.000us|2|[[7], [7]]
MulBackward0|1.00%|5.000us|1.00%|5.000us|5.000us|1|[[7]]"""
    text = table(headings, rows, "")
    assert cells(text) == {("mul", F): (3, 1_500_002), ("mul", B): (1, 5), ("(unattributed)", F): (None, 1000)}
    assert cells(text, by="shape")["mul", "[7], [7]", F] == (2, 2)


def test_the_first_profilers_table_has_only_inclusive_times_and_says_so():
    result = parse(
        table("Name|CPU time|CUDA time|Calls|CPU total|CUDA total", "tanh|2.000us|0.000us|3|6.000us|0.000us", "")
    )
    assert cells_of(result) == {("tanh", F): (3, 6)}
    assert "no self cpu times" in result.header["notes"][-1]


def test_a_part_that_also_ran_by_itself_keeps_its_own_row():
    headings = "Name|Self CPU|CPU total|# of Calls"
    text = table(headings, "aten::linear|1.000us|10.000us|1\naten::addmm|{}|{}|{}", "")
    assert set(cells(text.format("9.000us", "9.000us", 1))) == {("linear", F)}
    assert cells(text.format("90.000us", "90.000us", 10))["addmm", F] == (10, 90)


def test_of_several_tables_the_first_is_read_unless_another_is_chosen():
    text = table() + "\nAfter the change:\n" + table(rows=ROWS.splitlines()[-1].replace("relu_", "gelu"))
    assert cells(text) == CLEAN
    assert "2 tables" in parse(text).header["warnings"][0]
    assert ("gelu", F) in cells(text, table=2)
    with pytest.raises(UsageError, match="no table 3"):
        parse(text, table=3)


def test_a_damaged_row_is_reported():
    assert parse(table().replace("3.990ms", "3.9")).header["warnings"][0].startswith("1 row")


@pytest.mark.parametrize("options", [{"by": "kernel"}, {"by": "shape"}, {"save_cases": "cases.txt"}])
def test_what_a_table_cannot_give_is_refused(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"trace|group_by_input_shape"):
        parse(table(), **options)


ON_CPU = "Name|Self CPU|CPU total|# of Calls"
ON_DEVICE = "Name|Self CPU|CPU total|Self CUDA|CUDA total|# of Calls"


def short(rows, headings=ON_CPU, footer=""):
    """Times in the rows are bare numbers of µs."""
    return table(headings, re.sub(r"(?<=\|)\d+(?=\|)", r"\g<0>.000us", "\n".join(rows)), footer)


def test_a_librarys_names_join_their_operator():
    found = cells(SAMPLES / "table_lstm_split.txt", "device_us", op="lstm")
    assert found == {("lstm", F): (2, 4000), ("lstm", B): (2, 6000)}


def test_a_library_that_runs_once_a_layer_adds_no_calls():
    rows = ["aten::lstm|1|9|2", "aten::mkldnn_rnn_layer|8|8|6"]
    rows += ["MkldnnRnnLayerBackward0|1|21|6", "aten::mkldnn_rnn_layer_backward|20|20|6"]
    assert cells(short(rows)) == {("lstm", F): (2, 9), ("lstm", B): (2, 21)}


def test_a_part_of_two_operators_is_said_to_be_so():
    result = parse(short(["aten::lstm|1|5|1", "aten::gru|1|5|1", "aten::_cudnn_rnn|8|8|2"]))
    assert cells_of(result)["rnn", F] == (2, 8)
    assert "time of lstm or gru" in result.header["warnings"][0]


def test_inclusive_times_are_not_added_up(tmp_path):
    result = parse(SAMPLES / "table_no_self.txt", output=tmp_path / "rows.md")
    assert result.header["totals"]["cpu_us"] == 10_000
    assert [(row["op"], row["cpu_share"]) for row in result.rows] == [("linear", None), ("copy_", None)]
    assert "14.0" not in (tmp_path / "rows.md").read_text()
    assert parse(short(["aten::mm|5|1"], "Name|CPU total|# of Calls")).header["totals"]["cpu_us"] is None


def test_an_old_footer_of_inclusive_device_times_is_no_total():
    headings = "Name|Self CPU total|CPU total|CUDA total|Number of Calls"
    text = short(["relu_|1|3|9|1", "threshold_|2|2|8|1"], headings, "CUDA time total: 17.000us\n")
    assert parse(text).header["totals"] == {"cpu_us": 3, "device_us": None}


def test_a_cut_name_that_is_all_of_a_nodes_time_is_its_gradient():
    assert cells(SAMPLES / "table_cut_backward.txt") == {("conv2d", F): (1, 1000), ("conv2d", B): (1, 5000)}
    rows = ["aten::conv2d|1|10|1", "aten::convolution...|9|9|1", "ConvolutionBackwa...|1|51|1"]
    assert cells(short([*rows, "aten::convolution...|50|50|1"])) == {("conv2d", F): (1, 10), ("conv2d", B): (1, 51)}


@pytest.mark.parametrize("name", ["aten::convolution...", "aten::native_ba...", "mylib::long_na...", "triton_poi_f..."])
def test_a_cut_name_in_doubt_keeps_its_dots_and_is_warned_of(name):
    result = parse(short(["aten::conv2d|1|10|1", f"{name}|9|9|1"]))
    assert cells_of(result) == {("conv2d", F): (1, 1), (name, F): (1, 9)}
    assert "ambiguous" in result.header["warnings"][0]


def test_an_engines_cut_line_joins_only_the_node_that_ran_as_often():
    engine = "autograd::engine::evaluate_function: torch::autograd..."
    rows = ["torch::autograd::Accumu...|4|4|8", f"{engine}|1|6|8", f"{engine}|1|900|2"]
    assert cells(short(rows), "inclusive_cpu_us")["(gradient accumulation)", B] == (8, 5)


def test_a_bare_name_that_launched_kernels_is_an_operator():
    found = cells(SAMPLES / "table_serving.txt", "device_us")
    assert found["MyRotary", F] == (10, 1000)
    assert ("(unattributed)", F) not in found


def test_a_bare_name_that_may_be_a_label_is_named_and_joins_no_operator():
    result = parse(short(["linear|50|60|1", "aten::linear|10|10|4"]))
    assert cells_of(result) == {("linear", F): (4, 10), ("(unattributed)", F): (None, 50)}
    assert "labels or operators (linear)" in result.header["notes"][-1]


def test_a_tables_waits_are_no_device_time():
    rows = ["aten::mm|1|1|10|10|1", "gemm|0|0|10|10|1", "Stream Sync|0|0|90|90|1"]
    assert parse(short(rows, ON_DEVICE, "Self CUDA time total: 100.000us\n")).header["totals"]["device_us"] == 10


def test_a_table_with_launches_and_no_device_time_says_so():
    notes = parse(short(["aten::mm|1|3|1", "cudaLaunchKernel|2|2|1"])).header["notes"]
    assert "Device time is missing" in notes[-1]


def test_rows_that_exceed_the_footer_are_warned_of():
    result = parse(short(["aten::mm|9|9|1", "aten::mm|8|8|1"], footer="Self CPU time total: 9.000us\n"))
    assert "more than the table's total" in result.header["warnings"][0]


@pytest.mark.parametrize("sample", ["table_ranks_chunks.txt", "table_ranks_alternating.txt"])
@pytest.mark.parametrize(
    "prefix",
    [
        lambda rank, line: f"[rank{rank}]:",
        lambda rank, line: f"{rank}: ",
        lambda rank, line: f"[1,{rank}]<stdout>:",
        lambda rank, line: f"10.0.0.{rank}: ",
        lambda rank, line: f"trainer-{rank}  | ",
        lambda rank, line: f"2025-01-02 10:00:{line // 3:02},{line:03} INFO [node {rank}] ",
        lambda rank, line: f"{line} (Worker pid=7{rank}) ",
        lambda rank, line: "(Worker pid=7) " if rank else "",
    ],
    ids="torchrun slurm mpi pdsh compose logged numbered driver".split(),  # noqa: SIM905
)
def test_each_ranks_table_is_read_by_itself(sample, prefix):
    lines = enumerate((SAMPLES / sample).read_text().splitlines(keepends=True))
    text = "".join(prefix(int(line[5]), number) + line.partition(":")[2] for number, line in lines)
    for number, scale in ((1, 1000), (2, 10_000)):
        result = parse(text, table=number)
        assert cells_of(result) == {(op, F): (1, n * scale) for n, op in enumerate(["mm", "add", "mul"], 1)}
        assert result.header["warnings"] == []


def test_the_warning_says_whose_table_was_read():
    assert "that of [rank0]" in parse(SAMPLES / "table_ranks_chunks.txt").header["warnings"][0]


def test_a_clock_in_the_prefix_is_no_rank():
    lines = (table() + table()).splitlines(keepends=True)
    assert cells("".join(f"[{int(number > 5)}s] {line}" for number, line in enumerate(lines))) == CLEAN


@pytest.mark.parametrize("sample", ["table_ranks_chunks.txt", "table_ranks_alternating.txt"])
@pytest.mark.parametrize("number", [1, 2])
def test_mixed_tables_without_prefixes_are_refused(sample, number):
    with pytest.raises(UsageError, match="several tables are mixed"):
        parse(re.sub(r"\[rank\d]:", "", (SAMPLES / sample).read_text()), table=number)
