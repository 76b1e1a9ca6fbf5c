"""Where requests would go. Hosts are computed from clients and compared as text: nothing here opens a socket."""

import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import proxy_bypass_environment

import boto3
import pytest

from loaderbench.loaders.adapter import Package
from loaderbench.loaders.shared.credentials import for_s3fs
from loaderbench.storage.access import Credentials
from loaderbench.storage.settings import read_store
from loaderbench.trial.environment import contained
from storing import config

PRIVATE_LINK = "https://bucket.vpce-1a2b.s3.eu-west-1.vpce.amazonaws.com"


@pytest.fixture(autouse=True)
def nothing_is_sent(no_credentials, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.Endpoint.make_request", lambda *_: pytest.fail("A request was made"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def access_of(profile="", default="", bucket="images", **knobs):
    keys = "aws_access_key_id=some-key\naws_secret_access_key=some-secret"
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[default]\n{default}\n[profile work]\n{keys}\n{profile}")
    return Credentials(read_store(config("s3", url=f"s3://{bucket}/ours", profile="work", **knobs).storage)).access()


def url_of_an_object(access):
    url = access.client().generate_presigned_url("get_object", {"Bucket": access.bucket, "Key": "key"})
    return urlsplit(url)._replace(query="").geturl()


@pytest.mark.parametrize(
    ("region", "bucket", "hosts"),
    [
        ("eu-west-1", "images", ["images.s3.eu-west-1.amazonaws.com"]),
        ("us-east-1", "images", ["images.s3.amazonaws.com", "images.s3.us-east-1.amazonaws.com"]),
        ("cn-north-1", "images", ["images.s3.cn-north-1.amazonaws.com.cn"]),
        ("us-west-2", "a--usw2-az1--x-s3", ["a--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com"]),
    ],
)
def test_a_contained_library_still_reaches_the_store_and_nothing_else(region, bucket, hosts):
    environment = contained(Package("x", modules=(), calls_home=True), access_of(region=region, bucket=bucket))
    candidates = [*hosts, "sentry.io", "telemetry.s3.ap-south-1.amazonaws.com"]
    assert [host for host in candidates if proxy_bypass_environment(host, {"no": environment["no_proxy"]})] == hosts
    assert environment["https_proxy"] == "http://127.0.0.1:9"


@pytest.mark.parametrize(
    ("profile", "url"),
    [
        ("endpoint_url=https://store.test", "https://store.test/images/key"),
        (f"endpoint_url={PRIVATE_LINK}", f"{PRIVATE_LINK}/images/key"),
        ("endpoint_url=https://store.test\ns3=\n  addressing_style=virtual", "https://images.store.test/key"),
        ("s3=\n  addressing_style=path", "https://s3.eu-north-1.amazonaws.com/images/key"),
    ],
)
def test_the_chosen_profile_says_where_an_object_is(profile, url):
    access = access_of(profile, default="endpoint_url=https://another.test", region="eu-north-1")
    assert url_of_an_object(access) == url
    assert (for_s3fs(access)["config_kwargs"]["s3"]["addressing_style"] == "virtual") == ("//images." in url)


def test_storage_endpoint_comes_before_the_profiles():
    access = access_of("endpoint_url=https://store.test", endpoint="https://typed.test")
    assert url_of_an_object(access) == "https://typed.test/images/key"


def test_a_librarys_own_client_is_not_sent_to_the_default_profiles_endpoint():
    access = access_of(default="endpoint_url=https://another.test", region="eu-north-1")
    os.environ.update(contained(Package("x", modules=()), access))
    assert boto3.Session().client("s3").meta.endpoint_url == "https://s3.eu-north-1.amazonaws.com"
