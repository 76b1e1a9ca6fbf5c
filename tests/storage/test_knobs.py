import os

import pytest

from loaderbench.datasets.location import S3Access
from loaderbench.errors import UsageError
from loaderbench.storage.secrets import remember, scrub, take_secrets
from loaderbench.storage.settings import read_store
from loaderbench.storage.stores import check_storage
from storing import config


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        (config("s3"), "storage.url"),
        (config("s3", url="bucket/prefix"), "storage.url"),
        (config("s3", url="s3://bucket/../other"), "storage.url"),
        (config("minio", endpoint="127.0.0.1:9000"), "storage.endpoint"),
        (config("minio", endpoint="http://127.0.0.1:99999"), "storage.endpoint"),
        (config("minio", endpoint="http://127.0.0.1:9000/bucket"), "storage.endpoint"),
        (config("s3", url="s3://bucket", anonymous=True, requester_pays=True), "leave out storage.anonymous"),
        (config("minio", region="eu west"), "storage.region"),
        (config("minio", "custom", shape={"rtt_ms": 0, "jitter_ms": 5}), "network.rtt_ms"),
        (config("minio", "aws", shape={"rtt_ms": 5, "min_ms": 14.8}), "network.min_ms"),
        (config("s3", "aws", url="s3://bucket", endpoint="https://127.0.0.1:9000"), "network=direct"),
    ],
)
def test_a_wrong_knob_is_named(wrong, named):
    with pytest.raises(UsageError, match=named):
        check_storage(wrong)


@pytest.mark.parametrize(("url", "prefix"), [("s3://bucket", ""), ("s3://bucket/", ""), ("s3://bucket/a//b/", "a/b/")])
def test_prefixes_are_normalised(url, prefix):
    store = read_store(config("s3", url=url).storage)
    assert (store.bucket, store.prefix) == ("bucket", prefix)


def test_half_a_pair_of_keys_is_refused():
    take_secrets(["storage.access_key=just-the-access-key"])
    with pytest.raises(UsageError, match="go together"):
        check_storage(config("s3", url="s3://bucket", endpoint="http://127.0.0.1:9000"))


def test_overrides_lose_their_secrets():
    os.environ["ELSEWHERE"] = "from-the-environment"
    given = ["storage.access_key=open-sesame", "+storage.secret_key='a=b,c/d+e'", "storage.token=${oc.env:ELSEWHERE}"]
    assert take_secrets(["workers=2", *given, "storage=s3"]) == ["workers=2", "storage=s3"]
    taken = [os.environ[f"LOADERBENCH_{name}"] for name in ("ACCESS_KEY", "SECRET_KEY", "SESSION_TOKEN")]
    assert taken == ["open-sesame", "a=b,c/d+e", "from-the-environment"]
    assert scrub(" ".join(taken)) == "*** *** ***"


@pytest.mark.parametrize(
    ("given", "kept", "secret"),
    [
        ("storage.url=s3://someone:with/slash+@bucket/p", "storage.url=s3://bucket/p", "with/slash+"),
        ("storage.endpoint='http://someone:at%40sign@host:1'", "storage.endpoint='http://host:1'", "at@sign"),
        ("storage.endpoint=http://someone:bare@sign@host:1", "storage.endpoint=http://host:1", "bare@sign"),
        ("storage.url=s3://someone:shared@a,s3://someone:shared@b", "storage.url=s3://a,s3://b", "shared"),
    ],
)
def test_urls_lose_their_user_info(given, kept, secret):
    assert take_secrets([given]) == [kept]
    assert (os.environ["LOADERBENCH_ACCESS_KEY"], os.environ["LOADERBENCH_SECRET_KEY"]) == ("someone", secret)


def test_an_at_sign_in_a_prefix_is_no_login():
    assert take_secrets(["storage.url=s3://bucket/me@work"]) == ["storage.url=s3://bucket/me@work"]
    assert "LOADERBENCH_ACCESS_KEY" not in os.environ


@pytest.mark.parametrize(
    "override",
    [
        "+storage={secret_key:hunter2222}",
        "+storage.password=hunter2222",
        "+hydra.job.env_set.AWS_SECRET_ACCESS_KEY=hunter2222",
    ],
)
def test_other_ways_to_give_a_secret_are_refused_without_an_echo(override):
    with pytest.raises(UsageError) as refusal:
        take_secrets([override])
    assert "hunter2222" not in str(refusal.value)


def test_scrub_masks_what_it_knows_and_what_looks_signed():
    os.environ.update(AWS_SECRET_ACCESS_KEY="planted/in+env", TOKENIZERS_PARALLELISM="harmless")
    remember("generated-key")
    text = "planted/in+env planted%2Fin%2Benv generated-key harmless http://me:pw@host/?X-Amz-Signature=abc&x=1"
    assert scrub(text) == "*** *** *** harmless http://***@host/?X-Amz-Signature=***&x=1"


def test_the_users_token_and_proxy_do_not_reach_our_server():
    os.environ["AWS_SESSION_TOKEN"] = "for-other-keys"
    environment = S3Access("key", "secret", endpoint="http://127.0.0.1:9000").environment()
    assert environment["AWS_SESSION_TOKEN"] == ""
    assert "127.0.0.1" in environment["no_proxy"].split(",")
    assert S3Access("key", "secret", "its-own").environment()["AWS_SESSION_TOKEN"] == "its-own"
