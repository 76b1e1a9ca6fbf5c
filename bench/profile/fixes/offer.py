"""What the audit in a rank's process tells the profiler."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from loaderbench.profile.fixes.plan import Fixes, Plan


@dataclass(frozen=True)
class Offer:
    """The fixes that are safe for a dataset, as far as can be told. The race finds out which of them gain."""

    loader: str = ""  # as in `Plan`
    dataset: dict[str, str] = field(default_factory=dict)
    digest: str = ""  # ranks with the same one share what they keep
    room: int = 0  # the bytes that may be kept on this host
    keeps: dict[str, int] = field(default_factory=dict)  # by `Fixes.keep`: the bytes that the whole dataset would take
    entries: int = 0  # in which it would be kept
    watched_files: list[str] = field(default_factory=list)
    kept_steps: int = 0
    last_kept: str | None = None  # the class of the last transform that is kept
    cheaper: list[str] = field(default_factory=list)  # the fields of `Fixes` that are worth switching on
    reduced_size: int = 0
    pixel_difference: float | None = None  # that `reduced_size` makes
    is_random: bool = False  # its batches differ between epochs
    declined: list[str] = field(default_factory=list)  # sentences on what is not offered, and why

    def share_that_fits(self, keep: str | None) -> float:
        return min(1.0, self.room / self.keeps[keep]) if keep else 1.0

    def plan(self, settings: dict[str, Any], fixes: Fixes, memory_mb: float | None) -> Plan:
        kept = (self.keeps[fixes.keep], self.entries) if fixes.keep else (0, 0)
        return Plan(self.loader, self.dataset, settings, fixes, memory_mb, *kept, self.watched_files)

    @classmethod
    def of_ranks(cls, offers: Sequence["Offer"]) -> "Offer":
        """What all ranks on a host offer. Those with different datasets each need memory for their own."""
        first, distinct = offers[0], {offer.digest: offer for offer in offers}.values()
        agreed = [keep for keep in first.keeps if all(keep in each.keeps for each in offers)]
        return replace(
            first,
            dataset={name: " ".join(sorted({it.dataset.get(name, "") for it in offers})) for name in first.dataset},
            room=min(offer.room for offer in offers),
            keeps={keep: sum(offer.keeps[keep] for offer in distinct) for keep in agreed},
            kept_steps=min(offer.kept_steps for offer in offers),
            cheaper=[name for name in first.cheaper if all(name in offer.cheaper for offer in offers)],
            declined=list(dict.fromkeys(reason for offer in offers for reason in offer.declined)),
        )
