from benchmark import nd_operations
from benchmark.calls.parser import parse_call
from benchmark.calls.worker.resolve import domains

nd_operations._load_all()


def test_a_named_tensor_bounds_an_index_as_a_plain_one_does():
    plain, named = (domains(parse_call(f"gather({x}T([4, 4]), 1, T([4, 4], i64))")) for x in ("", "x := "))
    assert named == plain == [None, (0, 4)]
