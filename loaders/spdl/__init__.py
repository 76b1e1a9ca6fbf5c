"""SPDL: a pipeline of threads over the prepared files."""

import subprocess
import sys
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

from loaderbench.loaders.adapter import Adapter, Keys, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.epochs import GeneratorLoader
from loaderbench.loaders.shared.own_operators import may_default_to_own_decoder
from loaderbench.loaders.shared.torch_loader import EpochSampler, PlainFiles, pinned


class Spdl(Adapter):
    package = Package(
        "spdl", modules=("spdl.pipeline",), requirements=("spdl==0.8.0", "spdl-core==0.8.0", "spdl-io==0.8.0")
    )
    supports = Support(filter="index", ordered=True, optimisations=("decoder=native",))
    positive_knobs = ("downloads",)

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        # Beside the sink, four stages hold a batch each and three queues two; the rest are samples around the decoders.
        return int(knobs["prefetch"]) + 10 + -(-(2 * max(workers, 1) + 3) // batch_size)

    def normalise(self, keys: Keys) -> Keys:
        is_native = keys["decoder"] == "native" or (may_default_to_own_decoder(keys) and _has_ffmpeg())
        if not is_native:
            return {"loader.upsample_chroma": None}
        return {"decoder": "native", "loader.upsample_chroma": keys["loader.upsample_chroma"] is not False}

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        if spec.work.decoder == "native":
            from loaderbench.loaders.spdl.decoder import with_own_decoder

            spec = replace(spec, work=with_own_decoder(spec.of_images()))
        return GeneratorLoader(partial(_epoch, spec, PlainFiles(spec)), EpochSampler(spec))

    def decoder(self, spec: LoaderSpec) -> str:
        return "spdl" if spec.work.decoder == "native" else spec.work.decoder


@cache
def _has_ffmpeg() -> bool:
    """Asked in another process, since loading SPDL's extension takes over this one's signal handlers."""
    probe = [sys.executable, "-P", "-c", "from spdl.io.utils import get_ffmpeg_versions; get_ffmpeg_versions()"]
    return subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def _epoch(spec: LoaderSpec, files: PlainFiles, sampler: EpochSampler) -> Generator[Any, None, None]:
    import torch
    from spdl.pipeline import PipelineBuilder, PipelineFailure

    threads = max(spec.workers, 1)
    downloads = spec.knobs["downloads"] if spec.workers else 1
    order = "completion" if spec.shuffle else "input"
    with (
        ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as workers,
        ThreadPoolExecutor(1) as copying,  # the transfer keeps a stream for each thread that it runs on
    ):
        builder = PipelineBuilder().add_source(sampler)
        decode = partial(builder.pipe, concurrency=threads, executor=workers, output_order=order)
        if spec.location.s3 is None:
            decode(files.__getitem__)
        else:
            spec.location.s3.client()  # made once, before the threads ask for it
            builder.pipe(lambda id: (id, files.read(id)), concurrency=downloads, output_order=order)
            decode(lambda fetched: files.sample(*fetched))
        builder.aggregate(spec.batch_size).pipe(spec.work.collate, executor=workers)
        if spec.pin_memory and spec.work.decoder == "native":
            from spdl.io import transfer_tensor_h2d

            builder.pipe(transfer_tensor_h2d, executor=copying)
        elif spec.pin_memory:
            builder.pipe(partial(pinned, spec.device), executor=workers)
        # By default a sample that fails is logged and left out.
        pipeline = builder.add_sink(spec.knobs["prefetch"]).build(num_threads=downloads, max_failures=0)
        try:
            with pipeline.auto_stop():
                yield from pipeline.get_iterator()
        except PipelineFailure as failure:  # which says only that some stage failed
            first = failure.exceptions[0]
            raise first.__cause__ or first from None
