import pytest

from benchmark.base.errors import UsageError
from benchmark.calls.case_files import read_cases


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "cases.txt").write_text(text, encoding)
    return [(str(call), count) for call, count in read_cases(tmp_path / "cases.txt", **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_counts_and_comments_are_optional_and_equal_calls_add_up(tmp_path, encoding):
    text = "# layers\r\n\r\nrelu(T([4]))\n12 pad(T([4]), [1, 1], mode='#')  # why\nrelu( T([4]) ) 3\n2x tanh(T([]))"
    expected = [("relu(T([4]))", 4), ("pad(T([4]), [1, 1], mode='#')", 12), ("tanh(T([]))", 2)]
    assert read(tmp_path, text, encoding) == expected


def test_an_input_log_becomes_calls_on_the_runs_device(tmp_path):
    text = """Operator: aten.sum.SymInt
cnt: 2, ((T([8, 4], f16, stride=(1, 8)), [0], True), {})
Operator: aten.new_zeros.default
cnt: 1, ((T([2], f16), [3]), {'dtype': torch.float16, 'layout': torch.strided, 'device': 'cuda'})
Operator: aten.zeros.default
cnt: 5, (([3],), {'device': device(type='cuda', index=0)})
"""
    assert read(tmp_path, text, device="mps") == [
        ("aten.sum.dim_IntList(T([8, 4], f16, stride=(1, 8)), [0], True)", 2),
        ("aten.new_zeros.default(T([2], f16), [3], dtype=f16, layout=strided)", 1),
        ("aten.zeros.default([3], device='mps')", 5),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("relu(T([4]))\nrelu(T([4])", r"cases.txt:2: cannot read the call"),
        ("0 relu(T([4]))", r"cases.txt:1: a count"),
        ("cnt: 1, ((), {})", r"cases.txt:1: .*Operator:"),
        ("Operator: aten.relu.default\ncnt: 1, (T([4]),)", r"cases.txt:2: cannot read the logged call"),
        ("Operator: aten.relu.default\ncnt: 1, (([x for x in y],), {})", r"cases.txt:2: unknown name 'y'"),
        ("# nothing\n", r"cases.txt: it holds no calls"),
    ],
)
def test_errors_name_the_file_and_the_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(("device", "saved"), [("cpu", "f16"), ("cuda", "f32")])
def test_a_norms_saved_statistics_get_the_dtype_that_the_device_takes(tmp_path, device, saved):
    arguments = "T([4, 8], f16), T([4, 8], f16), [8], T([4, 1], {0}), T([4, 1], {0}), T([8], f16), None, [True]"
    name = "aten.native_layer_norm_backward.default"
    text = f"Operator: {name}\ncnt: 1, (({arguments.format('f32')}), {{}})"
    assert read(tmp_path, text, device=device) == [(f"{name}({arguments.format(saved)})", 1)]
