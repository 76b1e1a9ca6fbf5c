"""Somebody's store: a real MinIO on loopback, at times behind a front that makes faults."""

import itertools
import os
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import loaderbench
from loaderbench.datasets.location import Location, S3Access
from loaderbench.datasets.prepared import write_prepared
from loaderbench.settings import Choice
from loaderbench.storage import upload
from loaderbench.storage.counters import ByteCounter
from loaderbench.storage.link import Link
from loaderbench.storage.secrets import scrub, take_secrets
from loaderbench.storage.stores import StorageError, Stores
from storing import closed_port, config, folder_of, front, issue_brief_keys, private_authority
from toy_modality import MOODS, SCHEMA, tune


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


@pytest.fixture
def folder(tmp_path):
    return folder_of(tmp_path / "set")


def s3(endpoint, bucket, **knobs):
    return config("s3", url=f"s3://{bucket}/ours", endpoint=endpoint, **knobs)


def place(wanted, folder):
    with Stores(folder.parent / "data") as stores:
        return stores.place(wanted, folder)


def writes(server):
    """The keys written since the last call."""
    seen, server.seen = server.seen, []
    assert "DELETE" not in dict(seen)
    return [path for method, path in seen if method == "PUT"]


def test_it_writes_once_beneath_the_prefix_with_manifest_and_marker_last(theirs, bucket, folder):
    (folder / "odd name é+%.bin").write_bytes(b"odd")
    (folder / "empty").touch()
    with front(theirs.endpoint) as server:
        location = place(s3(server.endpoint, bucket), folder)
        written = writes(server)
        assert len(written) == 9
        assert all(path.startswith(f"/{bucket}/ours/set-") for path in written)
        assert written[-2].endswith("/manifest.json")
        assert written[-1].endswith(".complete")
        for path in filter(Path.is_file, folder.rglob("*")):
            assert location.read(str(path.relative_to(folder))) == path.read_bytes()
        assert place(s3(server.endpoint, bucket), folder) == location
        assert writes(server) == []


def test_damage_beyond_the_first_page_is_mended(theirs, bucket, tmp_path):
    folder = folder_of(tmp_path / "set", count=1050, size=10)
    location = place(s3(theirs.endpoint, bucket), folder)
    theirs.client().delete_object(Bucket=bucket, Key=location.bucket_and_key("2/995.bin")[1])
    theirs.client().put_object(Bucket=bucket, Key=location.bucket_and_key("2/998.bin")[1], Body=b"short")
    with front(theirs.endpoint) as server:
        place(s3(server.endpoint, bucket), folder)
        assert sorted(Path(path).name for path in writes(server)[:-1]) == ["995.bin", "998.bin"]
    assert location.read("2/998.bin") == (folder / "2/998.bin").read_bytes()


def test_a_broken_upload_has_no_marker_and_resumes(theirs, bucket, folder):
    refused = {"4.bin"}
    with front(theirs.endpoint, lambda _, path: "denied" if Path(path).name in refused else None) as server:
        with pytest.raises(StorageError, match="denied"):
            place(s3(server.endpoint, bucket), folder)
        assert all(path.endswith(".bin") for path in writes(server))
        refused.clear()
        place(s3(server.endpoint, bucket), folder)
        resumed = [Path(path).name for path in writes(server)]
    assert "4.bin" in resumed
    assert "0.bin" not in resumed


def test_a_large_file_goes_in_parts(theirs, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "IN_PARTS_FROM", 2**23)
    folder = folder_of(tmp_path / "set", count=1, size=2**23 + 5)
    location = place(s3(theirs.endpoint, bucket), folder)
    assert theirs.client().head_object(Bucket=bucket, Key=location.bucket_and_key("0/0.bin")[1])["ETag"].endswith('-2"')
    assert location.read("0/0.bin") == (folder / "0/0.bin").read_bytes()


