"""Resolves the way into someone's store here, in the parent, so that no trial has to search for credentials."""

import os

from loaderbench.datasets.errors import UsageError
from loaderbench.datasets.location import S3Access
from loaderbench.storage.errors import StorageError, explained
from loaderbench.storage.secrets import VARIABLES, remember
from loaderbench.storage.settings import Store


def given_keys() -> tuple[str | None, ...]:
    """The access key, secret key and token that came as overrides."""
    access_key, secret_key, token = (os.environ.get(name) or None for name in VARIABLES.values())
    if (access_key or secret_key or token) and not (access_key and secret_key):
        raise UsageError("storage.access_key and storage.secret_key go together: give both, or neither.")
    return access_key, secret_key, token


class Credentials:
    """Keys given as overrides, or else what boto3's chain finds: variables, profiles, SSO, roles."""

    def __init__(self, store: Store) -> None:
        import boto3
        import botocore.session

        self.store = store
        with explained(store.url):
            core = botocore.session.Session()
            session = boto3.Session(*given_keys(), store.region, core, store.profile)
            if store.name == "minio":  # a cloud machine's own role is no key to MinIO, and is not to be shown to it
                for provider in ("iam-role", "container-role"):
                    core.get_component("credential_provider").remove(provider)
            self.source = session.get_credentials()
            if self.source is None:
                raise StorageError(
                    f"No credentials for {store.url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                    "storage.profile, or storage.access_key and storage.secret_key."
                )
            self.region: str = store.region or os.environ.get("AWS_REGION") or session.region_name or "us-east-1"
            self.endpoint = store.endpoint
            if self.endpoint is None:  # the profile or the environment may name one
                found: str = session.client("s3", self.region).meta.endpoint_url
                self.endpoint = None if found.endswith((".amazonaws.com", ".amazonaws.com.cn")) else found.rstrip("/")

    def access(self) -> S3Access:
        """Keys that are good now. boto3 renews those that are within 15 minutes of expiring."""
        with explained(self.store.url):
            keys = self.source.get_frozen_credentials()
        remember(keys.access_key, keys.secret_key, keys.token)
        return S3Access(keys.access_key, keys.secret_key, keys.token, self.region, self.endpoint)
