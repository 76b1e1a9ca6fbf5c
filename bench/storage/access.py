"""Access to a store: its credentials, resolved in the parent so that no trial searches for them, and why it failed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from loaderbench.datasets.location import ArchivedError, S3Access
from loaderbench.errors import UsageError
from loaderbench.storage.secrets import VARIABLES, remember, scrub
from loaderbench.storage.settings import Store

log = logging.getLogger(__name__)

LEAST_LIFETIME_S = 45 * 60  # of a trial's keys, where their source gives that much. A role's last an hour by default

_CHECK_KEYS = "check storage.access_key and storage.secret_key, the AWS variables or storage.profile"
_GIVE_KEYS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, storage.profile, or storage.access_key and storage.secret_key"
)
_CAUSES = {
    "InvalidAccessKeyId": f"Wrong access key for {{place}} ({{code}}): {_CHECK_KEYS}.",
    "SignatureDoesNotMatch": f"Wrong secret key for {{place}} ({{code}}): {_CHECK_KEYS}.",
    "ExpiredToken": "The credentials for {place} have expired ({code}): sign in again.",
    "AccessDenied": "Access to {place} is denied ({code}): {remedy}.",
    "NoSuchBucket": "The bucket of {place} does not exist ({code}): create it or correct {key}.",
    "XMinioStorageFull": "The disk behind {place} is full ({code}): free space or set data_dir.",
}


class StorageError(Exception):
    """The store could not be started, reached or filled. The message names the cause, and `code` is the store's own."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_wrong_key(self) -> bool:
        return self.code in ("InvalidAccessKeyId", "SignatureDoesNotMatch")


@contextmanager
def explained(store: Store, access: S3Access | None = None) -> Iterator[None]:
    """Turn boto3's errors into a StorageError."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ArchivedError as error:
        raise StorageError(str(error)) from None
    except (Boto3Error, BotoCoreError, ClientError, OSError) as error:
        message, code = _cause(error, store, access)
        raise StorageError(scrub(message), code) from None


def _cause(error: BaseException, store: Store, access: S3Access | None) -> tuple[str, str | None]:
    """The message, and the store's own code for the error."""
    place = f"{store.url} at {access.endpoint}" if access and access.endpoint else store.url
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ConnectionRefusedError):
            return f"Connection refused by {place}: start the server or correct storage.endpoint.", None
        if isinstance(reply := getattr(cause, "response", None), dict) and "Error" in reply:
            code, status = reply["Error"].get("Code"), reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if code in _CAUSES:
                key, remedy = "dataset.path" if store.is_source else "storage.url", _remedy_for_denial(store, access)
                return _CAUSES[code].format(place=place, code=code, remedy=remedy, key=key), code
            return f"The server of {place} replied {status}: {cause}", code
        cause = cause.__cause__ or cause.__context__
    return f"Cannot use {place}: {error}", None


def _remedy_for_denial(store: Store, access: S3Access | None) -> str:
    """S3 answers a missing right and a missing consent to pay alike."""
    rights = "list and read" if store.is_source else "list, read and write"
    if store.anonymous:
        return f"not everyone may {rights} there, so leave out storage.anonymous"
    if access and access.anonymous:
        return f"it is not public and no credentials were found, so {_GIVE_KEYS}"
    remedy = f"the key must be allowed to {rights} there"
    if store.is_source and not store.requester_pays:
        remedy += (
            ". For a public bucket add storage.anonymous=true, and for a requester-pays one storage.requester_pays=true"
        )
    return remedy


def given_keys() -> tuple[str | None, ...]:
    """The access key, secret key and token that came as overrides."""
    access_key, secret_key, token = (os.environ.get(name) or None for name in VARIABLES.values())
    if (access_key or secret_key or token) and not (access_key and secret_key):
        raise UsageError("storage.access_key and storage.secret_key go together: give both, or neither.")
    return access_key, secret_key, token


