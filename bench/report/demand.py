"""What the loaders cost, and whether each storage keeps up with the demand, in sentences and tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from loaderbench.formatting import amount, bounds, listed, percent
from loaderbench.report.choice import Chooser, is_bound_below_demand
from loaderbench.report.ranking import Ranking, RankingEntry
from loaderbench.report.safety import without_empty_columns
from loaderbench.results.costs import Costs, demand_words
from loaderbench.results.grouping import BY_STORAGE, Configuration, Pair, frozen, group, only, pairs, without
from loaderbench.results.naming import ConfigNames, brings_own_data, change_in_words
from loaderbench.results.statistics import Interval

_BUSY = 0.8  # of the cores that it could use: a loader that keeps so many busy is not waiting for its storage
_FAR_SLOWER = 0.5
_MOSTLY_CACHED = 0.5
_MOST_ROWS = 60

KeepsUp = Literal["yes", "no", "CPU-bound", "inconclusive", ""]  # empty without a demand


@dataclass(frozen=True)
class StorageSpeed:
    """What one library delivered from one storage."""

    storage: str  # in words
    entry: RankingEntry
    from_local: Configuration | None  # the same configuration on local disk
    host_cores: int | None

    @property
    def costs(self) -> Costs:
        return Costs.of(self.entry.configuration)

    @property
    def is_remote(self) -> bool:
        return _is_remote(self.entry.configuration)

    @property
    def keeps_up(self) -> KeepsUp:
        """`CPU-bound` fell short, but without asking the storage for all that it might deliver."""
        if not self.costs.demand:
            return ""
        if self.costs.keeps_up is None:
            return "inconclusive"
        return "yes" if self.costs.keeps_up else "CPU-bound" if self._is_cpu_bound else "no"

    def against_local(self, choices: int = 1) -> Interval | None:
        """The interval holds for so many comparisons at once."""
        return Pair(self.from_local, self.entry.configuration).ratio(choices=choices) if self.from_local else None

    @property
    def is_cached(self) -> bool:
        """The page cache served it, so its speed says nothing of the disk."""
        configuration = self.entry.configuration
        if self.is_remote or configuration.keys.get("cache") != "warm" or brings_own_data(configuration.keys):
            return False
        share = configuration.mean("cached_share")
        return share is None or share > _MOSTLY_CACHED

    @property
    def _is_cpu_bound(self) -> bool:
        keys, busy = self.entry.configuration.keys, _busy_cores(self.entry.configuration)
        if self.is_cached:
            return True
        if self.from_local and (ratio := self.against_local()):
            local = _busy_cores(self.from_local)
            is_as_busy = bool(busy and local and busy >= _BUSY * local)
            is_slower = ratio.verdict == "slower" or ratio.value < _FAR_SLOWER  # noise must not blame the storage
            return (is_as_busy or not is_slower) and not Costs.of(self.from_local).keeps_up
        processes = max(keys.get("workers", 0), 1) * keys.get("ranks", 1)
        return bool(busy and busy >= _BUSY * min(processes, self.host_cores or math.inf))


@dataclass(frozen=True)
class StorageResult:
    """One storage, with every library's delivery from it."""

    ranking: Ranking
    deliveries: Sequence[StorageSpeed]
    chosen: StorageSpeed


def rankings_by_storage(ranked: Sequence[Ranking]) -> list[Ranking]:
    """The main workload on each storage, local disk first. If it was only read locally, another that was not."""
    measured = group(ranked, lambda ranking: frozen(without(ranking.workload, (*BY_STORAGE.keys, "timed_as"))))
    alike = next((each for each in measured.values() if any(map(is_remote, each))), ranked[:1])
    by_storage = group(alike, lambda ranking: frozen(only(ranking.workload, BY_STORAGE.keys)))
    return sorted((first for first, *_ in by_storage.values()), key=is_remote)


def is_remote(ranking: Ranking) -> bool:
    return _is_remote(ranking.entries[0].configuration)


def storage_of(configuration: Configuration, names: ConfigNames) -> str:
    storage = names.describe(only(configuration.keys, BY_STORAGE.keys))
    return storage if storage and not brings_own_data(configuration.keys) else "its own storage"


def storage_results(
    ranked: Sequence[Ranking], chooser: Chooser, preferred: str, cores: Mapping[str, int]
) -> list[StorageResult]:
    """`preferred` is the library that the decision takes, and `cores` are each machine's usable ones."""
    local = {pair.other: pair.base for pair in pairs(chooser.found, BY_STORAGE)}

    def delivery(entry: RankingEntry) -> StorageSpeed:
        own = entry.configuration
        return StorageSpeed(
            storage_of(own, chooser.names), entry, local.get(own), cores.get(own.keys.get("machine_id", ""))
        )

    results = []
    for ranking in rankings_by_storage(ranked):
        chosen = chooser.choose(ranking.candidates, preferred).entry
        results.append(StorageResult(ranking, list(map(delivery, ranking.entries)), delivery(chosen)))
    return results


def cost_sentence(costs: Costs, host_cores: int | None) -> str:
    host = f"; this host has {host_cores}" if host_cores else ""
    each, unit = _unit_of(costs)
    if not costs.cpu_ms:
        return "These trials did not record the CPU time of a sample: run them again with a new out= to have it."
    if costs.demand and (cores := costs.cores_per_accelerator):
        cost = f"Each accelerator needs {_estimate(cores, ' cores')} to load {demand_words(costs.demand)}{host}."
    else:
        per_core = _estimate(costs.cpu_ms.inverted().scaled(1000 * each), f" {unit}")
        cost = f"Each core loads {per_core}{host}."
    if not costs.bound:
        return cost
    limit = f"the training process allows about {amount(float(f'{each * costs.bound.value:.3g}'))} {unit} at most"
    too_few = ", which is less than the demand" * is_bound_below_demand(costs)
    return f"{cost} However many workers run, {limit}{too_few}."


