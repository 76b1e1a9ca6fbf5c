"""A sweep's progress: a bar with the time left on a terminal, and a line per trial elsewhere."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from loaderbench.datasets.progress import console
from loaderbench.sweep.estimate import duration
from loaderbench.sweep.plan import Trial
from loaderbench.sweep.records import Row

_USUAL = 0.6  # a value that a larger share of the trials have goes unsaid


class Display:
    def __init__(self, trials: Sequence[Trial], name: Callable[[Trial], str] | None = None) -> None:
        self.name = name or self._name
        self.total, self.done = len(trials), 0
        self.left = Counter(id(trial.plan) for trial in trials if not trial.plan.refusal)
        self.took: dict[int, float] = {}
        self.settings = Counter(setting for trial in trials for setting in _settings(trial))
        self.keys = Counter(key for key, _ in self.settings.elements())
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
        unusual = (text for key, text in _settings(trial) if self.settings[key, text] <= _USUAL * self.keys[key])
        return " ".join([trial.plan.config.loader.name, *unusual])

    def _time_left(self) -> str:
        """A configuration is expected to take what it took last round, or else what the others did."""
        if not self.took or not self.left.total():
            return ""
        usual = fmean(self.took.values())
        return f"({duration(sum(count * self.took.get(plan, usual) for plan, count in self.left.items()))} left)"


def _settings(trial: Trial) -> Iterator[tuple[object, str]]:
    """Each key as it would be typed. A knob is told apart by the option that owns it."""
    keys = trial.plan.config.keys()
    for name, value in keys.items():
        if name != "loader" and value is not None:
            text = f"[{','.join(value)}]" if isinstance(value, list) else value
            yield (name, "." in name and keys[name.partition(".")[0]]), f"{name}={text}"
