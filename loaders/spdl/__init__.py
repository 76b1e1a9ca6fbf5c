"""SPDL: a pipeline of threads over the prepared files."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from loaderbench.loaders.adapter import Adapter, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.epochs import Running
from loaderbench.loaders.shared.torch_loader import EpochSampler, PlainFiles


class Spdl(Adapter):
    package = Package(
        "spdl", modules=("spdl.pipeline",), requirements=("spdl==0.8.0", "spdl-core==0.8.0", "spdl-io==0.8.0")
    )
    supports = Support(filter="index", ordered=True, optimisations=("decoder=native",))
    positive_knobs = ("downloads",)

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        # Beside the sink, four stages hold a batch each and three queues two; the rest are samples around the decoders.
        return int(knobs["prefetch"]) + 10 + -(-(2 * max(workers, 1) + 3) // batch_size)

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        if spec.work.decoder == "native":
            from loaderbench.loaders.spdl.images import with_own_decoder

            spec = replace(spec, work=with_own_decoder(spec.of_images().work))
        return Running(partial(_epoch, spec, PlainFiles(spec)), EpochSampler(spec))

    def decoder(self, spec: LoaderSpec) -> str:
        return "spdl" if spec.work.decoder == "native" else spec.work.decoder

    def pixel_tolerance(self, spec: LoaderSpec) -> float:
        # FFmpeg scales the colour planes as they are stored, often at half the size.
        return 4.0 if spec.work.decoder == "native" else super().pixel_tolerance(spec)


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
            spec.location.s3.client()  # here, or each thread would make its own
            builder.pipe(lambda id: (id, files.read(id)), concurrency=downloads, output_order=order)
            decode(lambda fetched: files.sample(*fetched))
        builder.aggregate(spec.batch_size).pipe(spec.work.collate, executor=workers)
        if spec.pin_memory and spec.work.decoder == "native":
            from spdl.io import transfer_tensor_h2d

            builder.pipe(transfer_tensor_h2d, executor=copying)
        elif spec.pin_memory:
            builder.pipe(partial(_pin, spec.device), executor=workers)
        # By default a sample that fails is logged and left out.
        pipeline = builder.add_sink(spec.knobs["prefetch"]).build(num_threads=downloads, max_failures=0)
        try:
            with pipeline.auto_stop():
                yield from pipeline.get_iterator()
        except PipelineFailure as failure:  # which says only that some stage failed
            first = failure.exceptions[0]
            raise first.__cause__ or first from None


def _pin(device: str, batch: dict[str, Any]) -> dict[str, Any]:
    import torch

    with torch.cuda.device(device):
        return {name: value.pin_memory() if torch.is_tensor(value) else value for name, value in batch.items()}
