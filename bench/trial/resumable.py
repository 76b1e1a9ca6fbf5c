"""Saving and restoring a loader's place: the epoch, and the batches of it that were handed out."""

import copy
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from typing import Any

from loaderbench.datasets.padding import Buckets
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import Adapter, LoaderSpec, Resume, Spec
from loaderbench.settings import Config
from loaderbench.timing.protocols import length_of
from loaderbench.trial import opening

_FORMAT = 2
_KEYS = {"format", "epoch", "batches", "rank", "resume", "order", "library"}  # and from format 2 on, "checksum"
_IN_EVERY_ORDER = {"loader", "seed", "shuffle", "batch_size", "ranks"}
_EVEN_BETWEEN_EPOCHS = ("loader", "function", "phase")  # the settings that tell one loader's state from another's
_MOST_PEEKS = 10  # or a loop that takes every batch with next(iter(loader)) would get the same one for ever


@dataclass(frozen=True)
class Place:
    """Where an iteration starts."""

    epoch: int
    batches: int = 0  # that were handed out before it
    state: Any = None  # what the subclass needs to go on from there
    was_loaded: bool = False


class Resumable(ABC):
    """A loader whose every iteration is the next epoch, or the rest of a loaded one.

    It counts epochs and batches, and checks a loaded state. A subclass says how to go on within an epoch.
    """

    resume: Resume = "exact"

    def __init__(self, loader: Any, rank: int, settings: Mapping[str, Any]) -> None:
        """`settings` are saved with each state, so that a state from other settings can be refused."""
        self.loader, self._rank, self._settings = loader, rank, dict(settings)
        self._start = Place(0)  # of the iteration under way, or else of the next
        self._handed_out = 0  # by that iteration
        self._has_just_finished = False  # an epoch, and has not begun the next
        self._iterations = self._peeks = 0

    @abstractmethod
    def _batches_from(self, place: Place) -> Iterable[Any]: ...

    @abstractmethod
    def _state(self) -> Any:
        """What the next `Place` needs, as of the last batch that was handed out."""

    @abstractmethod
    def _place_in(self, state: Mapping[str, Any]) -> Place:
        """The place that a well-formed state stands for. Raises `UsageError` if it does not suit this loader."""

    @property
    def epoch(self) -> int:
        return self._start.epoch

    @property
    def starts_midway(self) -> bool:
        return self._start.batches > 0

    def set_epoch(self, epoch: int) -> None:
        start = self._start
        if epoch != start.epoch:
            if start.was_loaded and self._handed_out <= 1 and (epoch < start.epoch or start.batches):
                self._warn(
                    f"was restored to batch {start.batches} of epoch {start.epoch}, which set_epoch({epoch}) "
                    "discards: to go on from there, start the loop at loader.epoch."
                )
            self._move_to(Place(epoch))
        self._handed_out = 0

    def __iter__(self) -> Iterator[Any]:
        if self._start.was_loaded and self._handed_out == 1 and self._peeks < _MOST_PEEKS:
            self._peeks += 1  # as by next(iter(loader)): that batch was not trained on, so start there again
        elif self._handed_out:  # an epoch that was left is over
            self._start = Place(self.epoch + 1)
        self._handed_out, self._has_just_finished = 0, False
        self._iterations += 1
        start, iteration = self._start, self._iterations
        for count, batch in enumerate(self._batches_from(start), 1):
            if self._start is start:
                self._handed_out = count
            yield batch
            if self._iterations != iteration:
                raise UsageError("A second loop over this loader began inside the first: open another loader for it.")
        if self._start is start:
            self._start, self._handed_out, self._has_just_finished = Place(start.epoch + 1), 0, True

    def state_dict(self) -> dict[str, Any]:
        state = {"format": _FORMAT, "epoch": self.epoch, "batches": self._start.batches + self._handed_out}
        own = {"rank": self._rank, "resume": self.resume, "order": self._settings, "library": self._state()}
        return copy.deepcopy(state | own) | {"checksum": _checksum(state | own)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _require_well_formed(state, self._settings)
        self._require_same(state, _EVEN_BETWEEN_EPOCHS)
        self._peeks = 0
        self._move_to(replace(self._place_in(state), was_loaded=True))

    def close(self) -> None:
        getattr(self.loader, "close", lambda: None)()

    def _move_to(self, place: Place) -> None:
        self._start, self._handed_out, self._has_just_finished = place, 0, False
        if place.epoch and not _can_seek(self.loader):
            self._warn("cannot be told the epoch, so after a restart it may repeat the order of its first ones.")

    def _require_same(self, state: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in filter(state["order"].__contains__, names):
            if (then := state["order"][name]) != (now := self._settings.get(name)):
                change = "other data" if name == "dataset" else f"{name}={then}, and this loader has {name}={now}"
                raise refusal(f"The state was saved with {change}", state)

    def _require_own_rank(self, state: Mapping[str, Any]) -> None:
        if state["rank"] != self._rank:
            raise UsageError(
                f"Rank {self._rank} was given the state of rank {state['rank']}, but with this loader each rank has "
                "a place of its own: save and load each rank's state."
            )

    def _warn(self, text: str) -> None:
        warnings.warn(f"loader={self._settings['loader']} {text}", stacklevel=4)


def settings_of(config: Config, spec: Spec) -> dict[str, Any]:
    """The settings that the state of any loader records."""
    keys = {"seed": spec.seed, "shuffle": spec.shuffle, "batch_size": spec.batch_size, "ranks": spec.world_size}
    return {"loader": config.loader.name, "phase": spec.phase, **keys}


def data_settings_of(config: Config, share: LoaderSpec, ranks: int) -> dict[str, Any]:
    """The further settings that the state of a library's loader records."""
    data = {"dataset": share.manifest.fingerprint, "filter": list(share.classes or [])}
    return data | {"sharding": config.sharding_among(ranks), "bucketing": config.bucketing, "rect": config.rect}


def seek(loader: Any, epoch: int, batches: int = 0, state: Any = None) -> None:
    """Tell a library's loader where its next iteration starts, if it can be told."""
    if isinstance(loader, Buckets):
        loader.epoch, loader = epoch, loader.pools
    if hasattr(loader, "seek"):
        loader.seek(epoch, batches, state)


def refusal(reason: str, state: Mapping[str, Any]) -> UsageError:
    return UsageError(f"{reason}: to start its epoch afresh, call set_epoch({state['epoch']}) instead of loading it.")


def damaged(what: str) -> UsageError:
    return UsageError(f"This state is damaged ({what}): load an earlier checkpoint, or call set_epoch instead.")


def _can_seek(loader: Any) -> bool:
    library = getattr(loader, "pools", loader)
    return hasattr(library, "seek") or library == ()  # () is the loader of a rank without samples


def _checksum(state: Mapping[str, Any]) -> int:
    """Of the place. A loader's own state may be any object, so only its presence counts unless it is text."""
    own = state["library"] if isinstance(state["library"], str) else state["library"] is None
    return zlib.crc32(f"{state['epoch']} {state['batches']} {state['resume']} {own}".encode())


def _require_well_formed(state: Any, settings: Mapping[str, Any]) -> None:
    format = state.get("format") if isinstance(state, Mapping) else None
    if isinstance(format, Integral) and int(format) > _FORMAT:
        raise UsageError("This state is from a later version of loaderbench: upgrade it.")
    if format not in (1, _FORMAT) or state.keys() != (_KEYS if format == 1 else _KEYS | {"checksum"}):
        raise UsageError("load_state_dict takes what this loader's state_dict() returned, and that is not it.")
    for name in ("epoch", "batches", "rank"):
        if not isinstance(state[name], Integral) or isinstance(state[name], bool) or state[name] < 0:
            raise damaged(f"{name} is {state[name]!r}")
    order = state["order"]
    if not isinstance(order, Mapping) or not order.keys() >= _IN_EVERY_ORDER:
        raise damaged("`order` lacks the loader's settings")
    optional = {"phase", "function"} if format == 1 else set()
    if order["loader"] == settings["loader"] and (lacking := settings.keys() - optional - order.keys()):
        raise damaged(f"`order` lacks {min(lacking)}")
    if format == _FORMAT and state["checksum"] != _checksum(state):
        raise damaged("its checksum does not match")


class ResumedByOwnState(Resumable):
    """Leaves it to the loader, through `seek` and `state_dict`. This is what `verify` audits."""

    def __init__(self, loader: Any, rank: int, settings: Mapping[str, Any], resume: Resume) -> None:
        super().__init__(loader, rank, settings)
        self.resume = resume

    @classmethod
    def of_library(cls, adapter: Adapter, share: LoaderSpec, config: Config, basic: Spec) -> "ResumedByOwnState":
        loader = opening.open_share(adapter, replace(share, resumable=True), config)
        knobs = {f"loader.{name}": share.knobs[name] for name in adapter.format_knobs}
        settings = settings_of(config, basic) | data_settings_of(config, share, basic.world_size) | knobs
        can_resume = _can_seek(loader) and not config.bucketing
        return cls(loader, basic.rank, settings, adapter.resume(share) if can_resume else "unsupported")

    @classmethod
    def of_custom(cls, loader: Any, config: Config, basic: Spec, is_audited: bool = False) -> "ResumedByOwnState":
        """Training makes up for an empty pass after a restore. An audit must see that pass."""
        function = str(config.loader.knobs["factory"]).rpartition(":")[2]  # its file may move between restarts
        settings = settings_of(config, basic) | {"function": function}
        resume: Resume = "exact" if opening.has_state(loader) else "unsupported"  # its author's claim
        return cls(_SeekableCustom(loader, skips_empty_pass=not is_audited), basic.rank, settings, resume)

    @property
    def state_is_per_rank(self) -> bool:
        return getattr(self.loader, "state_is_per_rank", False)

    def _batches_from(self, place: Place) -> Iterable[Any]:
        seek(self.loader, place.epoch, place.batches, copy.deepcopy(place.state))
        loader: Iterable[Any] = self.loader
        return loader

    def _state(self) -> Any:
        if self.resume == "unsupported":
            if self._handed_out:
                self._warn("cannot resume within an epoch: a state leads to the start of its epoch.")
            return None
        # A library's next epoch follows from its number, but a user's loader may carry anything over.
        has_moved = self._handed_out or (self._has_just_finished and isinstance(self.loader, _SeekableCustom))
        return self.loader.state_dict() if has_moved and hasattr(self.loader, "state_dict") else self._start.state

    def _place_in(self, state: Mapping[str, Any]) -> Place:
        epoch, batches, own = int(state["epoch"]), int(state["batches"]), state["library"]
        if not batches and own is None:
            return Place(epoch)
        self._require_same(state, self._settings)
        if "unsupported" in (self.resume, state["resume"]):  # which may depend on the workers
            self._warn(f"cannot resume within an epoch, so it starts epoch {epoch} again: {batches} batches repeat.")
            return Place(epoch)
        lacks_checksum = isinstance(self.loader, _SeekableCustom) and state["format"] == 1
        if lacks_checksum and (own is None or batches > (length_of(self.loader.loader) or batches)):
            raise damaged(f"it does not fit batches={batches}")
        if self.state_is_per_rank:
            self._require_own_rank(state)
        if self.resume == "lossy":
            self._warn("may lose or repeat samples in the epoch that it resumes: `loaderbench verify` counts them.")
        return Place(epoch, batches, copy.deepcopy(own))


class _SeekableCustom:
    """A user's loader with the `seek` of a library's. It calls `set_epoch` wherever PyTorch's conventions have one."""

    state_is_per_rank = True

    def __init__(self, loader: Any, skips_empty_pass: bool) -> None:
        self.loader, self._skips_empty_pass = loader, skips_empty_pass
        self._epoch, self._was_restored_between_epochs = 0, False
        self.close = getattr(loader, "close", lambda: None)

    def seek(self, epoch: int, batches: int, state: Any) -> None:
        self._epoch, self._was_restored_between_epochs = epoch, state is not None and not batches
        self._set_epoch()
        try:
            if state is not None:
                self.loader.load_state_dict(state)
        except Exception as error:
            raise UsageError(f"The loader's load_state_dict refused the state: {error!r}") from error

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        first = list(islice(batches, 1))
        # Restored after an epoch's end, some loaders first deliver what is left of that epoch, which is nothing.
        if not first and self._was_restored_between_epochs and self._skips_empty_pass:
            self._set_epoch()
            batches = iter(self.loader)
        while first:
            yield first.pop()
        while (batch := next(batches, self)) is not self:  # a `for` would call iter(), which restarts some iterators
            yield batch

    def _set_epoch(self) -> None:
        parts = [getattr(self.loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
        parts += [getattr(part, "sampler", None) for part in parts[:2] if not hasattr(part, "set_epoch")]
        for part in [self.loader] if hasattr(self.loader, "set_epoch") else parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)  # type: ignore[union-attr]
