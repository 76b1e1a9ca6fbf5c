"""A user's own data in a real MinIO, with keys that may only list and read."""

import io
import json
import logging
import os
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import numpy as np
import pytest
from PIL import Image

from layouts import CLASSES, DATASETS, READERS, image, lay_out
from libraries import require
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets.location import Location, Origin, S3Access
from loaderbench.errors import UsageError
from loaderbench.storage import upload as consent
from loaderbench.storage.stores import Sources, Stores
from sources import class_names, write
from storing import config, folder_of, front
from tiny import encode, records


@pytest.fixture
def read_only(theirs, bucket):
    """Puts such keys in the environment, having seen that they cannot write."""
    allowed = {"Effect": "Allow", "Action": ["s3:ListBucket", "s3:GetObject"], "Resource": [f"arn:aws:s3:::{bucket}*"]}
    session = boto3.Session(theirs.access_key, theirs.secret_key, region_name=theirs.region)
    keys = session.client("sts", endpoint_url=theirs.endpoint).assume_role(
        RoleArn="arn:minio:iam:::role/reader",
        RoleSessionName="reader",
        Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]}),
    )["Credentials"]
    access = S3Access(keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"], endpoint=theirs.endpoint)
    with pytest.raises(Exception, match="AccessDenied"):
        access.client().put_object(Bucket=bucket, Key="probe", Body=b"")
    os.environ.update(
        AWS_ACCESS_KEY_ID=access.access_key, AWS_SECRET_ACCESS_KEY=access.secret_key, AWS_SESSION_TOKEN=access.token
    )


@pytest.fixture
def server(theirs, read_only):
    with front(theirs.endpoint) as server:
        yield server
    assert {method for method, _ in server.seen} <= {"GET", "HEAD"}


@pytest.fixture
def send(theirs, bucket):
    def send(folder):
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            theirs.client().put_object(Bucket=bucket, Key=f"set/{file.relative_to(folder)}", Body=file.read_bytes())
        return f"s3://{bucket}/set"

    return send


@pytest.fixture(params=DATASETS)
def layout(request):
    require(READERS[request.param])
    return request.param


def one(keys):
    (chosen,), _ = expand(keys.split(), False, Groups())
    return chosen


def prepare(tmp_path, server, keys):
    return Sources(tmp_path / "cache").prepare(one(f"{keys} storage.endpoint={server.endpoint}"))


def test_it_is_measured_in_place_and_by_sample_with_no_write(trials, server, send, tmp_path, layout):
    keys = f"dataset={DATASETS[layout]} dataset.path={send(lay_out(tmp_path / 'set', layout))}"
    keys += f" storage=s3 storage.endpoint={server.endpoint}"
    in_place = f"{keys} dataset.in_place=true loader={READERS[layout]}"
    (row,) = trials(f"{in_place} network=aws")
    assert (row["status"], row["samples"], row["storage"]) == ("ok", 48, "s3"), row
    assert row["requests"] >= (24 if layout == "files" else 3)
    assert row["transferred_mb"] >= 0.5 * row["needed_mb"] > 0
    assert row["rtt_ms"] > 14
    (row,) = trials(f"{in_place} workers=0", "verify")
    assert (row["status"], row["missing"]) == ("ok", 0), row
    (row,) = trials(f"{keys} dataset.samples=10 workers=0")
    assert (row["status"], row["samples"], row["storage"]) == ("ok", 20, "local"), row


def test_a_sample_fetches_little_more_than_itself(server, send, tmp_path, layout, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (60, 160, 160, 3), np.uint8)
    pictures = [encode(Image.fromarray(pixels)) for pixels in noise]
    path = send(lay_out(tmp_path / "set", layout, 59, 2, pictures.__getitem__))
    fetched, read_range = [], Location.read_range
    monkeypatch.setattr(Location, "read_range", lambda *given: fetched.append(given[3]) or read_range(*given))
    data = prepare(tmp_path, server, f"dataset={DATASETS[layout]} dataset.path={path} dataset.samples=4")
    assert class_names(data) == [CLASSES[pictures.index(record.image) % 3] for record in records(data)]
    assert len({record.image for record in records(data)}) == 4
    assert sum(urlsplit(path).path.endswith(".jpg") for _, path in server.seen) == 4 * (layout == "files")
    assert sum(fetched) < sum(map(len, pictures)) / 4


def test_a_sample_is_full_although_the_tars_are_uneven(server, send, tmp_path):
    path = send(lay_out(tmp_path / "set", "tars"))
    assert len(prepare(tmp_path, server, f"dataset=shards dataset.path={path}/*.tar dataset.samples=17")) == 17
    with pytest.raises(UsageError, match="only 17 images"):
        prepare(tmp_path, server, f"dataset=shards dataset.path={path}/*.tar dataset.samples=18")


@pytest.mark.parametrize(
    ("layout", "pattern", "count"),
    [
        ("tars", "/train-{00..01}.tar", 16),
        ("tars", "/train-{01..00}.tar", 16),
        ("tars", "/train-*", 24),
        ("tars", "/val-00.tar", 1),
        ("parquet", "/**/train-0000[01]-*.parquet", 16),
        ("files", "/train/{ant,bee}", 16),
        ("files", "/", 24),
    ],
    indirect=["layout"],
)
def test_globs_and_ranges(server, send, tmp_path, layout, pattern, count):
    path = send(lay_out(tmp_path / "set", layout))
    assert len(prepare(tmp_path, server, f"dataset={DATASETS[layout]} dataset.path={path}{pattern}")) == count


def test_labels_are_found_there_and_a_change_is_noticed(server, send, tmp_path):
    write(tmp_path / "set/images/0", image(0))
    for label in "ab":
        write(tmp_path / "set/labels.csv", f"file,label\n0,{label}\n".encode())
        assert class_names(prepare(tmp_path, server, f"dataset=folder dataset.path={send(tmp_path / 'set')}")) == [
            label
        ]


def test_an_object_that_cannot_be_fetched_is_never_skipped_as_a_bad_image(theirs, bucket, send, tmp_path):
    path = send(lay_out(tmp_path / "set", "files", 3))
    refusing = front(theirs.endpoint, lambda _, key: "denied" if "/bee/" in key else None)
    with refusing as server, pytest.raises(UsageError, match="allowed to list and read there"):
        prepare(tmp_path, server, f"dataset=folder dataset.path={path} dataset.skip_bad=true")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("dataset=folder dataset.path=s3://{}/absent", "There is nothing in s3://"),
        ("dataset=shards dataset.path=s3://{}/a-{{0..99999}}.tar", r"No file matches .*a-0\.tar"),
        ("dataset=shards dataset.path=s3://{}/a-{{0..999999999}}.tar", "more than 1,000,000 numbers"),
        ("dataset=folder dataset.path=s3://key:secret@{}", "must look like s3://bucket/prefix"),
        ("dataset=folder dataset.path=gs://{}", "not from gs://"),
        ("dataset=coco dataset.path=s3://{}", "Only dataset=folder, shards and parquet"),
        ("dataset=folder dataset.path=s3://{} network=aws", r"add dataset\.in_place=true"),
        ("dataset=folder dataset.path=s3://{0} storage=s3 storage.url=s3://{0}/copies", "upload to another prefix"),
        ("dataset=random", "not to storage=local"),
    ],
)
def test_wrong_keys_are_refused(server, bucket, tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        prepare(tmp_path, server, keys.format(bucket))


def make_public(theirs, bucket):
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:ListBucket", "s3:GetObject"], "Resource": resources}
    theirs.client().put_bucket_policy(
        Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    )


@pytest.mark.parametrize(
    ("knob", "remedy"), [("", "no credentials were found"), ("storage.anonymous=true", "leave out")]
)
def test_a_public_bucket_is_read_unsigned(trials, theirs, bucket, send, tmp_path, knob, remedy):
    keys = f"dataset=folder dataset.path={send(lay_out(tmp_path / 'set', 'files'))} {knob}"
    if knob:
        os.environ["AWS_SECRET_ACCESS_KEY"] = "the-key-to-another-store"
    else:
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    with front(theirs.endpoint) as server:
        with pytest.raises(UsageError, match=remedy):
            prepare(tmp_path, server, keys)
        make_public(theirs, bucket)
        assert len(prepare(tmp_path, server, keys)) == 24
        (row,) = trials(f"{keys} storage.endpoint={server.endpoint} dataset.in_place=true workers=0")
    assert (row["status"], row["samples"], row["storage"]) == ("ok", 48, "s3"), row
    assert not any("Authorization" in headers for headers in server.headers)


def test_a_public_source_is_copied_to_a_private_bucket_with_keys(theirs, bucket, stores, tmp_path):
    keys = f"dataset=folder dataset.path=s3://public/set storage=s3 storage.url=s3://{bucket}/ours"
    wanted = one(f"{keys} storage.anonymous=true storage.endpoint={theirs.endpoint}")
    assert stores.place(wanted, folder_of(tmp_path / "copy")).read("manifest.json") == b"{}"


def test_a_requester_pays_bucket_gets_its_header_only_when_asked(trials, theirs, bucket, send, tmp_path):
    keys = f"dataset=folder dataset.path={send(lay_out(tmp_path / 'set', 'files'))} dataset.in_place=true"

    def unless_paid(*_):
        return None if all(each["x-amz-request-payer"] == "requester" for each in server.headers) else "denied"

    with front(theirs.endpoint, unless_paid) as server:
        with pytest.raises(UsageError, match=r"storage\.requester_pays=true"):
            prepare(tmp_path, server, keys)
        server.headers.clear()
        (row,) = trials(f"{keys} storage.endpoint={server.endpoint} storage.requester_pays=true workers=0")
    assert (row["status"], row["samples"]) == ("ok", 48), row
    assert all("x-amz-request-payer" in headers["Authorization"] for headers in server.headers)  # it is signed


def test_the_new_knobs_leave_ids_alone_unless_they_are_true():
    keys = "dataset=folder dataset.path=s3://photos/set dataset.in_place=true"
    ids = [one(f"{keys} {knob}").id for knob in ("", "storage.anonymous=false", "storage.anonymous=true")]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("is_restored", [False, True])
def test_objects_that_were_archived_after_indexing_are_named_before_any_trial(
    theirs, bucket, send, tmp_path, is_restored
):
    keys = f"dataset=folder dataset.path={send(lay_out(tmp_path / 'set', 'files'))} dataset.in_place=true"
    archived = []

    def listing(headers, body):
        status = b"<RestoreStatus><RestoreExpiryDate>2099-01-01T00:00:00Z</RestoreExpiryDate></RestoreStatus>"
        status *= is_restored and headers["x-amz-optional-object-attributes"] == "RestoreStatus"
        return body.replace(b"STANDARD</StorageClass>", b"GLACIER</StorageClass>" + status) if archived else body

    def fault(_, path):
        return "archived" if archived and path.endswith(".jpg") else None

    with front(theirs.endpoint, fault, edit=listing) as server:
        prepare(tmp_path, server, keys)
        archived.append(True)
        if is_restored:
            assert len(prepare(tmp_path, server, keys)) == 24
        else:
            with pytest.raises(UsageError, match=r"set/train/.*\.jpg is archived.*restore-object.* 24 such objects"):
                prepare(tmp_path, server, keys)


def test_an_archive_that_the_listing_hides_is_named_and_not_skipped(theirs, bucket, send, tmp_path, layout):
    keys = f"dataset={DATASETS[layout]} dataset.path={send(lay_out(tmp_path / 'set', layout))} dataset.skip_bad=true"
    tiering = front(theirs.endpoint, lambda _, path: None if "?" in path else "archived")
    with tiering as server, pytest.raises(UsageError, match=r"^s3://.*/set/.+ is archived.*restore-object"):
        prepare(tmp_path, server, keys)


def test_keys_that_expire_during_a_trial_are_its_rows_cause(trials, theirs, read_only, send, tmp_path):
    keys = f"dataset=folder dataset.path={send(lay_out(tmp_path / 'set', 'files'))} dataset.in_place=true workers=0"
    with front(theirs.endpoint, lambda *_: "expired" if len(server.seen) > 40 else None) as server:
        (row,) = trials(f"{keys} storage.endpoint={server.endpoint}")
    assert row["status"] == "failed"
    assert "the temporary keys have expired" in row["message"]


def test_temporary_keys_in_a_file_are_read_again_for_a_trial_and_warned_of_for_training(
    theirs, bucket, read_only, stores, tmp_path, caplog
):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    keys, file = {name: os.environ.pop(name) for name in names}, Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"])
    file.write_text("[default]\n" + "".join(f"{name.lower()}={value}\n" for name, value in keys.items()))
    wanted = one(
        f"dataset=folder dataset.path=s3://{bucket}/set dataset.in_place=true storage.endpoint={theirs.endpoint}"
    )
    origin = Origin(f"s3://{bucket}/set", "files")
    location = stores.place(wanted, tmp_path, origin)
    assert "cannot be renewed" not in caplog.text
    Stores(tmp_path, for_training=True).place(wanted, tmp_path, origin)
    assert "cannot be renewed" in caplog.text
    file.write_text(file.read_text().replace(keys["AWS_SESSION_TOKEN"], "the-next-token"))
    with stores.link(wanted, tmp_path, location) as link:
        assert link.location.s3.token == "the-next-token"


@pytest.mark.parametrize("answer", [None, "y\n", "\n"])
def test_a_first_upload_beside_other_objects_warns_and_on_a_terminal_asks(
    theirs, bucket, send, tmp_path, caplog, monkeypatch, answer
):
    url = send(write(tmp_path / "set/cat/1.jpg", b"theirs").parents[1])
    monkeypatch.setattr(consent, "_has_terminal", lambda: answer is not None)
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))

    def upload(digit, url=url):
        caplog.clear()
        with Stores(tmp_path / "data") as stores:
            stores.place(config("s3", url=url, endpoint=theirs.endpoint), folder_of(tmp_path / f"a-{digit * 16}"))
        return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]

    assert upload("0", f"s3://{bucket}/empty") == []
    if answer == "\n":
        with pytest.raises(UsageError, match="Nothing was uploaded"):
            upload("1")
        assert theirs.client().list_objects_v2(Bucket=bucket, Prefix="set/")["KeyCount"] == 1
    else:
        assert upload("1")[0].endswith(f"dataset.path={url}")
        assert upload("2") == []
