"""Access to a store: its credentials, resolved in the parent so that no trial searches for them, and why it failed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from loaderbench.datasets.location import S3Access
from loaderbench.errors import UsageError
from loaderbench.storage.secrets import VARIABLES, remember, scrub
from loaderbench.storage.settings import Store

KEYS = "check storage.access_key and storage.secret_key, the AWS variables or storage.profile"
CAUSES = {
    "InvalidAccessKeyId": f"Wrong access key for {{place}} ({{code}}): {KEYS}.",
    "SignatureDoesNotMatch": f"Wrong secret key for {{place}} ({{code}}): {KEYS}.",
    "ExpiredToken": "The credentials for {place} have expired ({code}): sign in again.",
    "AccessDenied": "Access to {place} is denied ({code}): the key must be allowed to {rights} there.",
    "NoSuchBucket": "The bucket of {place} does not exist ({code}): create it or correct {key}.",
    "XMinioStorageFull": "The disk behind {place} is full ({code}): free space or set data_dir.",
}


class StorageError(Exception):
    """The store could not be started, reached or filled. The message names the cause."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.is_wrong_key = code in ("InvalidAccessKeyId", "SignatureDoesNotMatch")


@contextmanager
def explained(place: str, is_source: bool = False) -> Iterator[None]:
    """Turn boto3's errors about `place` into a StorageError. A source is `dataset.path`, which is only read."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError, OSError) as error:
        message, code = _cause(error, place, is_source)
        raise StorageError(scrub(message), code) from None


def _cause(error: BaseException, place: str, is_source: bool) -> tuple[str, str | None]:
    """The message, and the store's own code for the error."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, ConnectionRefusedError):
            return f"Connection refused by {place}: start the server or correct storage.endpoint.", None
        if isinstance(reply := getattr(link, "response", None), dict) and "Error" in reply:
            code, status = reply["Error"].get("Code"), reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if code in CAUSES:
                rights, key = (
                    ("list and read", "dataset.path") if is_source else ("list, read and write", "storage.url")
                )
                return CAUSES[code].format(place=place, code=code, rights=rights, key=key), code
            return f"The server of {place} replied {status}: {link}", code
        link = link.__cause__ or link.__context__
    return f"Cannot use {place}: {error}", None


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
        from botocore.config import Config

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
            bundle = core.get_config_variable("ca_bundle")
            self.ca_bundle = str(Path(bundle).expanduser().absolute()) if bundle else None
            if self.ca_bundle and not Path(self.ca_bundle).exists():
                raise StorageError(f"{bundle} does not exist: correct the profile's ca_bundle, or AWS_CA_BUNDLE.")
            # These clients only say what the profile and the environment have set.
            chosen, default = (
                session.client("s3", self.region, config=Config(ignore_configured_endpoint_urls=ignored)).meta
                for ignored in (False, True)
            )
            named = None if chosen.endpoint_url == default.endpoint_url else chosen.endpoint_url.rstrip("/")
            self.endpoint: str | None = store.endpoint or named
            style = (chosen.config.s3 or {}).get("addressing_style")
            self.addressing_style: str | None = style if style in ("path", "virtual") else None

    def access(self) -> S3Access:
        """Keys that are good now. boto3 renews those that are within 15 minutes of expiring."""
        with explained(self.store.url):
            keys = self.source.get_frozen_credentials()
        remember(keys.access_key, keys.secret_key, keys.token)
        place = self.region, self.endpoint, self.store.bucket
        return S3Access(keys.access_key, keys.secret_key, keys.token, *place, self.addressing_style, self.ca_bundle)

    def lasting_access(self) -> S3Access:
        """For a training run, which outlasts temporary keys. It runs in the user's own environment, so it can renew."""
        from botocore.credentials import RefreshableCredentials

        profile = None if any(given_keys()) else self.store.profile
        return replace(self.access(), renews=isinstance(self.source, RefreshableCredentials), profile=profile)
