"""What a loader costs, and whether it keeps up with the demand. Every figure is for one accelerator, so one rank."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Self

from loaderbench.formatting import amount
from loaderbench.results.grouping import Configuration
from loaderbench.results.statistics import MARGIN, Interval
from loaderbench.settings import FROM_STEP, PUBLISHED_DEMANDS, Demand

_STEP_BOUND = 0.9  # above this utilization, the model's step sets the speed


def demand_of(configuration: Configuration) -> Demand | None:
    """The one that was last given for these trials, or else that of their model's step."""
    trials = [trial for trial in configuration.ok if trial.get("demand", 0) > 0]
    if given := [trial for trial in trials if trial.get("demand_from") != FROM_STEP]:
        last = max(given, key=lambda trial: trial.get("started_at", ""))
        return Demand(last["demand"], last.get("demand_from", Demand.source))
    return Demand(geometric_mean(trial["demand"] for trial in trials), FROM_STEP) if trials else None


def demand_words(demand: Demand) -> str:
    """Such as `640 samples/s (the model's step)`."""
    titles = {FROM_STEP: "the model's step"} | {name: title for name, (_, title) in PUBLISHED_DEMANDS.items()}
    title = titles.get(demand.source)
    return f"{amount(demand.samples_per_s)} samples/s" + (f" ({title})" if title else "")


@dataclass(frozen=True)
class Costs:
    """A configuration's costs. A figure is None where its trials did not record what it needs."""

    configuration: Configuration
    demand: Demand | None

    @classmethod
    def of(cls, configuration: Configuration, demand: Demand | None = None) -> Self:
        """Against this demand, or else the one that is stored with the trials."""
        return cls(configuration, demand or demand_of(configuration))

    @property
    def cpu_ms(self) -> Interval | None:
        """The CPU time of a sample, over all of the loader's processes and threads."""
        return self._interval("cpu_ms_per_sample")

    @property
    def consumer_ms(self) -> Interval | None:
        """The training thread's part of that."""
        return self._interval("consumer_ms_per_sample")

    @property
    def cores_per_accelerator(self) -> Interval | None:
        return self.cpu_ms.scaled(self.demand.samples_per_s / 1000) if self.cpu_ms and self.demand else None

    @property
    def bound(self) -> Interval | None:
        """The samples/s that no number of workers would exceed.

        It has the usual margin added, since a thread that never waits for its batches spends less on each.
        None without workers: the training thread then does work that workers would take over.
        """
        serial_ms = self._interval("serial_ms_per_sample")
        has_workers = self.configuration.keys.get("workers")
        return serial_ms.inverted().scaled(1000 * MARGIN) if serial_ms and has_workers else None

    @property
    def delivered(self) -> Interval | None:
        """The speed by which it is ranked, in samples/s whatever its unit."""
        configuration = self.configuration
        if not configuration.speeds:
            return None
        samples_each = configuration.per("samples_per_s", configuration.speed_column) or 1
        return configuration.speeds.sample.interval.scaled(samples_each / configuration.keys.get("ranks", 1))

    @property
    def demand_share(self) -> Interval | None:
        return self.delivered.scaled(1 / self.demand.samples_per_s) if self.delivered and self.demand else None

    @property
    def keeps_up(self) -> bool | None:
        """Whether it delivers the demand, to within the usual margin.

        None if the repeats cannot tell, or if the trial's own model took fewer samples than the demand.
        """
        share = self.demand_share
        if share is None or share.low is None:
            return None
        if share.low >= 1 / MARGIN:
            return True
        is_given = self.demand is not None and self.demand.source != FROM_STEP
        is_held_back = is_given and (self.configuration.mean("utilization") or 0) > _STEP_BOUND
        return False if share.verdict == "slower" and not is_held_back else None

    @property
    def needed_mb_per_s(self) -> float | None:
        """Of the samples' own bytes. A library that fetches more, by its `read_amplification`, needs more."""
        return self._sample_mb * self.demand.samples_per_s if self._sample_mb and self.demand else None

    @property
    def delivered_mb_per_s(self) -> Interval | None:
        return self.delivered.scaled(self._sample_mb) if self.delivered and self._sample_mb else None

    @property
    def _sample_mb(self) -> float | None:
        return self.configuration.per("needed_mb", "total_samples")

    def _interval(self, column: str) -> Interval | None:
        sample = self.configuration.sample(column)
        return sample.interval if sample else None