@pytest.mark.parametrize(
    ("variable", "cause"), [("AWS_ACCESS_KEY_ID", "Wrong access key"), ("AWS_SECRET_ACCESS_KEY", "Wrong secret key")]
)
def test_a_wrong_key_is_named_and_not_tried_again(stores, theirs, bucket, folder, variable, cause):
    os.environ[variable] = "not-the-right-one"
    with front(theirs.endpoint) as server:
        for _ in range(2):
            with pytest.raises(StorageError, match=cause):
                stores.place(s3(server.endpoint, bucket), folder)
        assert len(server.seen) == 1


def test_a_missing_bucket_is_named_and_not_made(theirs, bucket, folder):
    with pytest.raises(StorageError, match=r"s3://absent/ours/ .* does not exist"):
        place(s3(theirs.endpoint, "absent"), folder)
    assert "absent" not in [entry["Name"] for entry in theirs.client().list_buckets()["Buckets"]]


def test_a_refused_connection_is_named(bucket, folder):
    with closed_port() as endpoint, pytest.raises(StorageError, match=f"Connection refused .* {endpoint}"):
        place(s3(endpoint, bucket), folder)


def test_a_server_that_stays_busy_is_named(theirs, bucket, folder):
    with front(theirs.endpoint, lambda *_: "busy") as server, pytest.raises(StorageError, match="503"):
        place(s3(server.endpoint, bucket), folder)


def test_missing_credentials_are_named(theirs, folder):
    with pytest.raises(StorageError, match="No credentials"):
        place(config("minio", endpoint=theirs.endpoint), folder)


def test_overrides_come_before_the_environment(theirs, folder):
    os.environ.update(AWS_ACCESS_KEY_ID="another-key", AWS_SECRET_ACCESS_KEY="another-secret")
    take_secrets([f"storage.access_key={theirs.access_key}", f"storage.secret_key={theirs.secret_key}"])
    location = place(config("minio", endpoint=theirs.endpoint), folder)
    assert location.root.startswith("s3://loaderbench/set-")
    assert location.read("manifest.json") == b"{}"


def test_a_profile_gives_keys_and_region(theirs, bucket, folder):
    os.environ["AWS_SECRET_ACCESS_KEY"] = "the-profile-comes-first"
    keys = f"aws_access_key_id={theirs.access_key}\naws_secret_access_key={theirs.secret_key}"
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[profile work]\nregion=eu-north-1\n{keys}")
    location = place(s3(theirs.endpoint, bucket, profile="work"), folder)
    assert (location.s3.secret_key, location.s3.region) == (theirs.secret_key, "eu-north-1")
    with pytest.raises(StorageError, match="play"):
        place(s3(theirs.endpoint, bucket, profile="play"), folder)


def test_expiring_keys_are_renewed_and_masked(stores, theirs, bucket, folder, tmp_path):
    def issue(secret):
        issue_brief_keys(tmp_path, theirs.access_key, secret)
        return stores.place(s3(theirs.endpoint, bucket, profile="brief"), folder).s3.secret_key

    assert issue(theirs.secret_key) == theirs.secret_key
    assert issue("a-renewed-secret") == "a-renewed-secret"
    assert scrub("a-renewed-secret") == "***"


def test_a_training_run_renews_its_keys_and_a_trial_keeps_those_it_was_given(stores, theirs, bucket, folder, tmp_path):
    issue_brief_keys(tmp_path, theirs.access_key, theirs.secret_key)
    wanted = s3(theirs.endpoint, bucket, profile="brief")
    trial = stores.place(wanted, folder)
    keys = {"storage": "s3", "dataset.samples": 4, "dataset.image_size": 8, "workers": 0}
    keys |= {f"storage.{name}": wanted.storage.knobs[name] for name in ("url", "endpoint", "profile")}
    with loaderbench.open_loader(keys, tmp_path / "own") as training:
        assert len(next(iter(training))["id"]) == 4
        issue_brief_keys(tmp_path, theirs.access_key, "the-next-secret")  # which the server does not know
        with pytest.raises(OSError, match="SignatureDoesNotMatch"):
            list(training)
    assert trial.read("manifest.json") == b"{}"


