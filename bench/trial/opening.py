"""From a configuration to an open loader."""

import gc
import importlib
import os
import random
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loaderbench import user_code
from loaderbench.datasets.modality import DECODER_MODULES, find_modality
from loaderbench.datasets.padding import Buckets, Pooled
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints
from loaderbench.loaders.adapter import Adapter, LoaderSpec, Spec
from loaderbench.loaders.registry import Custom, find_adapter
from loaderbench.settings import Config
from loaderbench.trial.job import Data


def share(ids: Ints, sharding: str, rank: int, ranks: int, batch_size: int) -> Ints:
    if sharding == "strided":
        return ids[rank::ranks]
    if sharding == "rank0":
        return ids if rank == 0 else ids[:0]
    # One block of whole batches, the same batches as on a single rank. The first ranks take the remainder.
    each, remainder = divmod(-(-len(ids) // batch_size), ranks)
    first = rank * each + min(rank, remainder)
    return ids[first * batch_size : (first + each + (rank < remainder)) * batch_size]


def basic_spec(config: Config, rank: int, size: int, seed: int, device: str) -> Spec:
    return Spec(
        batch_size=config.batch_size,
        workers=config.workers,
        rank=rank,
        world_size=size,
        seed=seed,
        shuffle=config.shuffle,
        phase=config.phase,
        device=device,
        knobs=config.loader.knobs,
    )


def loader_spec(config: Config, data: Data, basic: Spec, scratch: Path) -> LoaderSpec:
    manifest = Prepared.open(data.samples.folder).manifest
    scratch.mkdir(exist_ok=True)
    return LoaderSpec(
        **vars(basic),
        location=data.location,
        files=data.files,
        manifest=manifest,
        work=find_modality(manifest.schema.modality).work(config, manifest),
        scratch=scratch,
        classes=data.samples.classes,
    )


def sharded(spec: LoaderSpec, config: Config) -> LoaderSpec:
    """The spec of this rank's share, where loaderbench shards the samples and not the library."""
    sharding = config.sharding_among(spec.world_size)
    if sharding is None:
        return spec
    ids = spec.manifest.by_shape(spec.ids()) if config.rect else spec.ids()
    scratch = spec.scratch / f"rank-{spec.rank}"  # each rank now believes itself alone
    scratch.mkdir(exist_ok=True)
    subset = share(ids, sharding, spec.rank, spec.world_size, spec.batch_size)
    return replace(spec, subset=subset, rank=0, world_size=1, scratch=scratch)


def pooled(spec: LoaderSpec, config: Config) -> LoaderSpec:
    """What the library is asked for: with bucketing, several batches at a time."""
    if not config.bucketing:
        return spec
    return replace(spec, batch_size=config.pool * spec.batch_size, work=Pooled(spec.work, spec.batch_size))


def open_share(adapter: Adapter, spec: LoaderSpec, config: Config) -> Iterable[Any]:
    if spec.subset is not None and not len(spec.subset):
        return ()
    _keep_garbage_from_workers()
    loader = adapter.open(pooled(spec, config))
    return Buckets(loader, spec.seed if spec.shuffle else None) if config.bucketing else loader


@cache
def _keep_garbage_from_workers() -> None:
    """A forked worker aborts if it collects a pinned or CUDA tensor that an earlier epoch left in a cycle."""
    os.register_at_fork(after_in_child=gc.freeze)


def import_library(adapter: Adapter, decoder: str = "pil") -> str:
    """Import before the clock starts, and return the version that this process really has."""
    for module in (*adapter.package.modules, *filter(None, [DECODER_MODULES.get(decoder)])):
        importlib.import_module(module)
    return metadata.version(adapter.package.distribution)


def code_of(config: Config) -> dict[str, str]:
    """The hash of each file of the user's own that this process has imported or may import, by its path."""
    choices = (config.loader, config.model, config.transform)
    references = [choice.knobs.get(knob) for choice in choices for knob in ("factory", "adapter")]
    adapter = find_adapter(config.loader.name, config.loader.knobs.get("adapter"))
    own, named = adapter.code(config.loader.knobs) if isinstance(adapter, Custom) else ([], None)
    references += own
    if not any(references):
        return {}
    files = [*user_code.source_files(*filter(None, references), further=named), *user_code.imported()]
    return {str(file): user_code.file_hash(file) for file in files if file.is_file()}


def seed_rank(seed: int, rank: int) -> None:
    own = int(np.random.SeedSequence([seed, rank]).generate_state(1)[0])
    random.seed(own)
    np.random.seed(own)
    torch.manual_seed(own)