class Credentials:
    """Keys given as overrides, or else what boto3's chain finds: variables, profiles, SSO, roles.

    Without any, a source is tried unsigned, since it may be public.
    """

    def __init__(self, store: Store) -> None:
        from botocore import UNSIGNED
        from botocore.config import Config

        self.store = store
        with explained(store):
            session, core = self._new_session()
            self._keys = None if store.anonymous else session.get_credentials()
            if self._keys is None and not store.anonymous:
                if store.requester_pays or not store.is_source:
                    raise StorageError(f"No credentials for {store.url}: {_GIVE_KEYS}.")
                log.info("No credentials were found, so %s is read as a public bucket", store.url, extra={"once": True})
            self._asks_for_code = "mfa_serial" in core.get_scoped_config()
            self.region: str = store.region or os.environ.get("AWS_REGION") or session.region_name or "us-east-1"
            bundle = core.get_config_variable("ca_bundle")
            self.ca_bundle = str(Path(bundle).expanduser().absolute()) if bundle else None
            if self.ca_bundle and not Path(self.ca_bundle).exists():
                raise StorageError(f"{bundle} does not exist: correct the profile's ca_bundle, or AWS_CA_BUNDLE.")
            # These clients send nothing. They only show what the profile and the environment have set.
            configs = (
                Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=each) for each in (False, True)
            )
            chosen, default = (session.client("s3", self.region, config=config).meta for config in configs)
            named = None if chosen.endpoint_url == default.endpoint_url else chosen.endpoint_url.rstrip("/")
            self.endpoint: str | None = store.endpoint or named
            style = (chosen.config.s3 or {}).get("addressing_style")
            self.addressing_style: str | None = style if style in ("path", "virtual") else None

    def access(self) -> S3Access:
        """Keys that are good now. boto3 renews those that are within 15 minutes of expiring."""
        place = self.region, self.endpoint, self.store.bucket, self.addressing_style, self.ca_bundle
        if self._keys is None:
            return S3Access("", "", None, *place, anonymous=True)
        with explained(self.store):
            keys = self._keys.get_frozen_credentials()
        remember(keys.access_key, keys.secret_key, keys.token)
        return S3Access(keys.access_key, keys.secret_key, keys.token, *place, requester_pays=self.store.requester_pays)

    def access_for_trial(self) -> S3Access:
        """A trial cannot renew its keys, so it gets new ones unless these have `LEAST_LIFETIME_S` left."""
        if self._may_expire_soon() and not self._asks_for_code:
            # A session hands out its cached keys until their last 15 minutes, so this takes a new one.
            with suppress(StorageError), explained(self.store):  # the present keys may still do
                if fresh := self._new_session()[0].get_credentials():
                    fresh.get_frozen_credentials()  # fetches them, or raises
                    self._keys = fresh
        return self.access()

    def lasting_access(self) -> S3Access:
        """For a training run, which outlasts temporary keys. It runs in the user's own environment, so it can renew."""
        profile = None if any(given_keys()) or self._keys is None else self.store.profile
        return replace(self.access(), renews=self._renews(), profile=profile)

    def _may_expire_soon(self) -> bool:
        """Temporary keys in a file do not say when they expire, but the tool that wrote them may have written more."""
        keys = self._keys
        return bool(keys and (keys.refresh_needed(LEAST_LIFETIME_S) if self._renews() else keys.token))

    def _renews(self) -> bool:
        from botocore.credentials import RefreshableCredentials

        return isinstance(self._keys, RefreshableCredentials)

    def _new_session(self) -> tuple[Any, Any]:
        """boto3's, and the botocore session beneath it."""
        import boto3
        import botocore.session

        core = botocore.session.Session()
        session = boto3.Session(*given_keys(), self.store.region, core, self.store.profile)
        if self.store.name == "minio":  # a cloud machine's role is no key to MinIO, and must not be sent to it
            for provider in ("iam-role", "container-role"):
                core.get_component("credential_provider").remove(provider)
        return session, core
