"""What a profile says about the way into a store reaches each library's own client."""

import json
import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import product

import pytest

from apart import NotOk
from loaderbench.datasets.location import Location, S3Access
from loaderbench.errors import Unavailable
from loaderbench.loaders import dali, lance
from loaderbench.loaders.registry import find_adapter
from specs import ids, written
from storing import closed_port, front, issue_brief_keys, private_authority


def opener(name, access, root, workers=1):
    """From a way into the store to a loader. With `access`, the library's files are uploaded first."""
    local = written(name, root, workers=0 if name == "lance" else workers, shard_size=12)
    for key in local.files if access else ():
        access.client().put_object(Bucket="images", Key=f"{name}/{root.name}/{key}", Body=local.location.read(key))
    return lambda way: find_adapter(name).open(
        replace(local, location=Location(f"s3://images/{name}/{root.name}", way))
    )


def uploaded(name, access, root):
    open_loader = opener(name, access, root)
    return lambda way: sorted(ids(open_loader(way)))


def read_through_a_private_authority(name, access, root):
    read, (tls, bundle) = uploaded(name, access, root), private_authority(root)
    with front(access.endpoint, tls=tls) as server:
        access = replace(access, endpoint=server.endpoint, ca_bundle=bundle)
        os.environ.update(access.environment())
        assert read(access) == list(range(23))


def read_after_the_first_keys_have_expired(name, access, root):
    read = uploaded(name, access, root)
    os.environ["AWS_CONFIG_FILE"] = str(root / "aws-config")
    issue_brief_keys(root, access.access_key, access.secret_key)
    assert read(replace(access, secret_key="expired", renews=True, profile="brief")) == list(range(23))


def read_with_the_profiles_lasting_keys(name, access, root):
    read = uploaded(name, access, root)
    os.environ["AWS_CONFIG_FILE"] = str(root / "aws-config")
    keys = f"aws_access_key_id={access.access_key}\naws_secret_access_key={access.secret_key}"
    (root / "aws-config").write_text(f"[profile work]\n{keys}\n")
    assert read(replace(access, profile="work")) == list(range(23))


def test_the_s3_connector_finds_its_keys_in_the_chosen_profile(access, within, tmp_path):
    within("s3torch")(read_with_the_profiles_lasting_keys, "s3torch", access, tmp_path)


@pytest.mark.parametrize("name", ["deeplake", "hub", "huggingface", "lance", "litdata", "s3torch", "squirrel"])
def test_a_library_trusts_the_profiles_authority(name, access, within, tmp_path):
    within(name)(read_through_a_private_authority, name, access, tmp_path)


@pytest.mark.parametrize("name", ["webdataset", "hub", "huggingface", "litdata", "s3torch", "squirrel"])
def test_a_library_renews_temporary_keys(name, access, within, tmp_path):
    within(name)(read_after_the_first_keys_have_expired, name, access, tmp_path)


def keys_sent_as_they_change(name, access, root):
    """By one open loader, whose profile comes to give keys that the store does not know."""
    os.environ["AWS_CONFIG_FILE"] = str(root / "aws-config")
    issue_brief_keys(root, access.access_key, access.secret_key)
    with front(access.endpoint) as server:
        loader = opener(name, access, root)(replace(access, endpoint=server.endpoint, renews=True, profile="brief"))
        assert sorted(ids(loader)) == list(range(23))
        issue_brief_keys(root, "the-next-key", "its-secret")
        with suppress(Exception):
            ids(loader)
        return "Credential=the-next-key/" in str(list(server.headers[-1].values()))


@pytest.mark.parametrize("name", ["deeplake", "lance"])
def test_an_open_loader_goes_on_with_the_renewed_keys(name, access, within, tmp_path):
    assert within(name)(keys_sent_as_they_change, name, access, tmp_path)


def minutes_that_litdata_keeps_its_keys(access, root):
    from litdata.streaming.client import S3Client

    os.environ["AWS_CONFIG_FILE"] = str(root / "aws-config")
    issue_brief_keys(root, access.access_key, access.secret_key)
    ids(opener("litdata", access, root, workers=0)(replace(access, renews=True, profile="brief")))
    return (S3Client().next_refresh_time() - datetime.now(UTC)).total_seconds() / 60


