from pathlib import Path

import benchmark
from benchmark.commands.minimize.minimizer import _named_in
from benchmark.commands.shared.ranges.format import Block, RangeRow
from benchmark.results.rows.records import as_json

SAVED = Path(__file__).parents[2] / "fixtures" / "format1" / "minimize.json"


def block(spans, gap_us, module):
    return Block(range=spans[0], copies=len(spans), spans=spans, module=module, a_us=10_000, b_us=10_000, gap_us=gap_us)


def test_minimize_says_how_much_of_the_blocks_losses_is_unexplained_and_where():
    blocks = [
        block([(0, 3)], -7000, "stem"),
        block([(4, 15)], 4000, "first"),
        block([(16, 25), (26, 35)], 6000, "rest"),
    ]
    findings = [
        RangeRow(range=(19, 19), copies=[(19, 19), (29, 29)], lost_us=3000),
        RangeRow(range=(15, 16), copies=[(15, 16)], lost_us=1000),
    ]
    for one in blocks:
        one.named_us = _named_in(one, findings)
    assert [one.named_us for one in blocks] == [0, 500, 3500]
    result = benchmark.load(SAVED)
    result.header["survey"] = as_json(blocks)
    text = " ".join(repr(result).split())
    assert "lose 10.0 ms. The ranges that were found account for 40% of that, and 6.00 ms is unexplained" in text
    assert "first 4.00 ms 500 µs 3.50 ms 16,25 rest 2 6.00 ms 3.50 ms 2.50 ms" in text
