"""loaderbench scale: what the measured loaders would deliver on many ranks."""

import argparse
import logging
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.errors import UsageError
from loaderbench.ranks.barrier import BARRIERS, Barrier
from loaderbench.scale.replay import Cluster

if TYPE_CHECKING:
    from loaderbench.scale.projection import Question

log = logging.getLogger(__name__)

_MOST_RANKS = 100_000


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    folder = arguments.results.expanduser()
    if not folder.is_dir():
        raise UsageError(f"{folder} is no folder: give the one that a run wrote, which has the batch times.")
    return _scale(folder, _question(arguments), arguments.prefetch, arguments.sample_kb)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="loaderbench scale",
        description="Replay the batch times of one-rank, model=none trials on many ranks, under each barrier. "
        "Writes scale.csv into the folder, and adds figures to its report.",
    )

    def option(name: str, metavar: str, parse: Callable[[str], object], default: object, text: str) -> None:
        shown = "" if default is None else " (default: %(default)s)"
        parser.add_argument(name, metavar=metavar, type=parse, default=default, help=text + shown)

    whole, share, positive = _number(int, 0, 10**9), _number(float, 0, 1), _number(float, 1e-3)
    parser.add_argument("results", type=Path, metavar="RESULTS", help="a result folder")
    option("--ranks", "N,…", _listed(_number(int, 1, _MOST_RANKS)), "8,64,1000", "the sizes of the cluster")
    option("--barriers", "NAME,…", _listed(str.lower), ",".join(BARRIERS), "the first one ranks the loaders")
    option("--step-ms", "MS", _number(float, 0), 0.0, "the model's time for a batch")
    option("--staleness", "S", whole, 4, "how many steps a peer may be behind, under ssp and pssp")
    option("--sample", "BETA", whole, 10, "how many peers a rank looks at, under pbsp and pssp")
    option("--prefetch", "BATCHES", _number(int, 0, 10**4), None, "the queue's depth, in place of the library's own")
    option("--stragglers", "SHARE", share, 0.0, "the share of the ranks whose step is slower")
    option("--slowdown", "FACTOR", _number(float, 1), 2.0, "how many times slower")
    option("--tail", "INDEX", _number(float, 1.01), None, "a batch takes over f times its time with chance f^-INDEX")
    option("--churn", "CHANCE", share, 0.0, "the chance that a rank leaves after a step")
    option("--away-s", "SECONDS", _number(float, 0), 10.0, "the mean time until another joins, level with the slowest")
    option("--storage-mbps", "MBIT", positive, None, "a storage bandwidth that all ranks share, in Mbit/s")
    option("--sample-kb", "KB", positive, None, "a stored sample's size, in place of the measured one")
    option("--learning-rate", "RATE", positive, 0.5, "of the SGD experiment; BSP diverges at about 2")
    option("--steps", "N", _number(int, 10, 10**9), None, "steps a rank (default: 200, and more on few ranks)")
    option("--seed", "N", whole, 0, "of the replay")
    return parser


def _number(kind: Callable[[str], float], least: float, most: float = 1e9) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {least:g} to {most:,.0f}")
        return value

    return parse


def _listed(parse: Callable[[str], object]) -> Callable[[str], list[object]]:
    return lambda text: list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))


def _question(arguments: argparse.Namespace) -> "Question":
    for name in arguments.barriers:
        Barrier.named(name)
    if arguments.stragglers and not arguments.step_ms:
        raise UsageError("A straggler is a rank whose step is slower, and there is no step: set --step-ms.")
    from loaderbench.scale.projection import Question  # late, so that --help answers at once

    given = vars(arguments) | {"ranks": max(arguments.ranks)}
    cluster = Cluster(**{field.name: given[field.name] for field in fields(Cluster)})
    given |= {"ranks": sorted(arguments.ranks), "cluster": cluster}
    return Question(**{field.name: given[field.name] for field in fields(Question)})


def _scale(folder: Path, question: "Question", prefetch: int | None, sample_kb: float | None) -> int:
    from loaderbench.report.overview import Overview
    from loaderbench.report.page import publish
    from loaderbench.report.terminal import show
    from loaderbench.results.load import read_results
    from loaderbench.scale import output
    from loaderbench.scale.projection import close_up, measured_loaders, project_all

    results = read_results([folder])
    loaders = measured_loaders(results, prefetch, sample_kb)
    if question.cluster.storage_mbps and (unsized := [each.name for each in loaders if not each.feed.sample_bytes]):
        raise UsageError(f"--storage-mbps needs the size of a sample, unknown for {unsized[0]}: set --sample-kb.")
    table = project_all(loaders, question)
    loaders.sort(key=lambda each: -table[each, question.barriers[0], question.cluster.ranks].samples_per_s)
    show("\n".join(output.terminal_table(table, loaders, question)) + "\n")
    for caution in output.cautions(loaders, question):
        log.warning("%s", caution)
    try:
        output.save_sheet(folder / "scale.csv", table, question)
        output.add_to_report(folder, results, table, loaders, close_up(loaders[0], question), question)
    except OSError as error:
        raise UsageError(f"Cannot write into {folder} ({error.strerror}): work on a copy of it.") from None
    show(f"Table:  {folder / 'scale.csv'}\nReport: {publish(Overview.of(results), folder)}")
    return 0
