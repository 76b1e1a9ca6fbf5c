"""Whether a loader that is stopped, and restored in a fresh process, goes on as an unbroken run does."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loaderbench.results.columns import CodedWarning, Metrics
from loaderbench.settings import Config

HEAD = 200  # the batches of epoch 1 that are compared, so that the audit stays short on large data

# A state is filed under the number of batches after which it was saved, or under one of these.
END = -1  # after epoch 0's iterator was exhausted
LATER = -2  # within epoch 1

Batches = Sequence[Sequence[Any]]  # the ids of each batch


@dataclass(frozen=True)
class Leg:
    """One run in fresh processes, from a start or restart to a stop: the rest of epoch 0, and perhaps epoch 1."""

    most: int  # the most batches to read of epoch 0, in case it is endless
    states: Sequence[bytes] | None = None  # the states to restore first, by rank
    saves: tuple[int, ...] = ()  # save a state after each of these numbers of batches
    goes_on: bool = False  # whether to read the first `HEAD` batches of epoch 1
    saves_later: int = 0  # save a state after this many batches of epoch 1
    decodes: bool = False  # whether to do the real work on each sample, though only its id is compared
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the configuration


@dataclass
class Delivery:
    """The ids that one rank got in a leg, and the states that it saved."""

    rest: list[list[Any]] = field(default_factory=list)  # of epoch 0
    following: list[list[Any]] = field(default_factory=list)  # of epoch 1
    states: dict[int, bytes] = field(default_factory=dict)
    first_batch_s: float = 0.0


class LegFailed(Exception):
    pass


@dataclass(frozen=True)
class _Fault:
    case: str
    lost: int = 0
    repeated: int = 0
    uncounted: str = ""  # what went wrong, where the lost and repeated samples could not be counted

    def __str__(self) -> str:
        counts = [f"{what} {count:,}" for what, count in (("lost", self.lost), ("repeated", self.repeated)) if count]
        otherwise = self.uncounted or "came in another order than an unbroken run"
        return f"{self.case} it {' and '.join(counts) + ' samples' if counts else otherwise}"


class ResumeAudit:
    def __init__(self, run: Callable[[Leg], Sequence[Delivery]], batches: int, config: Config) -> None:
        """`batches` is the length of an epoch on the rank that has the shortest."""
        self._run, self._batches, self._config = run, batches, config
        self._most = 3 * config.ranks * batches + HEAD
        self._faults: list[_Fault] = []
        self.metrics, self.warnings = Metrics(), list[CodedWarning]()

    def run(self) -> None:
        stop = _stop_in(self._batches)
        again, later = max((self._batches - stop) // 3, 1), max(min(self._batches, HEAD) // 3, 1)
        try:
            unbroken = self._run(Leg(self._most, saves=(stop, self._batches, END), goes_on=True))
            # This restart is timed, so it decodes. An order that depends on the work's pace then differs too.
            how = {"saves": (again,), "goes_on": True, "saves_later": later, "decodes": True}
            first = self._restart("after a restart", unbroken, [(unbroken, stop)], **how)
        except LegFailed as failure:
            self.metrics["resume"] = "unsupported"
            self.warnings.append(CodedWarning("resume_failed", f"Saving or restoring its state failed: {failure}"))
            return
        self.metrics["resume_s"] = max(rank.first_batch_s for rank in first)
        self._try("after a second restart", unbroken, [(unbroken, stop), (first, again)])
        self._try("restarted after an epoch's last batch", unbroken, [(unbroken, self._batches)], goes_on=True)
        self._try("restarted between epochs", unbroken, [(unbroken, END)], goes_on=True)
        self._in_the_second_epoch(unbroken, first, later)
        self._with_other_workers(unbroken, stop, again)
        if self._config.ranks == 1:
            self._on_two_ranks()
        self._conclude()

    def _in_the_second_epoch(self, unbroken: Sequence[Delivery], first: Sequence[Delivery], stop: int) -> None:
        """Catches a count that is never reset, or an offset that outlives its epoch. Neither shows in epoch 0."""
        case = "restarted in the second epoch"
        if not all(LATER in rank.states for rank in first):  # that epoch was too short, which is a fault already
            return
        try:
            restored = self._run(Leg(self._most, [rank.states[LATER] for rank in first], goes_on=True))
        except LegFailed as failure:
            self._faults.append(_Fault(case, uncounted=f"failed ({failure})"))
            return
        pairs = zip(first, restored, strict=True)
        found = [Delivery(following=(done.following[:stop] + own.following)[:HEAD]) for done, own in pairs]
        self._compare(case, [Delivery(following=rank.following) for rank in unbroken], found)

    def _with_other_workers(self, unbroken: Sequence[Delivery], stop: int, again: int) -> None:
        """With other workers the order may differ, and a loader that refuses to resume only gets a warning."""
        workers = self._config.workers + (-1 if self._config.workers > 1 else 1)
        how: dict[str, Any] = {"changes": {"workers": workers}}
        try:
            first = self._restart(f"with workers={workers}", unbroken, [(unbroken, stop)], saves=(again,), **how)
        except LegFailed as failure:
            text = f"It does not resume with another number of workers: {failure}"
            self.warnings.append(CodedWarning("resume_same_workers", text))
            return
        self._try(f"after a second restart with workers={workers}", unbroken, [(unbroken, stop), (first, again)], **how)

    def _on_two_ranks(self) -> None:
        stop, changes = _stop_in(self._batches // 2), {"ranks": 2, "gpus": 0}
        try:
            unbroken = self._run(Leg(self._most, saves=(stop,), goes_on=True, changes=changes))
        except LegFailed as failure:
            self.warnings.append(CodedWarning("resume_one_rank", f"Resuming was not audited on two ranks: {failure}"))
            return
        self._try("on two ranks", unbroken, [(unbroken, stop)], goes_on=True, changes=changes)

    def _try(
        self, case: str, unbroken: Sequence[Delivery], before: Sequence[tuple[Sequence[Delivery], int]], **how: Any
    ) -> None:
        try:
            if all(stop in rank.states for ranks, stop in before for rank in ranks):  # or its epoch was over by then
                self._restart(case, unbroken, before, **how)
        except LegFailed as failure:
            self._faults.append(_Fault(case, uncounted=f"failed ({failure})"))

    def _restart(
        self, case: str, unbroken: Sequence[Delivery], before: Sequence[tuple[Sequence[Delivery], int]], **how: Any
    ) -> Sequence[Delivery]:
        """`before` has the legs that led here, each with the place where it is taken to have been stopped."""
        saved, place = before[-1]
        if not all(place in rank.states for rank in saved):
            raise LegFailed("its epoch was shorter this time.")
        leg = Leg(self._most, [rank.states[place] for rank in saved], **how)
        restored = self._run(leg)
        expected, found = list[Delivery](), list[Delivery]()
        for number, (whole, own) in enumerate(zip(unbroken, restored, strict=True)):
            done = [ids for ranks, stop in before for ids in ranks[number].rest[: None if stop == END else stop]]
            if len(done) == len(whole.rest) and self._config.loader.name == "custom" and _went_on(whole, own):
                own = Delivery(following=own.rest[:HEAD])
            expected.append(Delivery(whole.rest, whole.following if leg.goes_on else []))
            found.append(Delivery(done + own.rest, own.following if leg.goes_on else []))
        self._compare(case, expected, found, in_order="workers" not in leg.changes)
        return restored

    def _compare(
        self, case: str, expected: Sequence[Delivery], found: Sequence[Delivery], in_order: bool = True
    ) -> None:
        lost, repeated = _difference((rank.rest for rank in expected), (rank.rest for rank in found))
        following = [rank.following for rank in expected], [rank.following for rank in found]
        uncounted = ""
        if all(len(batches) < HEAD for ranks in following for batches in ranks):  # that epoch was seen whole
            more = _difference(*following)
            lost, repeated = lost + more[0], repeated + more[1]
        elif any(_difference(*following)):
            uncounted = f"had other samples than an unbroken run in the second epoch's first {HEAD} batches"
        if lost or repeated or (in_order and expected != found):
            self._faults.append(_Fault(case, lost, repeated, uncounted))

    def _conclude(self) -> None:
        faults = self._faults
        self.metrics["resume"] = "lossy" if faults else "exact"
        if any(fault.lost or fault.repeated for fault in faults) or not any(fault.uncounted for fault in faults):
            self.metrics["resume_lost"] = max((fault.lost for fault in faults), default=0)
            self.metrics["resume_repeated"] = max((fault.repeated for fault in faults), default=0)
        if faults:
            text = f"Resuming is not exact: {'; '.join(map(str, faults))}."
            self.warnings.insert(0, CodedWarning("lossy_resume", text))


def _went_on(unbroken: Delivery, restored: Delivery) -> bool:
    """Whether a loader that was restored at an epoch's end went straight on to the next, and delivered it once."""
    has_one_order = unbroken.rest[:HEAD] == unbroken.following
    return restored.rest[:HEAD] == unbroken.following and (has_one_order or restored.following != unbroken.following)


def _stop_in(batches: int) -> int:
    """Where to stop an epoch: after a third, or on large data near the end, so that each restart is short."""
    return max(batches // 3, batches - max(HEAD, batches // 10), 1)


def _difference(expected: Iterable[Batches], found: Iterable[Batches]) -> tuple[int, int]:
    """The numbers of samples that were lost and repeated, over all ranks."""
    due, had = (Counter(id for batches in ranks for ids in batches for id in ids) for ranks in (expected, found))
    return (due - had).total(), (had - due).total()
