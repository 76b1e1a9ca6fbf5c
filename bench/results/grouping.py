"""Which trials are repeats of each other, and which configurations do the same work and so may be ranked."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any, TypeVar

from loaderbench.results.columns import CONFIGURATION, FIRST_EPOCH, LATER_EPOCHS, TrialRow, own_unit, rate, unit_words
from loaderbench.results.speeds import Repeats, Speeds
from loaderbench.results.statistics import Interval, LogStats

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
ConfigKeys = Mapping[str, Any]

_OBSERVED = ("dataset_fingerprint", "loader_version", "timed_as")  # a trial that ended early may lack these
_REQUESTED = frozenset((*CONFIGURATION, "command", "machine_id"))
_SORTED_BY = (
    *("command", "machine_id", "dataset", "phase", "protocol", "storage", "network", "ranks", "filter", "model"),
    *("others", "loader", "loader_version", "workers", "batch_size", "decoder"),
)
SAME_PIXELS = ("normalize", "device_prefetch", "allocator")  # optimisations that keep the pixels, and so compete
PIXEL_OPTIMISATIONS = ("reduced_decode", "dataset.short_side")  # these change the pixels, and so the workload
OPTIMISATIONS = (*SAME_PIXELS, *PIXEL_OPTIMISATIONS)
LOADER = ("loader", "loader_version", "decoder", *SAME_PIXELS)
RANKS = ("ranks", "gpus")


@dataclass(frozen=True, eq=False)
class Configuration:
    """The repeats of one configuration: on one machine, with the same data, library version and way of timing."""

    keys: ConfigKeys
    trials: Sequence[TrialRow]
    long_run: TrialRow | None = None

    @property
    def loader(self) -> str:
        return str(self.keys["loader"])

    @property
    def unit(self) -> str:
        return unit_words(self.keys)

    @property
    def speed_column(self) -> str:
        return "units_per_s" if "unit" in self.keys else "samples_per_s"

    @cached_property
    def ok(self) -> list[TrialRow]:
        return [trial for trial in self.trials if trial["status"] == "ok"]

    @property
    def status(self) -> str:
        """`ok` only if every trial was."""
        return next((trial["status"] for trial in self.trials if trial["status"] != "ok"), "ok")

    @cached_property
    def speed(self) -> LogStats | None:
        """In the configuration's `unit`. For remote or cold data, that of the first epoch."""
        repeats = self.repeats()
        return repeats.sample if repeats else None

    @property
    def later_speed(self) -> LogStats | None:
        """The same for the epochs after the first, which a cache may have served."""
        repeats = self._repeats(lambda trial: rate(trial, LATER_EPOCHS))
        return repeats.sample if repeats else None

    @property
    def has_epochs_apart(self) -> bool:
        return any(FIRST_EPOCH in trial for trial in self.ok)

    @property
    def has_epochs_pooled(self) -> bool:
        """Some trial timed several epochs of remote data, and recorded only their joint speed."""
        is_remote = self.keys.get("storage", "local") != "local"
        is_several = self.keys.get("protocol.epochs", 1) != 1 and self.keys["command"] == "run"
        return is_remote and is_several and any(FIRST_EPOCH not in trial for trial in self.ok)

    @cached_property
    def speeds(self) -> Speeds | None:
        """The repeats with their rounds and their long run, as a ranking judges them."""
        measured = [trial for trial in self.ok if 0 < trial.get("samples_per_s", 0) < math.inf]
        return Speeds(measured, self.long_run) if self.speed else None

    def repeats(self, column: str | None = None) -> Repeats | None:
        """A column's values in the trials that measured it. Without a column, those that make up `speed`."""
        if not column and self.keys["command"] != "run":
            return None
        if not column and self.has_epochs_apart:
            return self._repeats(rate)
        return self._repeats(lambda trial: trial.get(column or self.speed_column, 0))

    def sample(self, column: str) -> LogStats | None:
        repeats = self.repeats(column)
        return repeats.sample if repeats else None

    def mean(self, column: str) -> float | None:
        values = [trial[column] for trial in self.ok if column in trial]
        return fmean(values) if values else None

    def per(self, amount: str, unit: str) -> float | None:
        """A ratio of sums over the trials that measured both."""
        both = [trial for trial in self.ok if amount in trial and trial.get(unit)]
        return float(sum(trial[amount] for trial in both) / sum(trial[unit] for trial in both)) if both else None

    @cached_property
    def workload(self) -> ConfigKeys:
        return workload_of(self.keys)

    def _repeats(self, figure: Callable[[TrialRow], float]) -> Repeats | None:
        measured = [trial for trial in self.ok if 0 < figure(trial) < math.inf]
        return Repeats(measured, list(map(figure, measured))) if measured else None


def workload_of(keys: ConfigKeys) -> ConfigKeys:
    """What must be equal for a fair ranking. With a model, the batch size changes the step's work, so it counts."""
    return without(keys, (*LOADER, "workers", *(["batch_size"] if keys.get("model", "none") == "none" else [])))


def changes_pixels(keys: ConfigKeys) -> bool:
    return any(key in keys for key in PIXEL_OPTIMISATIONS)


