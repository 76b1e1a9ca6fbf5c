"""An `S3Access` in the forms that the libraries take."""

from typing import Any

from loaderbench.datasets.location import S3Access
from loaderbench.errors import Unsupported


def for_s3fs(access: S3Access) -> dict[str, Any]:
    keys = {"key": access.access_key, "secret": access.secret_key, "token": access.token}
    return {
        **({"anon": True} if access.anonymous else {"profile": access.profile} if access.renews else keys),
        "requester_pays": access.requester_pays,
        "endpoint_url": access.endpoint,
        "client_kwargs": {"region_name": access.region, "verify": access.ca_bundle},
        "config_kwargs": {"s3": {"addressing_style": access.addressing_style or "auto"}},
    }


def as_in_boto3(access: S3Access, region_key: str = "region_name") -> dict[str, str]:
    """The settings that have a value, under boto3's names. Deep Lake, Hub and Lance differ only in the region's.

    Temporary keys are left out. Either give the library `access.profile`, or pass `access.current()`.
    """
    keys = {
        "aws_access_key_id": access.access_key,
        "aws_secret_access_key": access.secret_key,
        "aws_session_token": access.token,
    }
    values = ({} if access.renews else keys) | {region_key: access.region, "endpoint_url": access.endpoint}
    return {name: value for name, value in values.items() if value}


def refuse_special_access(library: str, access: S3Access | None, can_be_anonymous: bool = False) -> None:
    """For a library whose own client has no option for unsigned requests, or for a bucket whose requester pays."""
    if access and access.anonymous and not can_be_anonymous:
        raise Unsupported(f"{library} cannot send unsigned requests: give it keys, which a public bucket accepts too.")
    if access and access.requester_pays:
        raise Unsupported(f"{library} cannot send the header that storage.requester_pays=true needs.")