def test_a_profile_gives_the_authority_to_trust(theirs, bucket, folder, tmp_path):
    tls, bundle = private_authority(tmp_path)
    keys = f"aws_access_key_id={theirs.access_key}\naws_secret_access_key={theirs.secret_key}"
    with front(theirs.endpoint, tls=tls) as server:
        extras = {"trusting": f"ca_bundle={bundle}", "wary": "", "mistyped": "ca_bundle=absent.pem"}
        profiles = [f"[profile {name}]\n{keys}\n{extra}" for name, extra in extras.items()]
        Path(os.environ["AWS_CONFIG_FILE"]).write_text("\n".join(profiles))
        assert place(s3(server.endpoint, bucket, profile="trusting"), folder).read("manifest.json") == b"{}"
        with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            place(s3(server.endpoint, bucket, profile="wary"), folder)
        with pytest.raises(StorageError, match=r"absent\.pem does not exist"):
            place(s3(server.endpoint, bucket, profile="mistyped"), folder)


def test_a_server_that_routes_by_host_name_gets_no_proxy(stores, theirs, bucket, folder):
    Path(os.environ["AWS_CONFIG_FILE"]).write_text("[default]\ns3 =\n  addressing_style = virtual")
    wanted = s3(theirs.endpoint, bucket)  # an IP address takes no bucket's name before it, so this still connects
    location = stores.place(wanted, folder)
    with stores.link(wanted, folder, location) as link:
        assert link.location.s3.endpoint == theirs.endpoint
    slow = s3(theirs.endpoint, bucket, network="custom", shape={"rtt_ms": 5})
    with pytest.raises(StorageError, match="needs path-style"), stores.link(slow, folder, location):
        pass


@pytest.mark.parametrize("fault", ["busy", "denied"])
def test_an_error_that_passes_fails_no_later_trial(stores, theirs, bucket, folder, fault):
    faults = [fault]
    with front(theirs.endpoint, lambda method, _: faults[0] if faults and method == "PUT" else None) as server:
        with pytest.raises(StorageError):
            stores.place(s3(server.endpoint, bucket), folder)
        faults.clear()
        assert stores.place(s3(server.endpoint, bucket), folder).read("manifest.json") == b"{}"


def test_only_prefixes_that_end_in_a_slash_are_listed_as_directory_buckets_demand(theirs, bucket, folder):
    with front(theirs.endpoint) as server:
        place(s3(server.endpoint, bucket), folder)
    prefixes = [prefix for _, path in server.seen for prefix in parse_qs(urlsplit(path).query).get("prefix", [])]
    assert [prefix[-1] for prefix in prefixes] == ["/", "/"]


@pytest.mark.parametrize("way", ["https", "virtual", "count=false"])
def test_bytes_are_counted_where_no_proxy_can_stand(stores, theirs, bucket, tmp_path, way):
    folder = folder_of(tmp_path / "set", count=1, size=20_000_000)
    tls, os.environ["AWS_CA_BUNDLE"] = private_authority(tmp_path)
    if way == "virtual":
        Path(os.environ["AWS_CONFIG_FILE"]).write_text("[default]\ns3 =\n  addressing_style = virtual")
    content = (folder / "0/0.bin").read_bytes()
    with front(theirs.endpoint, tls=tls) as server:
        endpoint = server.endpoint if way == "https" else theirs.endpoint
        wanted = s3(endpoint, bucket, count=way != "count=false", cache="cold")
        with stores.link(wanted, folder, stores.place(wanted, folder)) as link:
            assert link.location.s3.endpoint == endpoint
            assert link.location.read("0/0.bin") == content
            metrics = link.metrics()
    assert set(metrics) == {"transferred_mb"}
    assert link.fetched(0, 1e12) == round(metrics["transferred_mb"] * 1e6) >= len(content)
    assert "cannot empty the caches" in link.warnings()[0].text


@pytest.mark.parametrize(("idle_rate", "warnings"), [(0, []), (1e12, ["other_traffic"])])
def test_an_interface_counts_from_the_trials_start_and_names_other_traffic(idle_rate, warnings):
    received = [5_000_000]
    counter = ByteCounter(lambda: received[0])
    counter.idle_rate = idle_rate
    received[0] += 2_000_000
    link = Link(Location("s3://bucket", S3Access("", "")), "warm", interface=counter)
    assert link.metrics() == {"transferred_mb": 2}
    assert [warning.code for warning in link.warnings()] == warnings