def test_litdata_asks_for_keys_before_boto3s_can_expire(access, within, tmp_path):
    assert 0 < within("litdata")(minutes_that_litdata_keeps_its_keys, access, tmp_path) < 10


def headers_sent(name, access, root, switch):
    """The names of each request's headers, while the environment holds the keys to another store."""
    read, bucket = uploaded(name, access, root), "arn:aws:s3:::images"
    allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:ListBucket", "s3:GetObject"]}
    policy = {"Version": "2012-10-17", "Statement": [allowed | {"Resource": [bucket, f"{bucket}/*"]}]}
    no_keys = {"access_key": "", "secret_key": ""} if switch == "anonymous" else {}
    with front(access.endpoint) as server, ExitStack() as stack:
        if no_keys:
            access.client().put_bucket_policy(Bucket="images", Policy=json.dumps(policy))
            stack.callback(access.client().delete_bucket_policy, Bucket="images")
        os.environ.update(AWS_ACCESS_KEY_ID="another", AWS_SECRET_ACCESS_KEY="store")
        assert read(replace(access, endpoint=server.endpoint, **no_keys, **{switch: True})) == list(range(23))
        return [[header.lower() for header in headers] for headers in server.headers]


@pytest.mark.parametrize("name", ["huggingface", "lance", "mosaic", "s3torch", "squirrel"])
def test_a_public_bucket_is_read_unsigned(name, access, within, tmp_path):
    requests = within(name)(headers_sent, name, access, tmp_path, "anonymous")
    assert {"authorization" in headers for headers in requests} == {False}


@pytest.mark.parametrize("name", ["huggingface", "lance", "mosaic", "squirrel"])
def test_the_requester_agrees_to_pay_in_every_request(name, access, within, tmp_path):
    requests = within(name)(headers_sent, name, access, tmp_path, "requester_pays")
    assert {"x-amz-request-payer" in headers for headers in requests} == {True}


def open_with(name, root, switch):
    with closed_port() as endpoint:
        opener(name, None, root)(S3Access("key", "secret", endpoint=endpoint, **{switch: True}))


@pytest.mark.parametrize(
    ("name", "switch"),
    [*product(["dali", "deeplake", "hub", "litdata"], ["anonymous", "requester_pays"]), ("s3torch", "requester_pays")],
)
def test_a_client_without_the_option_is_refused(name, switch, within, tmp_path):
    with pytest.raises(NotOk, match=r"^unsupported: .* cannot send"):
        within(name)(open_with, name, tmp_path, switch)


def read_beside_another_endpoint(access, root):
    read = uploaded("lance", access, root)
    with closed_port() as elsewhere:
        os.environ.update(AWS_ENDPOINT_URL=elsewhere, AWS_ENDPOINT_URL_S3=elsewhere)
        assert read(access) == list(range(23))


def test_lance_goes_to_the_chosen_endpoint_and_not_the_environments(access, within, tmp_path):
    within("lance")(read_beside_another_endpoint, access, tmp_path)


@pytest.mark.parametrize(
    ("endpoint", "style", "bucket", "expected"),
    [
        (None, None, "images", (None, "true")),
        (None, None, "my.images", (None, "false")),
        ("https://store.test", None, "images", ("https://store.test", "false")),
        ("https://store.test", "virtual", "images", ("https://images.store.test", "true")),
        ("https://store.test", "virtual", "my.images", ("https://store.test", "false")),
    ],
)
def test_lance_names_the_bucket_in_the_host_only_where_that_works(endpoint, style, bucket, expected):
    options = lance._storage_options(S3Access("key", "secret", endpoint=endpoint, addressing_style=style), bucket)
    assert (options.get("aws_endpoint"), options["aws_virtual_hosted_style_request"]) == expected


def test_dali_says_where_it_looks_for_authorities(tmp_path, monkeypatch):
    access = S3Access("key", "secret", endpoint="https://127.0.0.1:9", ca_bundle="ours.pem")
    for name, value in access.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(dali, "AUTHORITIES", tmp_path / "absent.crt")
    with pytest.raises(Unavailable, match=r"absent\.crt, which does not exist: make it a link to ours\.pem"):
        dali.DALI().open(replace(written("dali", tmp_path), location=Location("s3://images/dali", access)))
