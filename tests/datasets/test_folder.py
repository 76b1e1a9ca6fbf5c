import os
from collections import Counter

import pytest

from loaderbench.datasets import catalog
from loaderbench.datasets.image.modality import image_size
from loaderbench.datasets.sources import tree
from loaderbench.errors import UsageError
from sources import class_names, overwrite_unnoticeably, prepare, write
from tiny import CLASSES, encode, image_folder, picture, records


@pytest.fixture
def root(tmp_path):
    return tmp_path / "pictures"


def fill(root, *names):
    for seed, name in enumerate(names):
        write(root / name, encode(picture(seed)))


def read(root, split="train", **knobs):
    return prepare(root.parent, "folder", split, path=root, **knobs)


def test_each_file_keeps_its_bytes_and_its_class(root):
    data = read(image_folder(root))
    assert data.manifest.classes == CLASSES
    expected = [(file.parent.name, file.read_bytes()) for file in root.glob("*/*")]
    assert sorted(zip(class_names(data), (record.image for record in records(data)), strict=True)) == sorted(expected)


def test_conversions_are_counted_in_one_line_and_the_originals_stay(root, caplog):
    fill(root, "a/plain.jpg")
    odd = {"a/alpha.png": encode(picture(1).convert("RGBA"), "png"), "b/old.bmp": encode(picture(2), "bmp")}
    for name, content in odd.items():
        write(root / name, content)
    assert len(read(root)) == 3
    assert [message[:23] for message in caplog.messages if "onverted" in message] == ["Converted 2 of 3 images"]
    assert all((root / name).read_bytes() == content for name, content in odd.items())


def test_files_are_read_by_content_whatever_their_names(root):
    fill(root, "a/LOUD.JPEG", "a/two words.v1.2 [x](y).jpg", "a/café ü.jpg", "a/no_suffix", "a/photo.jpg_large")
    write(root / "a" / "really_png.jpg", encode(picture(9), "png"))
    assert Counter(record.format for record in records(read(root))) == {"jpeg": 5, "png": 1}


def test_litter_and_text_are_skipped_and_never_a_class(root, caplog):
    fill(
        root, "a/1.jpg", "a/.hidden.jpg", "a/.ipynb_checkpoints/1.jpg", ".git/1.jpg", "__MACOSX/a/1.jpg", "@eaDir/1.jpg"
    )
    for name in ("a/._1.jpg", "a/Thumbs.db", "a/desktop.ini", "a/notes.txt", ".DS_Store", "README.md"):
        write(root / name, b"BMW and other text")
    os.mkfifo(root / "a" / "pipe.jpg")
    data = read(root)
    assert (data.manifest.classes, len(data)) == (["a"], 1)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("val", ["val", "Validation", "test"])
def test_the_phase_picks_the_split(root, val):
    fill(root, "train/a/1.jpg", "train/b/1.jpg", "train/b/2.jpg", f"{val}/b/1.jpg")
    assert sorted(class_names(read(root))) == ["a", "b", "b"]
    assert class_names(read(root, "val")) == class_names(read(root, val)) == ["b"]
    with pytest.raises(UsageError, match="did you mean train"):
        read(root, "trian")


def test_a_lone_split_serves_the_other_phase_with_a_warning(root, caplog):
    fill(root, "train/a/1.jpg")
    assert class_names(read(root, "val")) == ["a"]
    assert "no val split" in caplog.text


def test_both_splits_number_the_classes_alike(root):
    fill(root, "train/a/1.jpg", "train/b/1.jpg", "val/b/1.jpg")
    assert read(root, "val").manifest.classes == read(root).manifest.classes == ["a", "b"]


def test_data_without_splits_serves_both_phases_from_one_copy(root):
    fill(root, "bus/1.jpg", "train/1.jpg")
    assert read(root).manifest.classes == ["bus", "train"]
    assert read(root).folder == read(root, "val").folder
    with pytest.raises(UsageError, match="has no splits"):
        read(root, "holdout")


def test_sub_folders_and_links_belong_to_their_class_and_loops_end(root, tmp_path):
    fill(root, "a/1.jpg", "a/2024/may/2.jpg")
    fill(tmp_path / "elsewhere", "3.jpg", "4.jpg")
    (root / "b").symlink_to(tmp_path / "elsewhere")
    (root / "a" / "linked.jpg").symlink_to(tmp_path / "elsewhere" / "3.jpg")
    (root / "a" / "loop").symlink_to(root)
    (root / "a" / "further_up").symlink_to(tmp_path)
    assert Counter(class_names(read(root))) == {"a": 3, "b": 2}


def test_a_flat_folder_is_one_class(root):
    fill(root, "1.jpg", "2.jpg")
    write(root / "labels" / "1.txt", b"0")
    assert class_names(read(root)) == ["pictures", "pictures"]


def test_images_beside_the_classes_are_left_out_with_a_warning(root, caplog):
    fill(root, "a/1.jpg", "preview.jpg")
    assert class_names(read(root)) == ["a"]
    assert "Left out 1 of the images" in caplog.text


