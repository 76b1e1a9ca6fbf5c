"""A sweep's progress: a bar on a terminal, and a line per trial elsewhere."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from loaderbench.console import console
from loaderbench.formatting import duration
from loaderbench.results.columns import rate, unit_words
from loaderbench.sweep.plan import Plan, RunnablePlan, Trial
from loaderbench.trial.job import Outcome

log = logging.getLogger(__name__)

_USUAL = 0.6  # a setting that more of the trials share is left out of their names

Namer = Callable[[Trial], str]


class Display:
    def __init__(self, trials: Sequence[Trial], name: Namer | None = None) -> None:
        self.name = name or namer([trial.plan for trial in trials])
        self.total, self.done = len(trials), 0
        self.left = Counter(id(trial.plan) for trial in trials if isinstance(trial.plan, RunnablePlan))
        self.took: dict[int, float] = {}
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
        self.began, self.together, self.waiting = 0.0, list[Trial](), 0

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self.bar.stop()

    def begin(self, together: Sequence[Trial]) -> None:
        self.began, self.together, self.waiting = time.monotonic(), list(together), len(together)
        self._draw(f"{len(together)} candidates" if together[1:] else self.name(together[0]))

    def end(self, trial: Trial, outcome: Outcome) -> None:
        self.done, self.waiting = self.done + 1, self.waiting - 1
        self.left[id(trial.plan)] -= isinstance(trial.plan, RunnablePlan)
        if not self.waiting:  # trials of a round may take turns, so each is charged an equal part of its time
            plans = [id(each.plan) for each in self.together if isinstance(each.plan, RunnablePlan)]
            self.took |= {plan: (time.monotonic() - self.began) / len(plans) for plan in plans}
        for warning in outcome.warnings if trial.plan.samples is None else ():
            if warning.code == "too_few_batches":  # only a trial can tell the length of a user's loader
                log.warning("%s", warning.text, extra={"once": True})
        if not console.is_terminal:
            row = {**outcome.metrics, "unit": trial.plan.unit}
            speed = rate(row, "sustained_samples_per_s" if trial.plan.method.long_s else "")
            result = f"{speed:,.0f} {unit_words(row)}/s" if speed and outcome.status == "ok" else outcome.status
            console.print(f"[{self.done}/{self.total}] {self.name(trial)}: {result} {self._time_left()}".rstrip())

    def _draw(self, text: str) -> None:
        self.bar.update(self.task, completed=self.done, description=f"{self._time_left()} {text}", refresh=True)

    def _time_left(self) -> str:
        """A configuration is expected to take what it took last round, or else what the others did."""
        if not self.took or not self.left.total():
            return ""
        usual = fmean(self.took.values())
        left_s = sum(count * self.took.get(plan, usual) for plan, count in self.left.items())
        return f"({duration(max(left_s, 1))} left)"


def namer(plans: Sequence[Plan]) -> Namer:
    """Names a trial by what sets it apart among these plans, and by its round in a race."""
    settings = Counter(setting for plan in plans for setting in _settings(plan))
    keys = Counter(key for key, _ in settings.elements())

    def name(trial: Trial) -> str:
        unusual = (text for key, text in _settings(trial.plan) if settings[key, text] <= _USUAL * keys[key])
        return titled(trial, " ".join([trial.plan.config.loader.name, *filter(None, unusual)]))

    return name


def titled(trial: Trial, name: str) -> str:
    if trial.plan.method.long_s:
        return f"long run, {name}"
    return f"round {trial.repeat + 1}, {name}" if trial.raced else name


def _settings(plan: Plan) -> Iterator[tuple[object, str]]:
    """Each key as it would be typed. Knobs of one name count apart if different options own them."""
    keys = plan.config.keys()
    for name, value in keys.items():
        if name != "loader":
            text = f"[{','.join(value)}]" if isinstance(value, list) else value
            yield (name, "." in name and keys[name.partition(".")[0]]), "" if value is None else f"{name}={text}"
