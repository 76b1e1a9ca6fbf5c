"""NVIDIA DALI over one file or object per image, with its own reader, decoder and operators."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from loaderbench.datasets.location import S3Access
from loaderbench.errors import Unavailable, UsageError
from loaderbench.loaders.adapter import OWN_OPERATORS, Adapter, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.setup import cuda
from loaderbench.loaders.setup.environments import version_of
from loaderbench.loaders.shared.credentials import refuse_special_access
from loaderbench.loaders.shared.own_operators import refuse_foreign_work

AUTHORITIES = Path("/etc/pki/tls/certs/ca-bundle.crt")  # Red Hat's place, which is compiled into its wheels


def _build(major: int, nvjpeg: str) -> Package:
    """DALI has a distribution for each major version of CUDA. Any of them runs without a GPU."""
    return Package(
        f"nvidia-dali-cuda{major}0",
        modules=("nvidia.dali", "nvidia.dali.plugin.pytorch"),
        requirements=(
            "astunparse==1.6.3",
            "gast==0.7.0",
            "libcst==1.10.0",
            "makefun==1.16.0",
            f"nvidia-libnvcomp-cu{major}==5.3.0.16",
            f"nvidia-nvimgcodec-cu{major}==0.9.0.20",
            nvjpeg,
            f"nvidia-nvjpeg2k-cu{major}==0.11.0.51",
            f"nvidia-nvtiff-cu{major}==0.8.0.82",
            "nvtx==0.2.17",
            "optree==0.20.0",
        ),
        # It would downgrade `packaging`, and works without that.
        without_dependencies=(f"nvidia-dali-cuda{major}0==2.4.0",),
        platforms=("linux-x86_64", "linux-aarch64"),
        environment={"AWS_EC2_METADATA_DISABLED": "true"},
    )


BUILDS = {13: _build(13, "nvidia-nvjpeg==13.3.2.43"), 12: _build(12, "nvidia-nvjpeg-cu12==12.4.0.76")}


def chosen_build() -> Package:
    """The build that is installed, or else the one that suits the driver."""
    installed = [package for package in BUILDS.values() if version_of(package.distribution)]
    package = installed[0] if len(installed) == 1 else _for_driver()
    # An installed build came with its own dependencies, which may be other versions than those above.
    return replace(package, requirements=()) if package in installed else package


def require_driver_for(package: Package) -> None:
    """The build for CUDA 12 runs under any driver that torch runs under."""
    if (needed := _for_driver()) is BUILDS[12] and package.distribution != needed.distribution:
        raise Unavailable(
            f"{package.distribution} cannot use the GPUs here, which need {needed.distribution}: "
            f"run `pip uninstall {package.distribution}`, then `loaderbench install dali`."
        )


def _for_driver() -> Package:
    driver = cuda.driver()
    return BUILDS[13 if driver is None or driver.runs((13, 0)) else 12]


class DALI(Adapter):
    package = chosen_build()
    supports = Support(filter="index", modalities=("image",), resume="exact", optimisations=OWN_OPERATORS)
    positive_knobs = ("reader_prefetch",)

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        refuse_foreign_work("DALI", spec.of_images().work)
        refuse_special_access("DALI", spec.location.s3)
        if spec.device != "cpu":
            require_driver_for(self.package)
        access = spec.location.s3.environment() if spec.location.s3 else {}
        if unset := [name for name, value in access.items() if os.environ.get(name) != value]:
            raise Unavailable(f"DALI takes its access to S3 from the environment alone: export {', '.join(unset)}.")
        if spec.location.s3:
            _require_authorities(spec.location.s3)
        from loaderbench.loaders.dali.loader import DaliLoader

        return DaliLoader(spec.of_images())

    def check(self, knobs: Knobs) -> None:
        if knobs["hw_decoder_load"] > 1:
            raise UsageError("loader.hw_decoder_load is a share of the images: set it between 0 and 1.")

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        # The reader's batches are not decoded yet, but on remote storage reading is the slow part.
        return int(knobs["prefetch"] + knobs["reader_prefetch"]) + 1

    def decoder(self, spec: LoaderSpec) -> str:
        return "dali"


def _require_authorities(access: S3Access) -> None:
    is_checked = (access.endpoint or "https:").startswith("https:") and not os.environ.get("DALI_S3_NO_VERIFY_SSL")
    if is_checked and not AUTHORITIES.exists():
        raise Unavailable(
            f"Over https, DALI trusts only the authorities in {AUTHORITIES}, which does not exist: make it a link to "
            f"{access.ca_bundle or '/etc/ssl/certs/ca-certificates.crt'}."
        )
