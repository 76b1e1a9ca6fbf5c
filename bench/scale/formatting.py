"""A projection in words: its answer, what it assumes, and where to doubt it."""

from collections.abc import Iterator, Sequence

from loaderbench.formatting import amount, counted, percent
from loaderbench.report.table import tabulated
from loaderbench.results.grouping import group
from loaderbench.scale.projection import BATCHES_PER_RANK, Measured, Question, Table
from loaderbench.scale.replay import Cluster

LABELS = {"bsp": "BSP", "ssp": "SSP", "asp": "ASP", "pbsp": "pBSP", "pssp": "pSSP"}
MODEL = (
    "These are projections, not measurements. Each rank replays the batch times of a one-rank trial from a random "
    "place, through a prefetch queue. Every rank has as many cores as that trial had, and talk between ranks "
    "takes no time. Efficiency is speed over that of as many undisturbed ranks that never wait for each other."
)


def label(name: str, question: Question) -> str:
    barrier = question.barrier(name)
    knobs = [f"s = {barrier.staleness}"] * ("ssp" in name) + [f"β = {barrier.sample}"] * name.startswith("p")
    return LABELS[name] + (f" ({', '.join(knobs)})" if knobs else "")


def conditions(cluster: Cluster) -> str:
    return ", ".join(_conditions(cluster))


def _conditions(cluster: Cluster) -> Iterator[str]:
    yield f"a {cluster.step_ms:g} ms step" if cluster.step_ms else "no step"
    if cluster.stragglers:
        yield f"{100 * cluster.stragglers:g}% of the ranks (rounded) stepping {cluster.slowdown:g}× slower"
    if cluster.tail:
        yield f"batch times stretched by a Pareto tail of index {cluster.tail:g}"
    if cluster.churn:
        yield f"a rank leaving after {100 * cluster.churn:g}% of steps for about {cluster.away_s:g} s"
    if cluster.storage_mbps:
        yield f"{cluster.storage_mbps:,g} Mbit/s of storage for all ranks"


def answer(table: Table, measured: Measured, question: Question) -> str:
    ranks = question.cluster.ranks
    first, *others = ((LABELS[name], table[measured, name, ranks]) for name in question.barriers)
    rest = ", ".join(f"{name} {percent(projection.efficiency)}" for name, projection in others)
    return (
        f"On {counted(ranks, 'rank')} with {conditions(question.cluster)}, {measured.name} is projected to deliver "
        f"{amount(first[1].samples_per_s)} samples/s under {first[0]}, an efficiency of {percent(first[1].efficiency)}"
        + (f" ({rest})." if rest else ".")
    )


def short_trace(measured: Measured, ranks: int) -> str:
    return (
        f"Its trace of {len(measured.feed.trace):,} batches is too short for {counted(ranks, 'rank')}: with fewer than "
        f"{BATCHES_PER_RANK} batches a rank it misses the tail, so the projection is likely too good. "
        "Raise protocol.seconds or repeats."
    )


def cautions(loaders: Sequence[Measured], question: Question) -> Iterator[str]:
    """Each said once, however many loaders it is true of."""
    if short := [each for each in loaders if each.misses_the_tail(question.cluster.ranks)]:
        shortest = min(short, key=lambda each: len(each.feed.trace))
        ranks = min(ranks for ranks in question.ranks if shortest.misses_the_tail(ranks))
        more = f" Open marks and scale.csv show {counted(len(short) - 1, 'other')} like it." if short[1:] else ""
        yield f"{shortest.name}: {short_trace(shortest, ranks)}{more}"
    pairs = [(each, caution) for each in loaders for caution in each.cautions]
    for (each, caution), *more_pairs in group(pairs, lambda pair: pair[1].code).values():
        others = f" scale.csv shows {counted(len(more_pairs), 'other')} like it." if more_pairs else ""
        yield f"{each.name}: {caution.text}{others}"


def terminal_table(table: Table, loaders: Sequence[Measured], question: Question) -> Iterator[str]:
    yield f"Projected samples/s (and efficiency), with {conditions(question.cluster)}"
    for measured in loaders:
        yield f"\n{measured.name}; {measured.workload}; a queue of {measured.feed.depth}"
        rows = [["Ranks", *(LABELS[name] for name in question.barriers)]]
        for ranks in question.ranks:
            cells = (table[measured, name, ranks] for name in question.barriers)
            rows.append([f"{ranks:,}", *(f"{amount(p.samples_per_s)} ({percent(p.efficiency)})" for p in cells)])
        yield from (f"  {line}" for line in tabulated(rows, right=range(len(rows[0]))))