def test_an_empty_class_warns_and_moves_no_label(root, caplog):
    fill(root, "a/1.jpg", "c/1.jpg")
    (root / "b").mkdir()
    data = read(root)
    assert (data.manifest.classes, sorted(data.manifest.labels)) == (["a", "b", "c"], [0, 2])
    assert "keep their labels: b." in caplog.text


def test_bad_images_are_all_named_or_else_skipped_and_counted(root, caplog):
    fill(root, "a/good.jpg")
    bad = {"cut.jpg": encode(picture(1, 200, 200))[:-900], "empty.png": b"", "page.jpg": b"<html>404</html>"}
    for name, content in bad.items():
        write(root / "a" / name, content)
    (root / "a" / "dangling.jpg").symlink_to(root / "gone")
    with pytest.raises(UsageError, match=r"dataset\.skip_bad=true") as refusal:
        read(root)
    assert all(str(root / "a" / name) in str(refusal.value) for name in [*bad, "dangling.jpg"])
    for _ in ("built", "found again"):
        caplog.clear()
        assert len(read(root, skip_bad=True)) == 1
        assert "Skipped 4 of the images" in caplog.text
    with pytest.raises(UsageError, match="4 of the images"):
        read(root)


def test_skipping_every_image_is_refused(root):
    write(root / "a" / "empty.jpg", b"")
    with pytest.raises(UsageError, match=r"empty\.jpg"):
        read(root, skip_bad=True)


def test_too_many_pixels_name_the_key(root):
    fill(root, "a/1.jpg")
    with pytest.raises(UsageError, match=r"1\.jpg: 32x32 .* 1,000 \(dataset\.max_pixels\)"):
        read(root, max_pixels=1000)


def test_a_wrong_path_or_no_image_gives_the_path_and_the_layout(root):
    message = f"{root}.*PATH/CLASS/image.jpg"
    with pytest.raises(UsageError, match=message):
        catalog.check("folder", {"path": str(root)})
    notes = write(root / "a" / "notes.txt", b"no image")
    with pytest.raises(UsageError, match=message):
        read(root)
    with pytest.raises(UsageError, match=message):
        catalog.check("folder", {"path": str(notes)})


@pytest.mark.parametrize("part", [1, tree.PART], ids=["in workers", "in one process"])
def test_no_change_goes_unnoticed(root, monkeypatch, part):
    monkeypatch.setattr(tree, "PART", part)
    file = write(root / "a" / "1.bmp", encode(picture(1), "bmp"))
    changes = [
        lambda: None,
        lambda: fill(root, "a/2.jpg", "b/3.jpg"),
        lambda: (root / "a" / "2.jpg").unlink(),
        lambda: (root / "b").rename(root / "c"),
        lambda: overwrite_unnoticeably(file, encode(picture(2), "bmp")),
    ]
    fingerprints = set()
    for change in changes:
        change()
        fingerprints.add(read(root).manifest.fingerprint)
    assert len(fingerprints) == len(changes)


def test_unchanged_data_is_not_prepared_again_even_with_data_dir_inside_it(root):
    fill(root, "a/1.jpg")
    first, second = (prepare(root, "folder", path=root) for _ in range(2))
    assert (second.folder, second.manifest.classes) == (first.folder, ["a"])
    with pytest.raises(UsageError, match="set data_dir"):
        catalog.prepare("folder", {"path": str(root)}, "train", root)


def test_class_names_stay_text(root):
    names = ["007", "1.10", "<b>x", "=1+1", "NA", "café", "null"]
    fill(root, *(f"{name}/1.jpg" for name in names))
    manifest = read(root).manifest
    assert manifest.classes == names
    assert manifest.labels_named(["1.10", "null"]) == (1, 6)


def test_a_filter_finds_a_class_however_its_accents_are_stored(root):
    fill(root, "a/1.jpg", "cafe\u0301/1.jpg")
    assert read(root).manifest.labels_named(["café"]) == (1,)


def test_a_sample_is_seeded_and_keeps_the_shares_of_the_classes(root, tmp_path):
    fill(root, *(f"{name}/{n}.jpg" for name, count in {"a": 40, "b": 20, "c": 1}.items() for n in range(count)))
    data = read(root, samples=13)
    assert Counter(class_names(data)) == {"a": 8, "b": 4, "c": 1}
    assert (
        prepare(tmp_path / "again", "folder", path=root, samples=13).manifest.fingerprint == data.manifest.fingerprint
    )
    with pytest.raises(UsageError, match="only 61 images"):
        read(root, samples=62)


def test_a_sample_is_full_although_bad_images_are_skipped(root):
    fill(root, *(f"a/{n}.jpg" for n in range(5)))
    for n in range(20):
        write(root / "a" / f"bad{n}.jpg", b"")
    assert len(read(root, samples=5, skip_bad=True)) == 5
    with pytest.raises(UsageError, match="only 5 images"):
        read(root, samples=6, skip_bad=True)


def test_the_batch_has_the_images_own_size_where_they_share_one(root):
    def size(**knobs):
        return image_size("folder", {"path": str(root), **knobs}, read(root).manifest)

    write(root / "1.jpg", encode(picture(1, width=40, height=30)))
    assert (size(), size(image_size=16)) == ((30, 40), (16, 16))
    fill(root, "2.jpg")
    assert size() == (224, 224)
