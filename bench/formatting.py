"""Numbers, sizes, times and lists, as every message, page and figure writes them. Standard library only."""

from collections.abc import Sequence
from typing import Protocol


class Estimate(Protocol):
    """A value with its interval, if it has one, such as `results.statistics.Interval`."""

    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float | None: ...
    @property
    def high(self) -> float | None: ...


def amount(value: float | None) -> str:
    """1,234 or 12.3 or 0.123: three significant digits at least, and never an exponent. None gives an empty cell."""
    if value is None:
        return ""
    decimals = 0 if value >= 99.95 or value == 0 else 1 if value >= 9.995 else 2 if value >= 0.9995 else 3
    return f"{value:,.{decimals}f}"


def byte_size(nbytes: float) -> str:
    """1.5 GB, in powers of 1,000."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if nbytes >= 0.99995 * scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"


def duration(seconds: float) -> str:
    """40 ms, 2.5 s, 45 s, 12 min or 1.5 h."""
    if seconds < 0.95:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 90:
        return f"{seconds:.{1 if seconds < 9.95 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def percent(share: float) -> str:
    """42%, or 4.2% for a small share."""
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"


def percent_change(ratio: float) -> str:
    """A ratio of 1.13 is +13%."""
    return "over +99,900%" if ratio > 1000 else f"{round(100 * (ratio - 1)):+,}%".replace("-", "−")


def factor(ratio: float) -> str:
    """1.25, to stand before ×."""
    return f"{ratio:.2f}" if 0.095 <= ratio < 10 else ">1000" if ratio > 1000 else amount(ratio)


def times(ratio: Estimate) -> str:
    """1.25× (1.10–1.42)"""
    if ratio.low is None or ratio.high is None:
        return f"{factor(ratio.value)}×"
    return f"{factor(ratio.value)}× ({factor(ratio.low)}–{factor(ratio.high)})"


def bounds(estimate: Estimate) -> str:
    """95.0–105, or nothing where there is no interval."""
    return "" if estimate.low is None else f"{amount(estimate.low)}–{amount(estimate.high)}"


def counted(count: int, noun: str) -> str:
    """1 batch, 1,200 batches, 2 libraries. Only for nouns with a regular plural."""
    if count == 1:
        return f"1 {noun}"
    if noun.endswith("y") and noun[-2] not in "aeou":
        return f"{count:,} {noun[:-1]}ies"
    return f"{count:,} {noun}{'es' if noun.endswith(('s', 'x', 'sh', 'tch')) else 's'}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """a, b, c and 5 others"""
    *head, last = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1:,} others"]
    return f"{', '.join(head)} and {last}" if head else last


def listed_below(lines: Sequence[str], most: int, total: int = 0) -> str:
    """Indented lines to follow a colon, ending in "and 5 more". `total` is the full count, if `lines` are a part."""
    total = total or len(lines)
    rest = [f"and {total - most:,} more"] if total > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *rest])


def as_typed(value: object) -> str:
    """A key's value as it is typed on the command line: true, null, 4."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def printable(text: str) -> str:
    """Replaces control characters, so that users' text cannot steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)
