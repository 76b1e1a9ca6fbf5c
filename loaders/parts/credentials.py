"""The access to a store, under the names that libraries have for its parts."""

from typing import Any

from loaderbench.datasets.location import S3Access


def for_s3fs(access: S3Access) -> dict[str, Any]:
    return {
        "key": access.access_key,
        "secret": access.secret_key,
        "token": access.token,
        "endpoint_url": access.endpoint,
        "client_kwargs": {"region_name": access.region},
    }


def as_in_boto3(access: S3Access, region_key: str = "region_name") -> dict[str, str]:
    """Those that are set. Deep Lake and Hub use boto3's names too, except for the region's."""
    values = {
        "aws_access_key_id": access.access_key,
        "aws_secret_access_key": access.secret_key,
        "aws_session_token": access.token,
        region_key: access.region,
        "endpoint_url": access.endpoint,
    }
    return {name: value for name, value in values.items() if value}
