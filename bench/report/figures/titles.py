"""A figure's title, which states no more than the paired comparisons bear out, and its method in one line."""

from collections.abc import Mapping, Sequence

from loaderbench.formatting import counted, listed, percent_change
from loaderbench.results.grouping import Configuration, Pair
from loaderbench.results.naming import reach_in_words
from loaderbench.results.statistics import Interval, mean_ratio

_MOST_NAMED = 3  # series in a title


def finding(change: str, pairs: Mapping[str, Pair], choices: int, column: str = "", quantity: str = "speed") -> str:
    """What a change along an axis does, such as `Filtering lowers the speed of webdataset by 40%`.

    Args:
        change: The sentence's subject.
        pairs: Each series before and after the change, by its label.
        choices: The number of comparisons in the figure, for all of which the intervals must hold.
        column: What is compared, by default the speed.
        quantity: The same in words.
    """
    if not pairs:
        return f"{change}: no loader has a comparable result at both"
    each = {label: ratio for label, pair in pairs.items() if (ratio := pair.ratio(column, choices)) and ratio.high}
    if not each:
        return f"{change}: too few repeats to tell its effect on {quantity}"
    clear = {label: ratio for label, ratio in each.items() if ratio.is_finding}
    rest = [label for label in each if label not in clear]

    def average(labels: Sequence[str]) -> Interval:
        return mean_ratio([ratio for label in labels if (ratio := pairs[label].ratio(column))])

    # A change that moves all alike may show in their average, though it does not in each alone.
    verdicts = {ratio.verdict for ratio in clear.values()}
    if len(rest) > 1 and (of_rest := average(rest)).is_finding and verdicts <= {of_rest.verdict}:
        overall = average(list(each))
        if overall.is_finding and all((ratio.value > 1) == (overall.value > 1) for ratio in each.values()):
            return f"{change} {_verb(overall)} the {quantity} by {_size([overall])}, averaged over {_all(pairs, each)}"
    if not clear:
        return f"{change}: no effect on {quantity} could be told{_within(list(each.values()))}"
    clauses: list[str] = []
    for verdict in sorted(verdicts):
        moved = {label: ratio for label, ratio in clear.items() if ratio.verdict == verdict}
        ratios = list(moved.values())
        is_few = len(moved) == 1 or len(moved) <= min(_MOST_NAMED, len(pairs) - 1)
        who = listed(list(moved)) if is_few else _all(pairs, moved)
        clauses.append(f"{_verb(ratios[0])} {'that' if clauses else f'the {quantity}'} of {who} by {_size(ratios)}")
    title = f"{change} {' and '.join(clauses)}"
    if rest:
        others = rest[0] if len(rest) == 1 else "the others"
        title += f"; no effect on {others} could be told{_within([each[label] for label in rest])}"
    return title


def method(measured: Sequence[Configuration]) -> str:
    """Such as `Geometric means of 4 paired rounds, with 95% intervals.`"""
    fewest, most = (pick(len(each.ok) for each in measured) for pick in (min, max))
    if most == 1:
        return "One trial each, so there are no intervals."
    is_paired = all(trial.get("heat") for each in measured for trial in each.ok)
    repeats = counted(most, "paired round" if is_paired else "repeat")
    return f"Geometric means of {f'{fewest} to ' * (fewest < most)}{repeats}, with 95% intervals."


def span(texts: Sequence[str]) -> str:
    """`12–30` from figures in rising order, or `12` if the ends read alike."""
    return texts[0] if texts[0] == texts[-1] else f"{texts[0]}–{texts[-1]}"


def _verb(ratio: Interval) -> str:
    return "raises" if ratio.value > 1 else "lowers"


def _size(ratios: Sequence[Interval]) -> str:
    values = sorted((ratio.value for ratio in ratios), key=lambda value: abs(value - 1))
    return span([percent_change(value).replace("+", "").strip("−%") for value in values]) + "%"


def _all(pairs: Mapping[str, Pair], some: Mapping[str, Interval]) -> str:
    are_loaders = len({pair.base.loader for pair in pairs.values()}) == len(pairs)
    counts = counted(len(pairs), "loader" if are_loaders else "configuration")
    return f"all {counts}" if len(some) == len(pairs) else f"{len(some)} of {counts}"


def _within(ratios: Sequence[Interval]) -> str:
    return (
        ", as the repeats differ too much" if any(r.is_vague for r in ratios) else f", within {reach_in_words(ratios)}"
    )