def storage_sentence(chosen: Sequence[StorageSpeed], library: str, answer_first: bool) -> str:
    """What the storage must deliver, and what each did. A library is named where it is not `library`."""

    def delivered(one: StorageSpeed) -> str:
        speed, megabytes = one.costs.delivered, one.costs.delivered_mb_per_s
        whose = f" with {one.entry.name}" if one.entry.name != library or (answer_first and one.is_remote) else ""
        each, unit = _unit_of(one.costs)
        return _rates(each * speed.value if speed else None, megabytes.value if megabytes else None, unit) + whose

    def judged(one: StorageSpeed) -> str:
        share = one.costs.demand_share
        verdict = {"yes": "keeps up", "no": "does not keep up"}.get(one.keeps_up, "may or may not keep up")
        storage = one.storage + ", from the page cache," * one.is_cached
        if share:
            return f"{storage} {verdict}: it delivers {delivered(one)}, {percent(share.value)} of the demand."
        ratio = one.against_local()
        change = f" (against local disk: {change_in_words(ratio)})" if ratio else ""
        return f"{storage} delivers {delivered(one)}{change}."

    ordered = sorted(chosen, key=lambda one: not one.is_remote)
    sentences = [judged(one) for one in ordered if one.keeps_up != "CPU-bound"]
    if untested := [f"{one.storage} gave {delivered(one)}" for one in ordered if one.keeps_up == "CPU-bound"]:
        upshot = (
            "but the loader's CPU was the limit: it takes more workers and cores to show whether the storage keeps up"
        )
        is_first = ordered[0].keeps_up == "CPU-bound"
        sentences.insert(0 if is_first else len(sentences), f"{listed(untested)}, {upshot}.")
    costs = ordered[0].costs
    if costs.demand:
        need = f"Storage must deliver {_rates(costs.demand.samples_per_s, costs.needed_mb_per_s)} for each accelerator."
        sentences.insert(len(sentences) if answer_first else 0, need)
    else:
        sentences.append(
            "To see whether that keeps up, set demand= to the samples that one accelerator takes a second."
        )
    return " ".join(sentence[0].upper() + sentence[1:] for sentence in sentences)


def costs_table(ranking: Ranking) -> list[list[str]]:
    """The headings and a row for each entry. No rows if the trials did not record their CPU time."""
    rows = []
    for entry in ranking.entries[:_MOST_ROWS]:
        costs = Costs.of(entry.configuration)
        each, unit = _unit_of(costs)
        figures = (costs.cores_per_accelerator, costs.cpu_ms, costs.bound and costs.bound.scaled(each))
        rows.append([ranking.called(entry), *(_estimate(figure) if figure else "" for figure in figures)])
    table = without_empty_columns(["Loader", "Cores per accelerator", "CPU (ms a sample)", f"Bound ({unit})"], rows)
    return table if table[0][1:] else []


def storage_table(deliveries: Sequence[StorageSpeed]) -> list[list[str]]:
    """The headings and a row for each storage and library. No rows for local disk alone, without a demand."""
    if not any(one.is_remote or one.costs.demand for one in deliveries):
        return []
    rows, names = [], group(deliveries, lambda one: (one.storage, one.entry.name))
    compared = sum(one.from_local is not None for one in deliveries)
    for one in deliveries[:_MOST_ROWS]:
        costs, ratio = one.costs, one.against_local(choices=compared)
        speed, megabytes, share = costs.delivered, costs.delivered_mb_per_s, costs.demand_share
        rows.append(
            [
                one.storage,
                one.entry.label if names[one.storage, one.entry.name][1:] else one.entry.name,
                one.keeps_up,
                _out_of(speed.value if speed else None, costs.demand.samples_per_s if costs.demand else None),
                _out_of(megabytes.value if megabytes else None, costs.needed_mb_per_s),
                percent(share.value) if share else "",
                change_in_words(ratio) if ratio else "",
            ]
        )
    return without_empty_columns(["Storage", "Loader", "Keeps up", "Samples/s", "MB/s", "Share", "Against local"], rows)


def _is_remote(configuration: Configuration) -> bool:
    return bool(configuration.keys.get("storage", "local") != "local")


def _busy_cores(configuration: Configuration) -> float | None:
    """With those of loaderbench's own MinIO and proxy, which run on the same cores."""
    costs = Costs.of(configuration)
    if not (costs.cpu_ms and costs.delivered):
        return None
    serving_s = sum(configuration.per(column, "total_samples") or 0 for column in ("server_cpu_s", "proxy_cpu_s"))
    return float((costs.cpu_ms.value / 1000 + serving_s) * costs.delivered.value * configuration.keys.get("ranks", 1))


def _estimate(figure: Interval, unit: str = "") -> str:
    return f"{amount(figure.value)}{unit}" + (f" ({bounds(figure)})" if figure.low else "")


def _unit_of(costs: Costs) -> tuple[float, str]:
    """The units in a sample, and the name of their rate. A demand is in samples, and so is what is set against it."""
    configuration = costs.configuration
    each = configuration.per(configuration.speed_column, "samples_per_s")
    return (1.0, "samples/s") if costs.demand or not each else (each, f"{configuration.unit}/s")


def _rates(speed: float | None, mb_per_s: float | None, unit: str = "samples/s") -> str:
    return f"{amount(speed)} {unit}" + (f" ({amount(mb_per_s)} MB/s)" if mb_per_s else "")


def _out_of(delivered: float | None, needed: float | None) -> str:
    return amount(delivered) + (f" of {amount(needed)}" if delivered and needed else "")