def test_bytes_stay_uncounted_where_gradients_share_the_interface(stores, theirs, bucket, folder):
    wanted = replace(s3(theirs.endpoint, bucket, count=False), ranks=2, model=Choice("resnet18"))
    with stores.link(wanted, folder, stores.place(wanted, folder)) as link:
        assert (link.metrics(), link.fetched(0, 1e12)) == ({}, None)


@pytest.mark.parametrize(("minutes", "secret"), [(30, "the-next-secret"), (120, None)])
def test_a_trial_gets_new_keys_unless_they_have_long_to_live(stores, theirs, bucket, folder, tmp_path, minutes, secret):
    issue_brief_keys(tmp_path, theirs.access_key, theirs.secret_key, minutes)
    wanted = s3(theirs.endpoint, bucket, profile="brief")
    location = stores.place(wanted, folder)
    issue_brief_keys(tmp_path, theirs.access_key, "the-next-secret", 60)
    with stores.link(wanted, folder, location) as link:
        assert link.location.s3.secret_key == (secret or theirs.secret_key)


def test_a_library_that_takes_keys_once_can_ask_for_current_ones(theirs, bucket, folder, tmp_path):
    issue_brief_keys(tmp_path, theirs.access_key, theirs.secret_key)
    with Stores(tmp_path / "data", for_training=True) as stores:
        access = stores.place(s3(theirs.endpoint, bucket, profile="brief"), folder).s3
    assert access.current() == replace(access, renews=False)
    issue_brief_keys(tmp_path, theirs.access_key, "the-next-secret")
    assert access.current().secret_key == "the-next-secret"


def behind(server, location):
    return Location(location.root, S3Access(location.s3.access_key, location.s3.secret_key, endpoint=server.endpoint))


@pytest.mark.parametrize("fault", ["cut", "busy"])
def test_a_read_outlasts_faults(theirs, bucket, tmp_path, fault):
    folder = folder_of(tmp_path / "set", count=1, size=1_000_000)
    location, faults = place(s3(theirs.endpoint, bucket), folder), itertools.cycle([fault, fault, None])
    with front(theirs.endpoint, lambda *_: next(faults)) as server:
        assert behind(server, location).read("0/0.bin") == (folder / "0/0.bin").read_bytes()
        with behind(server, location).open("0/0.bin") as stream:
            assert b"".join(iter(lambda: stream.read(512), b"")) == (folder / "0/0.bin").read_bytes()
        assert len(server.seen) == 6


def test_a_body_that_is_always_cut_raises(theirs, bucket, folder):
    location = place(s3(theirs.endpoint, bucket), folder)
    with front(theirs.endpoint, lambda *_: "cut") as server, pytest.raises(OSError, match="broke off"):
        behind(server, location).read("0/0.bin")


@pytest.mark.parametrize("faults", [[None], ["cut", "busy", None]])
def test_a_packed_record_is_read_by_range(theirs, bucket, tmp_path, faults):
    rows = [tune(id) | {"notes": np.arange(id, id + 9000 * (id % 3), dtype=np.uint16)} for id in range(5)]
    (tmp_path / "tunes").mkdir()
    data = write_prepared(tmp_path / "tunes", SCHEMA, MOODS, rows)
    location, verdicts = place(s3(theirs.endpoint, bucket), data.folder), itertools.cycle(faults)
    with front(theirs.endpoint, lambda *_: next(verdicts)) as server:
        for id in (4, 0, 2, 1, 3):
            assert data.manifest.read(behind(server, location), id) == rows[id]["notes"].tobytes()
        assert len(server.seen) == 3 * len(faults)  # the two empty ones need no request
    with pytest.raises(OSError, match=r"Expected 9 bytes from byte 71,999 .* got 1"):
        location.read_range("payloads.bin", 71_999, 9)
