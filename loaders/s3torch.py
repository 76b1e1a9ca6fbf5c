"""Amazon's S3 Connector for PyTorch: its map-style dataset over one object per sample, in PyTorch's DataLoader."""

import os
from collections.abc import Iterable
from typing import Any

from loaderbench.datasets.location import S3Access
from loaderbench.errors import Unsupported, UsageError
from loaderbench.loaders.adapter import Adapter, LoaderSpec, Package, Support
from loaderbench.loaders.shared.credentials import refuse_special_access
from loaderbench.loaders.shared.torch_loader import EpochSampler, PlainFiles, data_loader


class S3Torch(Adapter):
    package = Package(
        "s3torchconnector",
        modules=("s3torchconnector",),
        requirements=("s3torchconnector==1.5.0", "s3torchconnectorclient==1.5.0"),
        environment={"AWS_EC2_METADATA_DISABLED": "true"},
    )
    supports = Support(filter="index", local=False, ordered=True, resume="exact")
    positive_knobs = ("throughput_target_gbps", "max_attempts")

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        access = spec.location.s3
        if access is None:
            raise Unsupported("The S3 connector reads only object storage: use storage=minio or storage=s3.")
        if spec.manifest.is_packed:
            raise Unsupported("The S3 connector's datasets read one object per sample, and these samples share one.")
        refuse_special_access("The S3 connector", access, can_be_anonymous=True)
        # Trials export the keys. In open_loader's process the connector would otherwise send the user's keys for AWS.
        finds_keys = access.profile or access.renews or os.environ.get("AWS_ACCESS_KEY_ID") == access.access_key
        if access.endpoint and not (finds_keys or access.anonymous):
            raise UsageError(
                f"The S3 connector takes its keys from the environment: set AWS_ACCESS_KEY_ID and "
                f"AWS_SECRET_ACCESS_KEY to those for {access.endpoint}."
            )
        return data_loader(_S3Objects(spec, access), spec, sampler=EpochSampler(spec))


class _S3Objects(PlainFiles):
    def __init__(self, spec: LoaderSpec, access: S3Access) -> None:
        from s3torchconnector import S3ClientConfig, S3MapDataset

        super().__init__(spec)
        self.positions = {id: position for position, id in enumerate(spec.ids().tolist())}
        self.objects = S3MapDataset.from_objects(
            [spec.location.url(spec.manifest.key(id)) for id in self.positions],
            region=access.region,
            endpoint=access.endpoint,
            s3client_config=S3ClientConfig(
                throughput_target_gbps=spec.knobs["throughput_target_gbps"],
                max_attempts=spec.knobs["max_attempts"],
                force_path_style=access.is_path_style,
                unsigned=access.anonymous,
                profile=access.profile,
            ),
        )
        len(self.objects)  # parses the URIs once, rather than in every worker

    def read(self, id: int) -> bytes:
        payload: bytes = self.objects[self.positions[id]].read()
        return payload