def configurations(rows: Iterable[TrialRow], long_runs: Iterable[TrialRow] = ()) -> list[Configuration]:
    """In an order that depends on their keys alone, not on the order in which the trials ran."""
    found, latest = [], {_long_run_key(row): row for row in long_runs}
    for trials in group(rows, _request_of).values():
        known = max(trials, key=lambda trial: (trial["status"] == "ok", sum(name in trial for name in _OBSERVED)))
        defaults = {name: known[name] for name in _OBSERVED if name in known}
        complete = [trial if trial["status"] == "ok" else defaults | dict(trial) for trial in trials]
        for repeats in group(complete, lambda trial: frozen(only(trial, _OBSERVED))).values():
            keys = only(repeats[0], _REQUESTED.union(_OBSERVED))
            keys |= {"unit": unit} if (unit := own_unit(known)) else {}  # so no two units are ever ranked together
            found.append(Configuration(keys, repeats, latest.get(_long_run_key(repeats[0]))))
    names = sorted({name for configuration in found for name in configuration.keys}, key=_precedence)
    return sorted(
        _judged_alike(found), key=lambda configuration: [order_of(configuration.keys.get(name)) for name in names]
    )


def group(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def only(keys: ConfigKeys, names: Iterable[str]) -> dict[str, Any]:
    """The named keys, each with its knobs."""
    return {key: keys[key] for key in _divided(tuple(keys), frozenset(names))[0]}


def without(keys: ConfigKeys, names: Iterable[str]) -> dict[str, Any]:
    return {key: keys[key] for key in _divided(tuple(keys), frozenset(names))[1]}


@lru_cache(maxsize=4096)  # thousands of trials have only a few sets of keys between them
def _divided(keys: tuple[str, ...], names: frozenset[str]) -> tuple[list[str], list[str]]:
    named = [key for key in keys if key in names or key.partition(".")[0] in names]
    return named, [key for key in keys if key not in named]


def frozen(keys: ConfigKeys) -> frozenset[tuple[str, Any]]:
    return frozenset(keys.items())


def order_of(value: object) -> tuple[int, float, str]:
    """Sorts values of any type: the absent, then the plain options, then numbers, then other text."""
    if value is None or value in ("none", "local", "direct", "train", "steady", "warm", "auto", "run"):
        return (0 if value is None else 1, 0, str(value))
    return (2, value, "") if isinstance(value, int | float) else (3, 0, str(value))


def _judged_alike(found: Sequence[Configuration]) -> list[Configuration]:
    """A workload is ranked by its first epochs only if all of its trials have recorded theirs."""
    pooled = {frozen(each.workload) for each in found if each.has_epochs_pooled}
    return [
        replace(each, trials=[without(trial, (FIRST_EPOCH, LATER_EPOCHS)) for trial in each.trials])
        if pooled and frozen(each.workload) in pooled
        else each
        for each in found
    ]


def _request_of(trial: TrialRow) -> Hashable:
    return trial.get("config_id"), frozen(only(trial, _REQUESTED))


def _long_run_key(row: TrialRow) -> Hashable:
    return tuple(
        row.get(name) for name in ("command", "config_id", "machine_id", "dataset_fingerprint", "loader_version")
    )


def _precedence(name: str) -> tuple[int, str]:
    head = name.partition(".")[0]
    return _SORTED_BY.index(head if head in _SORTED_BY else "others"), name


@dataclass(frozen=True)
class Axis:
    """A direction in which configurations are compared, such as from local to remote storage."""

    keys: tuple[str, ...]  # these and their knobs may differ
    is_base: Callable[[ConfigKeys], bool]


BY_RANKS = Axis(RANKS, lambda keys: keys.get("ranks") == 1)
BY_MODEL = Axis(("model",), lambda keys: keys.get("model") == "none")
BY_FILTER = Axis(("filter",), lambda keys: keys.get("filter") == "none")
BY_STORAGE = Axis(("storage", "network"), lambda keys: keys.get("storage") == "local")
BY_PADDING = Axis(
    ("bucketing", "dataset.packing", "dataset_fingerprint"),  # packing makes other rows of the same text
    lambda keys: not (keys.get("bucketing") or keys.get("dataset.packing")),
)
BY_PROTOCOL = Axis(("protocol", "timed_as"), lambda keys: keys.get("protocol") == "epochs")


@dataclass(frozen=True)
class Pair:
    """Two configurations that differ along one axis."""

    base: Configuration
    other: Configuration

    def ratio(self, column: str | None = None, choices: int = 1) -> Interval | None:
        """The other over the base, paired by round where they ran together. None if either lacks the figure.

        Quote it only if it `is_finding`, as `naming.change_in_words` does.

        Args:
            column: What is compared, by default the speed.
            choices: The interval holds for so many comparisons at once, such as all those in one figure.
        """
        other, base = self.other.repeats(column), self.base.repeats(column)
        return other.over(base, choices) if other and base else None


def pairs(found: Iterable[Configuration], axis: Axis) -> list[Pair]:
    """Each measured configuration with its base: one that differs from it only along the axis."""
    return [
        Pair(base, other)
        for alike in alike_but_for(found, axis.keys)
        for base in alike
        for other in alike
        if axis.is_base(base.keys) and not axis.is_base(other.keys)
    ]


def alike_but_for(found: Iterable[Configuration], keys: Sequence[str]) -> list[list[Configuration]]:
    measured = (configuration for configuration in found if configuration.speed)
    return list(group(measured, lambda configuration: frozen(without(configuration.keys, keys))).values())
