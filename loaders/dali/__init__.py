"""NVIDIA DALI over one file or object per image, with its own reader, decoder and operators."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loaderbench.datasets.location import S3Access
from loaderbench.errors import Unavailable, UsageError
from loaderbench.loaders.adapter import OWN_OPERATORS, Adapter, Knobs, LoaderSpec, Support
from loaderbench.loaders.dali import builds
from loaderbench.loaders.shared.own_operators import refuse_foreign_work

AUTHORITIES = Path("/etc/pki/tls/certs/ca-bundle.crt")  # Red Hat's place, which is compiled into its wheels


class DALI(Adapter):
    package = builds.chosen()
    supports = Support(filter="index", modalities=("image",), resume="exact", optimisations=OWN_OPERATORS)
    positive_knobs = ("reader_prefetch",)

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        refuse_foreign_work("DALI", spec.of_images().work)
        if spec.device != "cpu":
            builds.require_driver_for(self.package)
        access = spec.location.s3.environment() if spec.location.s3 else {}
        if unset := [name for name, value in access.items() if os.environ.get(name) != value]:
            raise Unavailable(f"DALI takes its access to S3 from the environment alone: export {', '.join(unset)}.")
        if spec.location.s3:
            _require_authorities(spec.location.s3)
        from loaderbench.loaders.dali.loader import RankLoader

        return RankLoader(spec.of_images())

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
