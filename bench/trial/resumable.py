"""A loader that knows where it stands, and can go on from there in another process."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from loaderbench.datasets.padding import Buckets
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import Adapter, LoaderSpec, Resume, Spec
from loaderbench.settings import Config
from loaderbench.trial import opening

_FORMAT = 1
_KEYS = {"format", "epoch", "batches", "rank", "resume", "order", "library"}


@dataclass
class _Position:
    epoch: int
    batches: int = 0  # that were handed out
    state: Any = None  # the library's own, as it was loaded
    is_under_way: bool = False
    was_reached: bool = False  # by finishing the epoch before
    was_loaded: bool = False


class Resumable:
    """Each iteration is the next epoch, or the rest of a loaded one. The loader has `seek`, as `Adapter.open` says."""

    def __init__(self, loader: Any, resume: Resume, rank: int, order: Mapping[str, Any]) -> None:
        """`order` is all that must stay the same for a place within an epoch to mean the same samples."""
        self.loader, self.resume, self._rank, self._order = loader, resume, rank, dict(order)
        self.close = getattr(loader, "close", lambda: None)
        self._position, self._name = _Position(0), order["loader"]
        self._has_warned = False

    @classmethod
    def of_library(cls, adapter: Adapter, share: LoaderSpec, config: Config, basic: Spec) -> "Resumable":
        loader = opening.open_share(adapter, replace(share, resumable=True), config)
        if isinstance(loader, Buckets):
            loader = _ResumableBuckets(loader.pools, loader.seed)
        knobs = {f"loader.{name}": share.knobs[name] for name in (*adapter.format_knobs, *adapter.order_knobs)}
        data = {"dataset": share.manifest.fingerprint, "filter": list(share.classes or [])}
        others = {"sharding": config.sharding_among(basic.world_size), "bucketing": config.bucketing}
        order = _order_of(config, basic) | data | others | {"rect": config.rect} | knobs
        return cls(loader, adapter.resume(share) if _can_seek(loader) else "unsupported", basic.rank, order)

    @classmethod
    def of_custom(cls, loader: Iterable[Any], config: Config, basic: Spec) -> "Resumable":
        resume: Resume = "exact" if has_state(loader) else "unsupported"  # on its author's word
        return cls(_Custom(loader), resume, basic.rank, _order_of(config, basic))

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def skips(self) -> int:
        """The batches that the next iteration leaves out."""
        return 0 if self._position.is_under_way else self._position.batches

    @property
    def state_is_per_rank(self) -> bool:
        return getattr(self.loader, "state_is_per_rank", False)

    def set_epoch(self, epoch: int) -> None:
        position = self._position
        if position.was_loaded and not position.is_under_way and epoch != self.epoch:
            place = f"was restored to batch {position.batches} of epoch {self.epoch}, which set_epoch({epoch}) discards"
            if epoch < self.epoch or position.batches:
                self._warn(f"{place}: to go on from there, start the loop at loader.epoch.")
        if epoch != self.epoch or position.is_under_way:
            self._position = _Position(epoch)
            self._check_seek()

    def __iter__(self) -> Iterator[Any]:
        if self._position.is_under_way:  # and was left
            self._position = _Position(self.epoch + 1)
        position, batches = self._position, self._position.batches
        if hasattr(self.loader, "seek"):
            self.loader.seek(position.epoch, position.batches, copy.deepcopy(position.state))
        for batch in self.loader:
            position.batches, position.is_under_way = (batches := batches + 1), True
            yield batch
        if self._position is position:
            self._position = _Position(position.epoch + 1, was_reached=True)

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        if position.batches and self.resume == "unsupported" and not self._has_warned:
            self._has_warned = True
            self._warn(f"cannot resume within an epoch: this state leads to the start of epoch {self.epoch}.")
        # A library's next epoch follows from its number. What a user's loader carries over is unknown.
        has_moved = position.is_under_way or (position.was_reached and isinstance(self.loader, _Custom))
        own = copy.deepcopy(_state_of(self.loader) if has_moved and self.resume != "unsupported" else position.state)
        place = {"epoch": position.epoch, "batches": position.batches, "rank": self._rank}
        return {"format": _FORMAT, **place, "resume": self.resume, "order": dict(self._order), "library": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.keys() != _KEYS:
            raise UsageError("load_state_dict takes what this loader's state_dict() returned, and that is not it.")
        if state["format"] != _FORMAT:
            raise UsageError("This state is from a later version of loaderbench: upgrade it.")
        epoch, batches, own = state["epoch"], state["batches"], state["library"]
        if batches and "unsupported" in (self.resume, state["resume"]):  # which may depend on the workers
            self._warn(f"cannot resume within an epoch, so it starts epoch {epoch} again: {batches} batches repeat.")
            batches, own = 0, None
        elif batches or own is not None:
            self._require_same_order(state)
        if batches and self.resume == "lossy":
            self._warn("may lose or repeat samples in the epoch that it resumes: `loaderbench verify` counts them.")
        self._position = _Position(epoch, batches, copy.deepcopy(own), was_loaded=True)
        self._check_seek()

    def _require_same_order(self, state: Mapping[str, Any]) -> None:
        for key, now in self._order.items():
            if (then := state["order"].get(key, now)) != now:
                change = "other data" if key == "dataset" else f"{key}={then}, and this loader has {key}={now}"
                raise UsageError(
                    f"The state was saved with {change}, so its place in the epoch means other samples. "
                    f"To start that epoch afresh, call set_epoch({state['epoch']}) instead."
                )
        if self.state_is_per_rank and state["library"] is not None and state["rank"] != self._rank:
            raise UsageError(
                f"Rank {self._rank} was given the state of rank {state['rank']}: with {self._name}, save each rank's."
            )

    def _check_seek(self) -> None:
        if self.epoch and not _can_seek(self.loader) and not self._has_warned:
            self._has_warned = True
            self._warn("cannot be told the epoch, so after a restart it may repeat the order of its first ones.")

    def _warn(self, text: str) -> None:
        warnings.warn(f"loader={self._name} {text}", stacklevel=4)


def has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class _Custom:
    """A user's loader, told the epoch wherever PyTorch's conventions have a `set_epoch`."""

    state_is_per_rank = True

    def __init__(self, loader: Any) -> None:
        self.loader, self._may_be_used_up = loader, False
        self.close = getattr(loader, "close", lambda: None)

    def seek(self, epoch: int, batches: int, state: Any) -> None:
        self._epoch, self._may_be_used_up = epoch, state is not None and not batches
        self._tell_epoch()
        if state is not None:
            self.loader.load_state_dict(state)

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        first = list(islice(batches, 1))
        if not first and self._may_be_used_up:  # restored at an epoch's end, some first deliver its empty rest
            self._tell_epoch()
            batches = iter(self.loader)
        while first:
            yield first.pop()
        while (batch := next(batches, self)) is not self:  # a `for` would start some iterators afresh
            yield batch

    def _tell_epoch(self) -> None:
        parts = [getattr(self.loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
        parts += [getattr(part, "sampler", None) for part in parts[:2] if not hasattr(part, "set_epoch")]
        for part in [self.loader] if hasattr(self.loader, "set_epoch") else parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)  # type: ignore[union-attr]


class _ResumableBuckets(Buckets):
    """It resumes by reading the pool again that was being handed out."""

    def seek(self, epoch: int, batches: int, state: Any) -> None:
        self.epoch, self._place = epoch, state or {"pools": 0, "batches": 0, "library": None}
        if hasattr(self.pools, "seek"):
            self.pools.seek(epoch, self._place["pools"], copy.deepcopy(self._place["library"]))

    def state_dict(self) -> Any:
        return self._place

    @property
    def state_is_per_rank(self) -> bool:
        return getattr(self.pools, "state_is_per_rank", False)

    def __iter__(self) -> Iterator[Any]:
        place = self._place
        for number, pool in zip(count(place["pools"]), self.pools):
            generator = np.random.default_rng([self.seed or 0, self.epoch, number])
            for batch in islice(self._batches(iter([pool]), generator), place["batches"], None):
                place["batches"] += 1
                yield batch
            place |= {"pools": number + 1, "batches": 0, "library": copy.deepcopy(_state_of(self.pools))}


def _can_seek(loader: Any) -> bool:
    library = getattr(loader, "pools", loader)
    return hasattr(library, "seek") or library == ()  # a rank without samples


def _state_of(loader: Any) -> Any:
    return loader.state_dict() if hasattr(loader, "state_dict") else None


def _order_of(config: Config, basic: Spec) -> dict[str, Any]:
    keys = {"seed": basic.seed, "shuffle": basic.shuffle, "batch_size": basic.batch_size, "ranks": basic.world_size}
    return {"loader": config.loader.name, **keys}
