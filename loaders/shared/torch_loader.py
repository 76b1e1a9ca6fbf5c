"""PyTorch's DataLoader, set up alike for the many libraries that are built on it."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from loaderbench.datasets.schema import Batch, Ints, Sample
from loaderbench.loaders.adapter import LoaderSpec, Spec


class EpochSampler:
    """This rank's ids, in a new order on each pass: PyTorch's DistributedSampler, without its padding.

    Args:
        spec: Gives the seed, the rank and whether to shuffle.
        ids: The ids of all ranks together, if the library has selected them. By default `spec.ids()`.
    """

    def __init__(self, spec: LoaderSpec, ids: Any = None) -> None:
        self.spec = spec
        self.ids: Ints = spec.ids() if ids is None else np.asarray(ids)
        self.epoch = self._skipped = 0

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        """Choose where the next pass starts. Nothing is read to get there.

        Args:
            epoch: Counted from 0.
            batches: How many of its first batches to leave out.
            state: Ignored, since the order follows from the seed and the epoch.
        """
        self.epoch, self._skipped = epoch, batches * self.spec.batch_size

    def order(self, epoch: int) -> Ints:
        """That epoch's ids, before they are dealt to the ranks."""
        return np.random.default_rng([self.spec.seed, epoch]).permutation(self.ids) if self.spec.shuffle else self.ids

    def __len__(self) -> int:
        return len(range(self.spec.rank, len(self.ids), self.spec.world_size))

    def __iter__(self) -> Iterator[int]:
        # A generator, so that an iterator which is made and never read uses up no epoch.
        ids = self.order(self.epoch)[self.spec.rank :: self.spec.world_size][self._skipped :]
        self._skipped, self.epoch = 0, self.epoch + 1
        yield from ids.tolist()


class PlainFiles:
    """A map-style dataset: payloads come from the prepared files, and the rest of each row from the manifest."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.location, self.manifest, self.work = spec.location, spec.manifest, spec.work

    def __len__(self) -> int:
        return len(self.manifest)

    def __getitem__(self, id: int) -> Sample:
        return self.sample(id, self.read(id))

    def read(self, id: int) -> bytes:
        return self.manifest.read(self.location, id)

    def sample(self, id: int, payload: bytes) -> Sample:
        return self.work.process(self.manifest.row(id, payload))


def loader_options(spec: LoaderSpec) -> dict[str, Any]:
    """DataLoader's arguments, from the spec and the knobs `prefetch` and `persistent_workers`, or its defaults."""
    return _plain_options(spec) | {"collate_fn": spec.work.collate}


def loader_snippet(spec: Spec) -> str:
    """Python code that calls DataLoader with the same arguments, on a map-style `dataset`."""
    imports, order, reminder = "DataLoader", f"shuffle={spec.shuffle}", ""
    if spec.world_size > 1:
        imports, order = "DataLoader, DistributedSampler", f"sampler=DistributedSampler(dataset, {order})"
        reminder = "  # call loader.sampler.set_epoch(epoch) before each epoch" * spec.shuffle
    options = ", ".join(f"{name}={value!r}" for name, value in _plain_options(spec).items())
    arguments = f"    dataset, {order},\n    {options},\n"
    return f"from torch.utils.data import {imports}\nloader = DataLoader(\n{arguments}){reminder}"


def _plain_options(spec: Spec) -> dict[str, Any]:
    options = {"batch_size": spec.batch_size, "num_workers": spec.workers, "pin_memory": spec.pin_memory}
    if spec.workers:
        options["prefetch_factor"] = spec.knobs.get("prefetch", 2)
        options["persistent_workers"] = spec.knobs.get("persistent_workers", False)
    return options


def data_loader(dataset: Any, spec: LoaderSpec, **options: Any) -> Iterable[Any]:
    """PyTorch's DataLoader with the spec's settings. With an `EpochSampler` it can `seek`, and so resumes exactly.

    Args:
        dataset: Gives what `spec.work.process` returns.
        spec: Gives the batch size, the workers and the collation, and the knobs `prefetch` and `persistent_workers`.
        options: Further arguments of DataLoader, such as `sampler`. They replace the spec's.
    """
    from torch.utils.data import DataLoader

    loader: Any = DataLoader(dataset, **loader_options(spec) | options)
    sampler = getattr(loader.sampler, "sampler", loader.sampler)  # also within a BatchSampler
    if isinstance(sampler, EpochSampler):
        loader.seek = sampler.seek
    return cast(Iterable[Any], loader)


def pinned(device: str, batch: Batch) -> Batch:
    """The batch in page-locked memory, for libraries that do not pin. Call it off the training thread."""
    import torch
    from torch.utils._pytree import tree_map_only

    with torch.cuda.device(device):  # a new thread would otherwise make a context on the first GPU
        return cast(Batch, tree_map_only(torch.Tensor, torch.Tensor.pin_memory, batch))
