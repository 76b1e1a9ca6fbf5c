"""A sweep's progress: a bar with the time left on a terminal, and a line per trial elsewhere."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from loaderbench.datasets.progress import console
from loaderbench.sweep.estimate import duration
from loaderbench.sweep.plan import Trial
from loaderbench.sweep.records import Row

_SHOWN = (
    "loader",
    "workers",
    "batch_size",
    "ranks",
    "dataset",
    "model",
    "filter",
    "storage",
    "network",
    "protocol",
    "barrier",
)


class Display:
    def __init__(self, trials: Sequence[Trial], name: Callable[[Trial], str] | None = None) -> None:
        self.name = name or self._name
        self.total, self.done = len(trials), 0
        self.left = Counter(id(trial.plan) for trial in trials if not trial.plan.refusal)
        self.took: dict[int, float] = {}
        keys = [trial.plan.config.keys() for trial in trials]
        self.varied = [name for name in _SHOWN[1:] if any(own[name] != keys[0][name] for own in keys)]
        self.bar = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            auto_refresh=False,  # drawing takes CPU, so nothing is drawn during a trial
            disable=not console.is_terminal,
        )
        self.task = self.bar.add_task("", total=self.total)
        self.began = 0.0

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self.bar.stop()

    def begin(self, trial: Trial) -> None:
        self.began = time.monotonic()
        self.bar.update(
            self.task, completed=self.done, description=f"{self._time_left()} {self.name(trial)}", refresh=True
        )

    def end(self, trial: Trial, row: Row) -> None:
        self.done += 1
        if not trial.plan.refusal:
            self.left[id(trial.plan)] -= 1
            self.took[id(trial.plan)] = time.monotonic() - self.began
        if not console.is_terminal:
            result = f"{row['samples_per_s']:,.0f} samples/s" if "samples_per_s" in row else row["status"]
            console.print(f"[{self.done}/{self.total}] {self.name(trial)}: {result} {self._time_left()}".rstrip())

    def _name(self, trial: Trial) -> str:
        keys = trial.plan.config.keys()
        values = {
            name: f"[{','.join(keys[name])}]" if isinstance(keys[name], list) else keys[name] for name in self.varied
        }
        return " ".join([keys["loader"], *(f"{name}={value}" for name, value in values.items())])

    def _time_left(self) -> str:
        """A configuration is expected to take what it took last round, or else what the others did."""
        if not self.took or not self.left.total():
            return ""
        usual = fmean(self.took.values())
        return f"({duration(sum(count * self.took.get(plan, usual) for plan, count in self.left.items()))} left)"
