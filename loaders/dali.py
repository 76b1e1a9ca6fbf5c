"""NVIDIA DALI over one file or object per image, with its own reader, decoder and operators."""

import os
from collections.abc import Iterable
from typing import Any

from loaderbench.datasets.errors import Unavailable, UsageError
from loaderbench.loaders.adapter import Adapter, Knobs, Support
from loaderbench.loaders.package import Package
from loaderbench.loaders.parts.own_operators import refuse_foreign_work
from loaderbench.loaders.spec import LoaderSpec


class DALI(Adapter):
    package = Package(
        "nvidia-dali-cuda130",
        modules=("nvidia.dali", "nvidia.dali.plugin.pytorch"),
        requirements=(
            "astunparse==1.6.3",
            "gast==0.7.0",
            "libcst==1.10.0",
            "makefun==1.16.0",
            "nvidia-libnvcomp-cu13==5.3.0.16",
            "nvidia-nvimgcodec-cu13==0.9.0.20",
            "nvidia-nvjpeg==13.3.2.43",
            "nvidia-nvjpeg2k-cu13==0.11.0.51",
            "nvidia-nvtiff-cu13==0.8.0.82",
            "nvtx==0.2.17",
            "optree==0.20.0",
        ),
        without_dependencies=("nvidia-dali-cuda130==2.4.0",),  # it would downgrade `packaging`, and works without that
        platforms=("linux-x86_64", "linux-aarch64"),
        environment={"AWS_EC2_METADATA_DISABLED": "true"},
    )
    supports = Support(filter="index")
    positive_knobs = ("reader_prefetch",)

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        refuse_foreign_work("DALI", spec.work)
        access = spec.location.s3.environment() if spec.location.s3 else {}
        if unset := [name for name, value in access.items() if os.environ.get(name) != value]:
            raise Unavailable(f"DALI takes its access to S3 from the environment alone: export {', '.join(unset)}.")
        from loaderbench.loaders.parts.dali_loader import RankLoader

        return RankLoader(spec)

    def check(self, knobs: Knobs) -> None:
        if knobs["hw_decoder_load"] > 1:
            raise UsageError("loader.hw_decoder_load is a share of the images: set it between 0 and 1.")

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        # The reader's batches are not decoded yet, but on remote storage reading is the slow part.
        return int(knobs["prefetch"] + knobs["reader_prefetch"]) + 1

    def decoder(self, spec: LoaderSpec) -> str:
        return "dali"
