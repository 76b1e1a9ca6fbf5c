"""torchdata's nodes over the prepared files, laid out as in its guide to migrating from DataLoader."""

import itertools
import random
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from loaderbench.errors import unknown
from loaderbench.loaders.adapter import Adapter, Knobs, LoaderSpec, Package, Resume, Spec, Support
from loaderbench.loaders.shared.epochs import GeneratorLoader
from loaderbench.loaders.shared.torch_loader import EpochSampler, PlainFiles

METHODS = ("process", "thread")


class TorchData(Adapter):
    package = Package("torchdata", modules=("torchdata.nodes",))
    supports = Support(filter="index", ordered=True, resume="exact")

    def check(self, knobs: Knobs) -> None:
        if knobs["method"] not in METHODS:
            raise unknown("loader.method", knobs["method"], METHODS)

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        # The mapper holds two batches for each worker, and PinMemory one.
        return workers * (2 + int(knobs["prefetch"])) + 1

    def resume(self, spec: LoaderSpec) -> Resume:
        """Its state is a count of batches, which says nothing once they overtake each other."""
        return "exact" if spec.knobs["in_order"] or not spec.shuffle or spec.workers < 2 else "unsupported"

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        import torch

        # torchdata does not seed its worker processes, so each batch is sent to them with a seed.
        seeds = itertools.count(int(torch.randint(2**31, ()))) if _forks(spec) else itertools.repeat(None)
        return GeneratorLoader(partial(_epoch, spec, seeds), EpochSampler(spec))

    def snippet(self, spec: Spec) -> str:
        knobs = spec.knobs
        lines = [
            "from torch.utils.data import DistributedSampler, default_collate",
            "from torchdata import nodes",
            f"order = DistributedSampler(dataset, {'' if spec.world_size > 1 else '1, 0, '}shuffle={spec.shuffle})",
            f"node = nodes.Batcher(nodes.SamplerWrapper(order), {spec.batch_size}, drop_last=False)",
            "def load(ids): return default_collate([dataset[id] for id in ids])",
            f"node = nodes.ParallelMapper(node, load, {spec.workers}, {knobs['in_order']}, {knobs['method']!r})",
            *["node = nodes.PinMemory(node)"] * spec.pin_memory,
            *[f"node = nodes.Prefetcher(node, {spec.workers * knobs['prefetch']})"] * bool(spec.workers),
            "loader = nodes.Loader(node)",
        ]
        return "\n".join(lines)


def _forks(spec: LoaderSpec) -> bool:
    return spec.workers > 0 and spec.knobs["method"] == "process"


def _epoch(spec: LoaderSpec, seeds: Iterator[int | None], sampler: EpochSampler) -> Generator[Any, None, None]:
    """Each epoch gets new nodes, which costs nothing: torchdata starts new workers for each epoch anyway."""
    from torchdata import nodes

    node = nodes.Batcher(nodes.SamplerWrapper(sampler), spec.batch_size, drop_last=False)
    node = nodes.Mapper(node, lambda ids: (ids, next(seeds)))
    node = mapper = nodes.ParallelMapper(
        node,
        partial(_load, PlainFiles(spec)),
        num_workers=spec.workers,
        in_order=spec.knobs["in_order"] or not spec.shuffle,
        method=spec.knobs["method"],
    )
    if spec.pin_memory:
        node = nodes.PinMemory(node)
    if spec.workers:
        node = nodes.Prefetcher(node, spec.workers * spec.knobs["prefetch"])
    node.reset()
    try:
        yield from node
    except BaseException:
        _stop(mapper)
        raise
    finally:
        # A finished mapper lingers as garbage, and the next epoch's workers would fail noisily to join this one's.
        with suppress(AttributeError):
            mapper._it._it._workers.clear()


def _stop(mapper: Any) -> None:
    """End the workers in order. Version 0.11 has no public way, and would end them while their batches are fetched."""
    with suppress(AttributeError):  # there are no workers, or it is another version
        running = mapper._it._it
        running._stop.set()
        if running.in_order:
            running._sort_thread.join(timeout=1)
        running._shutdown()


def _load(files: PlainFiles, order: tuple[list[int], int | None]) -> Any:
    import torch

    ids, seed = order
    if seed is not None:
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
    return files.work.collate([files[id] for id in ids])
