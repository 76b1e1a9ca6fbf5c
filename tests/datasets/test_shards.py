from collections import Counter

import pytest

from loaderbench.errors import UsageError
from sources import class_names, prepare, write, write_tar
from tiny import encode, picture, records


def shard(path, numbers):
    members = {}
    for n in numbers:
        members |= {f"part.1/{n}.cls": b"%d\n" % (n % 12), f"part.1/{n}.jpg": encode(picture(n))}
    return write_tar(path, members)


def read(tmp_path, path, split="train", **knobs):
    return prepare(tmp_path, "shards", split, path=tmp_path / path, **knobs)


@pytest.mark.parametrize("path", ["set", "set/*", "set/s-{00..01}.t*", "set/s-{00.tar,01.tgz}"])
def test_samples_keep_their_order_bytes_and_labels(tmp_path, path):
    shard(tmp_path / "set" / "s-00.tar", range(7))
    shard(tmp_path / "set" / "s-01.tgz", range(7, 15))
    data = read(tmp_path, path)
    assert [record.image for record in records(data)] == [encode(picture(n)) for n in range(15)]
    assert data.manifest.classes == [str(n) for n in range(12)]
    assert data.manifest.labels.tolist() == [n % 12 for n in range(15)]
    assert len(list((tmp_path / "set").iterdir())) == 2


@pytest.mark.parametrize("name", ["set/{}/0.tar", "set/pets-{}-000.tar"])
def test_the_phase_picks_the_split(tmp_path, name):
    shard(tmp_path / name.format("train"), range(3))
    shard(tmp_path / name.format("validation"), range(2))
    assert [len(read(tmp_path, "set", split)) for split in ("train", "val")] == [3, 2]


def test_labels_may_be_text_or_json_and_other_members_are_ignored(tmp_path):
    image = encode(picture(0))
    members = {
        "README": b"text",
        "a.seg.png": b"a mask",
        "a.JPG": image,
        "._a.JPG": b"litter",
        "a.json": b'{"label": "1.10"}',
        "../b.input.jpeg": image,
        "../b.cls": "café".encode(),
        "../b.json": b"broken",
    }
    data = read(tmp_path, write_tar(tmp_path / "set" / "odd [1].tar", members))
    assert (class_names(data), [record.image for record in records(data)]) == (["1.10", "café"], [image, image])


def test_shards_without_labels_are_one_class(tmp_path):
    path = write_tar(tmp_path / "0.tar", {"a.webp": encode(picture(0), "webp"), "a.json": b'{"caption": "x"}'})
    assert class_names(read(tmp_path, path)) == ["unlabelled"]


def test_bad_samples_are_named_or_else_skipped(tmp_path, caplog):
    image = encode(picture(0))
    members = {
        "cut.jpg": image[:300],
        "cut.cls": b"1",
        "bare.jpg": image,
        "lone.cls": b"1",
        "z.jpg": image,
        "z.cls": b"2",
    }
    path = write_tar(tmp_path / "0.tar", members)
    with pytest.raises(UsageError, match=rf"(?s)bare in {path}.*no label.*cut\.jpg in.*lone in.*no image"):
        read(tmp_path, path)
    assert class_names(read(tmp_path, path, skip_bad=True)) == ["2"]
    assert "Skipped 3 of the images" in caplog.text
    assert class_names(read(tmp_path, path, skip_bad=True, samples=1)) == ["2"]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda tar: tar[:1024], id="cut between members"),
        pytest.param(lambda tar: tar[:1100], id="cut in a header"),
        pytest.param(lambda tar: tar[:1700], id="cut in a member"),
        pytest.param(lambda tar: tar[:1024] + b"x" * 512 + tar[1536:], id="damaged header"),
        pytest.param(lambda tar: b"<html>", id="no tar"),
    ],
)
def test_a_damaged_shard_is_never_taken_for_a_short_one(tmp_path, damage):
    path = shard(tmp_path / "0.tar", range(5))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=f"{path} is not a whole tar archive"):
        read(tmp_path, path)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("set/s-{0..99999}.tar", r"No file matches .*s-1\.tar"),
        ("set/*.tgz", "No file matches"),
        ("set/s-{0.tar", "No file matches"),
        ("set/s-{1..0}.tar", r"No file matches .*s-1\.tar"),
        ("set/s-1.tar", "No such file"),
        ("set/text", "no tar file"),
        ("set/text.tar", "no image"),
    ],
)
def test_a_wrong_path_is_refused(tmp_path, path, message):
    shard(tmp_path / "set" / "s-0.tar", range(1))
    write(tmp_path / "set" / "text" / "a.txt", b"")
    write_tar(tmp_path / "set" / "text.tar", {"a.txt": b"words"})
    with pytest.raises(UsageError, match=message):
        read(tmp_path, path)


def test_a_sample_is_fair_and_a_new_shard_is_noticed(tmp_path):
    shard(tmp_path / "set" / "0.tar", range(24))
    with pytest.raises(UsageError, match="only 24 images"):
        read(tmp_path, "set", samples=25)
    assert len(read(tmp_path, "set")) == 24
    shard(tmp_path / "set" / "1.tar", range(24, 48))
    assert len(read(tmp_path, "set")) == 48
    assert set(Counter(class_names(read(tmp_path, "set", samples=24))).values()) == {2}
