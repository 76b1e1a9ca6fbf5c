"""The decision that the terminal and the page open with, and decision.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from loaderbench.formatting import listed
from loaderbench.report.axes import AxisFinding, axis_findings
from loaderbench.report.choice import Chooser, Recommendation
from loaderbench.report.demand import (
    StorageResult,
    StorageSpeed,
    cost_sentence,
    costs_table,
    is_remote,
    rankings_by_storage,
    storage_of,
    storage_results,
    storage_sentence,
    storage_table,
)
from loaderbench.report.ranking import Ranking
from loaderbench.results.costs import Costs
from loaderbench.results.grouping import BY_FILTER, BY_MODEL, BY_RANKS, BY_STORAGE, Axis, group
from loaderbench.results.naming import ConfigNames
from loaderbench.results.statistics import Interval

_QUESTIONS = {
    BY_STORAGE: "Will the storage keep up?",
    BY_RANKS: "What do more ranks gain?",
    BY_MODEL: "What does the model change?",
    BY_FILTER: "What does filtering cost?",
}


@dataclass(frozen=True)
class Decision:
    ranking: Ranking  # of the workload on which it was made
    choice: Recommendation
    host_cores: int | None
    storages: Sequence[StorageResult]
    findings: Sequence[AxisFinding]
    names: ConfigNames
    axis: Axis | None  # the one that the headline answers, if it is not the library

    @classmethod
    def of(cls, ranked: Sequence[Ranking], chooser: Chooser, cores: Mapping[str, int], axis: Axis | None) -> Self:
        """On the main workload. A sweep over storage is decided on its first remote storage.

        Args:
            ranked: The workloads' rankings, the main one first.
            chooser: Knows all configurations.
            cores: Each machine's usable ones.
            axis: The one that was swept, if any.
        """
        by_storage = rankings_by_storage(ranked)
        remote = next(filter(is_remote, by_storage), ranked[0])
        # If only a few of the libraries were also read remotely, the sweep is about the libraries.
        has_most = 2 * len(remote.entries) >= len(ranked[0].entries)
        is_of_storage = axis is BY_STORAGE and has_most and any(each is ranked[0] for each in by_storage)
        ranking = remote if is_of_storage else ranked[0]
        choice = chooser.choose(ranking.candidates)
        chosen = choice.entry.configuration
        storages = storage_results(ranked, chooser, choice.entry.name, cores)
        findings = axis_findings(chosen, chooser)
        is_answered = is_of_storage or any(finding.axis is axis for finding in findings)
        host_cores = cores.get(chosen.keys.get("machine_id", ""))
        return cls(ranking, choice, host_cores, storages, findings, chooser.names, axis if is_answered else None)

    @property
    def question(self) -> str:
        if self.axis:
            return _QUESTIONS[self.axis]
        return "Which settings should I take?" if self.ranking.is_of_one_loader else "Which loader should I take?"

    @property
    def lines(self) -> list[str]:
        """What to take, what it costs and what the storage must deliver, after the answer to the swept axis."""
        is_of_storage = self.axis is BY_STORAGE
        cost = cost_sentence(self.costs, self.host_cores)
        storage = storage_sentence([each.chosen for each in self.storages], self.choice.entry.name, is_of_storage)
        own, theirs = (
            self.names.phrases(each.workload, BY_STORAGE.keys) for each in (self.ranking, self.storages[0].ranking)
        )
        if apart := [phrase for phrase in theirs if phrase not in own]:
            storage += f" (Storage was measured with: {', '.join(apart)}.)"
        if is_of_storage:
            return [storage, self._advice, cost]
        headline = [finding.sentence for finding in self.findings if finding not in self.further_findings]
        return [*headline, self._advice, cost, storage]

    @property
    def further_findings(self) -> list[AxisFinding]:
        return [finding for finding in self.findings if not self.axis or finding.axis is not self.axis]

    @property
    def costs(self) -> Costs:
        return Costs.of(self.choice.entry.configuration)

    @property
    def costs_table(self) -> list[list[str]]:
        return costs_table(self.ranking)

    def storage_table(self, only_remote: bool = False) -> list[list[str]]:
        deliveries = (one for storage in self.storages for one in storage.deliveries)
        return storage_table([one for one in deliveries if one.is_remote or not only_remote])

    @property
    def _advice(self) -> str:
        entry = self.choice.entry
        if len(self.ranking.candidates) == 1:
            return self.ranking.answer
        if entry.speeds.broke_down:
            return "Take none of these yet: none got through its long run."
        is_for_all = self.axis is not BY_STORAGE and all(each.chosen.entry.name == entry.name for each in self.storages)
        take = "Take" if is_for_all else f"From {storage_of(entry.configuration, self.names)}, take"
        settings = f" with {listed(entry.settings.split(', '), most=8)}" if entry.settings else ""
        return f"{take} {entry.name}{settings}. {self.choice.reason}".strip()

    def as_json(self) -> dict[str, Any]:
        chosen, costs = self.choice.entry.configuration, self.costs
        cores = costs.cores_per_accelerator
        by_name = group((each.chosen for each in self.storages), _storage_name)
        return {
            "loader": chosen.loader,
            "config_id": chosen.trials[0].get("config_id"),
            "reason": self._advice,
            "demand": costs.demand.samples_per_s if costs.demand else None,
            "cores_per_accelerator": _value(cores),
            "cores_per_accelerator_low": cores.low if cores else None,
            "cores_per_accelerator_high": cores.high if cores else None,
            "bound_samples_per_s": _value(costs.bound),
            "storage": {
                one.storage if alike[1:] else name: _storage_json(one)
                for name, alike in by_name.items()
                for one in alike
            },
        }


def _storage_name(delivery: StorageSpeed) -> str:
    """`minio`, or `minio/aws` over a simulated link."""
    keys = delivery.entry.configuration.keys
    storage, network = keys.get("storage", "local"), keys.get("network", "direct")
    return str(storage) if network == "direct" else f"{storage}/{network}"


def _storage_json(delivery: StorageSpeed) -> dict[str, Any]:
    configuration, costs = delivery.entry.configuration, delivery.costs
    return {
        "loader": configuration.loader,
        "config_id": configuration.trials[0].get("config_id"),
        "keeps_up": {"yes": True, "no": False}.get(delivery.keeps_up),
        "demand_share": _value(costs.demand_share),
        "samples_per_s": _value(costs.delivered),
        "mb_per_s": _value(costs.delivered_mb_per_s),
        "needed_mb_per_s": costs.needed_mb_per_s,
    }


def _value(figure: Interval | None) -> float | None:
    return figure.value if figure else None
