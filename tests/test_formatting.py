import pytest

from loaderbench import formatting
from loaderbench.results.statistics import Interval


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        ("amount", (1234.5678,), "1,235"),
        ("amount", (99.96,), "100"),
        ("amount", (0.01234,), "0.012"),
        ("amount", (None,), ""),
        ("byte_size", (512,), "0.5 kB"),
        ("byte_size", (999_999,), "1.0 MB"),
        ("byte_size", (2.5e12,), "2.5 TB"),
        ("duration", (0.04,), "40 ms"),
        ("duration", (2.54,), "2.5 s"),
        ("duration", (9.96,), "10 s"),
        ("duration", (720,), "12 min"),
        ("duration", (5400,), "1.5 h"),
        ("percent", (0,), "0%"),
        ("percent", (0.042,), "4.2%"),
        ("percent", (0.42,), "42%"),
        ("percent_change", (0.87,), "−13%"),
        ("times", (Interval(1.25, 1.1, 1.42),), "1.25× (1.10–1.42)"),
        ("times", (Interval(12.34),), "12.3×"),
        ("bounds", (Interval(100, 95, 105),), "95.0–105"),
        ("counted", (1, "batch"), "1 batch"),
        ("counted", (1200, "batch"), "1,200 batches"),
        ("counted", (2, "epoch"), "2 epochs"),
        ("counted", (0, "class"), "0 classes"),
        ("counted", (2, "library"), "2 libraries"),
        ("counted", (2, "key"), "2 keys"),
        ("listed", (["a"],), "a"),
        ("listed", (list("abcdef"),), "a, b, c and 3 others"),
        ("listed_below", (["a", "b"], 1, 7), "\n  a\n  and 6 more"),
        ("as_typed", (None,), "null"),
        ("as_typed", (True,), "true"),
        ("as_typed", (4.0,), "4"),
        ("printable", ("a\x1b[2J\n",), "a?[2J\n"),
    ],
)
def test_formats(function, arguments, expected):
    assert getattr(formatting, function)(*arguments) == expected
