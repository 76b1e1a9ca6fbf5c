from collections import Counter

import numpy as np
import pytest

from loaderbench.datasets.image.sources import cifar10
from loaderbench.errors import UsageError
from sources import class_names, distance, prepare, write, write_tar
from tiny import picture, records

PER_BATCH = 20


def batches():
    rows = [bytes([n % 10]) + np.asarray(picture(n)).transpose(2, 0, 1).tobytes() for n in range(5 * PER_BATCH)]
    return {
        f"cifar-10-batches-bin/data_batch_{n + 1}.bin": b"".join(rows[n * PER_BATCH : (n + 1) * PER_BATCH])
        for n in (3, 0, 4, 1, 2)
    }


@pytest.fixture
def archive(tmp_path):
    return write_tar(tmp_path / "packed" / "cifar-10-binary.tar.gz", batches())


def test_the_splits_share_out_the_images_nine_to_one_with_their_labels(tmp_path, archive):
    train, val = (prepare(tmp_path, "cifar10", split, path=archive) for split in ("train", "val"))
    assert (len(train), len(val)) == (90, 10)
    pictures, origins = [picture(n) for n in range(100)], []
    for record in [*records(train), *records(val)]:
        origins += [n for n in range(record.label, 100, 10) if distance(record.image, pictures[n]) < 4]
    assert sorted(origins) == list(range(100))
    assert train.manifest.labels_named(["dog", "truck"]) == (5, 9)


def test_archive_folder_and_download_give_the_same_data(tmp_path, archive, server, monkeypatch):
    for name, content in batches().items():
        write(tmp_path / "unpacked" / name, content)
    monkeypatch.setattr(cifar10, "ARCHIVE", server.offer(archive.name, archive.read_bytes()))
    paths = [archive, archive.parent, tmp_path / "unpacked", tmp_path / "unpacked" / "cifar-10-batches-bin"]
    copies = [prepare(tmp_path, "cifar10"), *(prepare(tmp_path, "cifar10", path=path) for path in paths)]
    assert len({copy.manifest.fingerprint for copy in copies}) == 1

    (tmp_path / "cache" / "downloads" / archive.name).unlink()
    assert prepare(tmp_path, "cifar10").folder == copies[0].folder
    assert len(server.requests) == 1


def test_a_sample_has_every_class(tmp_path, archive):
    assert Counter(class_names(prepare(tmp_path, "cifar10", path=archive, samples=10))) == Counter(cifar10.CLASSES)
    with pytest.raises(UsageError, match="only 90 images"):
        prepare(tmp_path, "cifar10", path=archive, samples=91)


def test_the_python_version_is_refused(tmp_path):
    pickles = {"cifar-10-batches-py/data_batch_1": b"a pickle"}
    folder = write(tmp_path / "cifar-10-batches-py" / "data_batch_1", b"a pickle").parent
    for path in (write_tar(tmp_path / "cifar-10-python.tar.gz", pickles), folder):
        with pytest.raises(UsageError, match="binary version"):
            prepare(tmp_path, "cifar10", path=path)


def test_damage_names_the_file(tmp_path, archive):
    short = write_tar(tmp_path / "short.tar", batches() | {"cifar-10-batches-bin/data_batch_2.bin": bytes(5000)})
    with pytest.raises(UsageError, match=r"data_batch_2\.bin in .*short\.tar is truncated"):
        prepare(tmp_path, "cifar10", path=short)
    archive.write_bytes(archive.read_bytes()[:50_000])
    with pytest.raises(UsageError, match=f"{archive} is not a whole tar archive"):
        prepare(tmp_path, "cifar10", path=archive)
