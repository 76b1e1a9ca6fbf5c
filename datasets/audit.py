"""Whether batches have the form that every library must deliver, and hold what the source does."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Batch, Work


class LayoutWatch:
    """Checks a timed run's first batch. Where batches are padded, it also adds up the padding of all."""

    def __init__(self, work: Work, batch_size: int) -> None:
        self.work, self.batch_size = work, batch_size
        self.problem: str | None = None
        self.values = self.own_values = 0  # in padded batches: all, and those that are no padding

    def __call__(self, batch: Any) -> bool:
        """Whether to be shown the next batch too."""
        self.problem = self.problem or self.problem_of(batch)
        return False

    def problem_of(self, batch: Any, fields: Sequence[str] = ("id",)) -> str | None:
        if not isinstance(batch, Mapping) or not all(name in batch for name in fields):
            return f"A batch must be a dict with {', '.join(fields)}."
        lengths = {name: len(batch[name]) for name in fields}
        if len(set(lengths.values())) > 1:
            return f"A batch's fields differ in length: {lengths}."
        if not 0 < lengths["id"] <= self.batch_size:
            return f"A batch has {lengths['id']} samples, with batch_size={self.batch_size}."
        return None


class ContentAudit:
    """A step that compares each batch with the shared work, done afresh on the prepared rows."""

    layout: ClassVar[type[LayoutWatch]] = LayoutWatch
    bound: ClassVar[float] = 0  # on each value's difference

    def __init__(self, data: Prepared, work: Work, batch_size: int, tolerance: float) -> None:
        self.data, self.work, self.tolerance = data, work, tolerance
        self.watch = self.layout(work, batch_size)
        self.problems: dict[str, str] = {}
        self.augmentations: list[Any] = []  # what each batch tells of the random choices behind it

    @classmethod
    def passes(cls, work: Work) -> list[Work]:
        """The forms of the work to audit. The last is read for two epochs, and any other for one."""
        return [work]

    def __call__(self, batch: Batch) -> None:
        if problem := self.watch.problem_of(batch):
            self.problems.setdefault("layout", problem)
        elif all(0 <= int(id) < len(self.data) for id in batch["id"]):  # the audit of ids reports unknown ones
            self.compare(batch)

    def compare(self, batch: Batch) -> None:
        ids = list(map(int, batch["id"]))
        for name, expected in self.work.collate([self.work.process(self.data.row(id)) for id in ids]).items():
            if _is_identical(batch.get(name), expected):  # many times faster than the comparison below
                continue
            try:
                torch.testing.assert_close(batch.get(name), expected, rtol=0, atol=self.bound, check_device=False)
            except (AssertionError, TypeError):
                self.problems.setdefault(name, f"The batch with sample {ids[0]} differs from the source in {name}.")

    def found(self) -> list[str]:
        """The first problem of each kind."""
        return list(self.problems.values())

    def difference_from_stock(self) -> float | None:
        """`pixel_difference`, where this pass could tell it."""
        return None

    def augmentation_problem(self, batches: Sequence[Any]) -> str | None:
        """`batches` are the `augmentations` of every rank over two epochs."""
        return None


def _is_identical(found: Any, expected: Any) -> bool:
    are_tensors = isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor)
    return are_tensors and found.dtype == expected.dtype and torch.equal(found.cpu(), expected)
