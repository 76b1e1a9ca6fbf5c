"""Epochs that lose and repeat nothing with any library, by recording which ids were delivered.

Whenever an epoch is unfinished, after a restart or because one rank ran out of batches before the others, the library
is opened a second time on just the ids that are left. So it needs no state of its own, and decodes nothing twice.
"""

import base64
import math
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.api import ddp
from loaderbench.datasets.schema import Ints
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import Adapter, LoaderSpec, Spec
from loaderbench.loaders.shared.torch_loader import EpochSampler
from loaderbench.settings import Config
from loaderbench.timing.batches import joined_ids
from loaderbench.trial import opening
from loaderbench.trial.resumable import Place, Resumable, damaged, data_settings_of, refusal, seek, settings_of

_RUN = 10_000  # a rank is dealt neighbouring samples in runs this long, so that it reads few shards but its own
_BATCHES_PER_WORKER = 4  # the fewest that are worth a worker, since each may end with a short batch


class ResumedByIds(Resumable):
    """In training every rank records every rank's ids, so all have the same state, and any can be saved."""

    def __init__(
        self, adapter: Adapter, share: LoaderSpec, config: Config, basic: Spec, peers: ddp.Peers | None
    ) -> None:
        """`peers` are the ranks that train together, if there are several."""
        share = replace(share, resumable=True)
        settings = settings_of(config, basic) | data_settings_of(config, share, basic.world_size)
        super().__init__(opening.open_share(adapter, share, config), basic.rank, settings)
        self._adapter, self._share, self._config, self._sampler = adapter, share, config, EpochSampler(share)
        self._is_in_step = peers is not None
        self._order_is_known = (
            isinstance(getattr(self.loader, "sampler", None), EpochSampler)
            and adapter.supports.ordered
            and adapter.resume(share) == "exact"  # or batches may overtake each other
            and (peers is None or share.world_size > 1)  # with fixed shares, each rank has an order of its own
        )
        self._peers = None if self._order_is_known else peers  # ranks that know each other's ids need not talk
        self._delivered = self._unpacked(None)
        self._running: Generator[Any, None, None] | None = None

    def close(self) -> None:
        self._stop()
        super().close()

    def _stop(self) -> None:
        if self._running:
            self._running.close()

    def _batches_from(self, place: Place) -> Iterable[Any]:
        self._stop()
        self._delivered, self._running = self._unpacked(place.state), self._epoch(place)
        return self._running

    def _epoch(self, place: Place) -> Generator[Any, None, None]:
        if self._peers and len(set(places := self._peers.gather((place.epoch, place.batches)))) > 1:
            raise UsageError(f"The ranks are at different epochs or batches, {places}: load one state on all of them.")
        share, ids, steps = self._share, self._sampler.ids, place.batches
        if not place.batches:
            seek(self.loader, place.epoch)
            is_predicted = self._order_is_known and share.world_size > 1
            steps += yield from self._deliver(self.loader, self._sampler.order(place.epoch) if is_predicted else None)
        while self._on_every_rank((left := np.count_nonzero(~self._delivered[ids])) >= share.world_size):
            order = self._left(place.epoch)
            with self._opened_on(order, place.epoch) as rest:
                if not (more := (yield from self._deliver(rest, order))):
                    raise RuntimeError(f"{self._config.loader.name} does not deliver the last {left:,} samples.")
            steps += more
        if self._is_in_step and not steps:
            raise ddp.too_many_ranks()
        if left and share.rank == 0:
            ddp.warn_of_dropped(int(left), "samples")

    def _deliver(self, loader: Iterable[Any], order: Ints | None) -> Generator[Any, None, int]:
        """Hand out batches while every rank has one, and return their number. `order` has all ranks' ids."""
        batches = iter(loader)
        for step in count():
            batch = next(batches, ddp.END)
            ids = self._ids_of_step(joined_ids([None if batch is ddp.END else batch["id"]]), order, step)
            if ids is None:
                break
            self._delivered[ids] = True
            yield batch
        return step

    def _ids_of_step(self, own: Ints, order: Ints | None, step: int) -> Ints | None:
        """The ids that all ranks deliver in this step, or None if one of them has run out."""
        share = self._share
        if self._peers:
            return self._peers.gather_ids(own, share.batch_size)
        if share.world_size == 1 or order is None:
            return own if len(own) else None
        ids = order[step * share.world_size * share.batch_size :][: share.world_size * share.batch_size]
        if not np.array_equal(own, ids[share.rank :: share.world_size]):
            raise RuntimeError(f"{self._config.loader.name} does not deliver its sampler's order, as it declares.")
        return ids if len(ids) >= share.world_size else None

    def _on_every_rank(self, holds: Any) -> bool:
        return self._peers.all(holds) if self._peers else bool(holds)

    def _left(self, epoch: int) -> Ints:
        """The undelivered ids: in the epoch's order if the library can be given one, or else as they are stored."""
        order = (
            self._sampler.order(epoch) if self._adapter.supports.ordered else self._adapter.stored_order(self._share)
        )
        return order[~self._delivered[order]]

    @contextmanager
    def _opened_on(self, left: Ints, epoch: int) -> Iterator[Iterable[Any]]:
        """A second loader, of this rank's part of `left`. The ranks' parts differ by one sample at most."""
        share, is_ordered = self._share, self._adapter.supports.ordered
        if is_ordered:
            own = left[share.rank :: share.world_size]
        else:
            runs = np.array_split(left, share.world_size * math.ceil(len(left) / (share.world_size * _RUN)))
            own = np.sort(np.concatenate(runs[share.rank :: share.world_size]))
        workers = min(share.workers, math.ceil(len(own) / (_BATCHES_PER_WORKER * share.batch_size)))
        with ExitStack() as cleanup:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="loaderbench-")))
            spec = replace(share, subset=own, rank=0, world_size=1, workers=workers, scratch=scratch)
            loader = opening.open_share(
                self._adapter, replace(spec, shuffle=share.shuffle and not is_ordered), self._config
            )
            cleanup.callback(getattr(loader, "close", lambda: None))
            seek(loader, epoch)
            yield loader

    def _state(self) -> str | None:
        return _packed(self._delivered) if self._handed_out else self._start.state

    def _place_in(self, state: Mapping[str, Any]) -> Place:
        epoch, batches = int(state["epoch"]), int(state["batches"])
        if not batches:
            return Place(epoch)
        self._require_same(state, ["dataset", "filter", "seed", "shuffle", "sharding"])
        if self._settings["sharding"]:  # a rank keeps to its fixed share, which depends on these
            self._require_same(state, ["ranks", "batch_size", "rect"])
        if state["format"] == 1:
            return Place(epoch, batches, self._from_count(state))
        if self._settings["sharding"] and not self._is_in_step:  # in validation, a rank knows only its own ids
            self._require_own_rank(state)
        return Place(epoch, batches, state["library"])

    def _from_count(self, state: Mapping[str, Any]) -> str:
        """A state of format 1 has only a count of batches, which gives the ids if the order is known."""
        if not self._order_is_known or state["resume"] != "exact" or state["order"]["bucketing"]:
            raise refusal("This state is from an earlier version, and does not tell which samples were read", state)
        self._require_same(state, ["ranks", "batch_size"])
        order, per_step = self._sampler.order(state["epoch"]), self._share.world_size * self._share.batch_size
        if state["batches"] > (most := math.ceil(len(order) / per_step)):
            raise damaged(f"batches is {state['batches']}, and an epoch has {most}")
        delivered = self._unpacked(None)
        delivered[order[: state["batches"] * per_step]] = True
        return _packed(delivered)

    def _unpacked(self, state: str | None) -> NDArray[np.bool_]:
        """Whether each id of the dataset was delivered."""
        if state is None:
            return np.zeros(len(self._share.manifest), np.bool_)
        bits = np.frombuffer(base64.b64decode(state), np.uint8)
        return np.unpackbits(bits, count=len(self._share.manifest)).view(np.bool_)


def _packed(delivered: NDArray[np.bool_]) -> str:
    """A bit for each id, as text so that a state fits in JSON. Shuffled bits would not compress."""
    return base64.b64encode(np.packbits(delivered).data).decode()
