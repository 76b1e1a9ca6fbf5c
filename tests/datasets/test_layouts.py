"""Public datasets, laid out as their publishers have them."""

import io
import json
from collections import Counter

import pytest
from PIL import Image

from layouts import image, labelled, put
from loaderbench.datasets import catalog
from loaderbench.datasets.image.sources import images
from loaderbench.errors import UsageError
from sources import class_names, prepare, write, write_tar
from tiny import picture, records


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def read(root, split="train", dataset="folder", **knobs):
    return prepare(root.parent, dataset, split, **{"path": root} | knobs)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("ILSVRC/Data/CLS-LOC/train/{}", "ILSVRC/Data/CLS-LOC/val/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("training_set/{}", "test_set/{}"),
        ("TrainImages/{}", "ValImages/{}"),
        ("trainset/{}", "dev/{}"),
        ("images/train2017/{}", "images/val2017/{}"),
        ("train_cleaned/{}", "test/{}"),
        ("train_val/train/{}", "train_val/val/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_splits_are_found_at_any_depth_and_under_their_usual_names(root, caplog, train, val):
    expected = {f"{train.format(name)}/{n}.jpg": name for n, name in enumerate("aabc")}
    held_out = {f"{val.format(name)}/{n}.jpg": name for n, name in enumerate("abc")}
    names = put(root, [*expected, *held_out])
    write(root / "ILSVRC/Annotations/CLS-LOC/train/a/0.xml", b"<annotation/>")
    assert labelled(read(root), names) == expected
    assert "Found the 4 images of the split" in caplog.text
    assert "left out 3 of" in caplog.text
    assert labelled(read(root, "val"), names) == held_out


def test_kaggles_imagenet_has_its_validation_labels_in_a_table(root, caplog):
    data = "ILSVRC/Data/CLS-LOC"
    names = put(
        root, [*(f"{data}/train/n{n % 3}/{n}.JPEG" for n in range(12)), f"{data}/val/v.JPEG", f"{data}/test/t.JPEG"]
    )
    assert Counter(class_names(read(root))) == {"n0": 4, "n1": 4, "n2": 4}
    assert "left out 1 of test, 1 of val" in caplog.text
    assert class_names(read(root, "val")) == ["val"]
    assert "read as one class" in caplog.text
    write(root / "LOC_val_solution.csv", b"ImageId,PredictionString\nv,n2 1 2 3 4 n2 5 6 7 8\n")
    val = read(root, "val")
    assert (labelled(val, names), val.manifest.classes) == ({f"{data}/val/v.JPEG": "n2"}, ["n0", "n1", "n2"])


@pytest.mark.parametrize("classes", [["bullet_train", "test_tube"], ["invalid", "valid"], ["bus", "train"]])
def test_classes_that_sound_like_splits_stay_classes(root, classes):
    put(root, [f"{name}/1.jpg" for name in classes])
    assert sorted(class_names(read(root))) == classes


@pytest.mark.parametrize("folders", [["cat", "dog", "test_images"], ["train2014", "train2017"]])
def test_folders_that_may_be_splits_or_classes_are_not_guessed_at(root, folders):
    put(root, [f"{name}/1.jpg" for name in folders])
    with pytest.raises(UsageError, match="may be a split or a class"):
        read(root)
    assert read(root, labels="folders").manifest.classes == folders


def test_a_folder_that_only_wraps_the_classes_is_none(root, caplog):
    put(root, ["PetImages/cat/1.jpg", "PetImages/dog/1.jpg"])
    assert read(root).manifest.classes == ["cat", "dog"]
    assert f"Found the 2 images in {root}/PetImages." in caplog.text


def test_a_split_that_was_unpacked_into_a_folder_of_its_name_is_one_class(root):
    put(root, [f"cars_{split}/cars_{split}/1.jpg" for split in ("train", "test")])
    assert read(root, "val").manifest.classes == ["cars_test"]


def test_a_lone_split_or_class_is_refused_until_a_key_settles_it(root):
    put(root, ["train/a/1.jpg", "train/b/1.jpg", "extra/1.jpg"])
    with pytest.raises(UsageError, match=r"dataset\.split=train, or dataset\.labels=folders"):
        read(root)
    assert prepare(root.parent, "folder", path=root, labels="folders").manifest.classes == ["extra", "train"]
    chosen = catalog.prepare("folder", {"path": str(root), "split": "train"}, "train", root.parent / "cache")
    assert chosen.manifest.classes == ["a", "b"]


@pytest.mark.parametrize("sets", [("images/{}", "masks/{}"), ("nut/{}/good", "bolt/{}/good"), ("big/{}", "sample")])
def test_several_sets_side_by_side_are_refused(root, sets):
    put(root, {f"{one.format(split)}/1.jpg": 0 for one in sets for split in ("train", "test")})
    with pytest.raises(UsageError, match=r"set dataset\.path to one of them.*dataset\.labels=folders"):
        read(root)
    assert len(read(root, labels="folders").manifest.classes) == 2


def test_a_pattern_picks_folders_or_files(root):
    put(root, ["a/1.jpg", "a/2.jpeg", "b/1.jpg", "c/1.jpg"])
    assert sorted(class_names(read(root, path=root / "{a,b}"))) == ["a", "a", "b"]
    assert sorted(class_names(read(root, path=root / "**/*.jpg"))) == ["a", "b", "c"]
    with pytest.raises(UsageError, match=r"No file matches .*/d"):
        read(root, path=root / "{a,d}")


def test_a_competition_is_labelled_from_its_table(root, caplog):
    names = put(root, [*(f"train_images/{n}.jpg" for n in range(9)), "test_images/0.jpg"])
    write(root / "train.csv", b"image_id,label\n" + "".join(f"{n}.jpg,{'abc'[n % 3]}\n" for n in range(9)).encode())
    write(root / "sample_submission.csv", b"image_id,label\n0.jpg,a\n")
    assert labelled(read(root), names) == {f"train_images/{n}.jpg": "abc"[n % 3] for n in range(9)}
    assert f"Labelled 9 files from {root}/train.csv (column label)." in caplog.text
    assert class_names(read(root, "val")) == ["test_images"]


def test_tiny_imagenet_numbers_its_classes_alike_in_both_splits(root):
    names = put(root, [name for n in range(6) for name in (f"train/n{n % 3}/images/{n}.JPEG", f"val/images/v{n}.JPEG")])
    write(root / "val/val_annotations.txt", "".join(f"v{n}.JPEG\tn{n % 3}\t0\t0\t9\t9\n" for n in range(6)).encode())
    write(root / "train/n0/n0_boxes.txt", b"0.JPEG\t0\t0\t9\t9\n")
    train, val = read(root), read(root, "val")
    assert train.manifest.classes == val.manifest.classes == ["n0", "n1", "n2"]
    assert labelled(train, names) == {f"train/n{n % 3}/images/{n}.JPEG": f"n{n % 3}" for n in range(6)}
    assert labelled(val, names) == {f"val/images/v{n}.JPEG": f"n{n % 3}" for n in range(6)}


def test_an_imagefolder_is_labelled_from_its_metadata(root):
    names = put(root, [f"{split}/{n}.png" for split in ("train", "validation") for n in range(3)])
    for split, labels in {"train": [10, 2, 2], "validation": [10, 10, 7]}.items():
        lines = (json.dumps({"file_name": f"{n}.png", "label": label}) + "\n" for n, label in enumerate(labels))
        write(root / split / "metadata.jsonl", "".join(lines).encode())
    train, val = read(root), read(root, "val")
    assert train.manifest.classes == val.manifest.classes == ["2", "7", "10"]
    assert labelled(train, names) == {"train/0.png": "10", "train/1.png": "2", "train/2.png": "2"}
    assert labelled(val, names)["validation/2.png"] == "7"


def coco(root, file, names, key="file_name"):
    document = {
        "images": [{"id": n, key: name} for n, name in enumerate(names)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [n, 1, 9, 9]} for n in range(len(names))],
        "categories": [{"id": 1, "name": "nut"}],
    }
    return write(root / file, json.dumps(document).encode())


@pytest.mark.parametrize(
    ("file", "key", "listed", "stored"),
    [
        ("lvis_v1_val.json", "coco_url", "http://images.example.invalid/{split}2017/{n}.jpg", "{split}2017/{n}.jpg"),
        ("result.json", "file_name", "images/1/{n}.jpg", "images/{n}.jpg"),
        ("annotations.json", "file_name", "{root}/images/cam{n}/0.jpg", "images/cam{n}/0.jpg"),
        ("annotations.json", "file_name", "D:\\work\\set\\images\\cam{n}\\0.jpg", "images/cam{n}/0.jpg"),
    ],
)
def test_coco_as_lvis_and_annotation_tools_write_it(root, file, key, listed, stored):
    values = [{"n": n, "split": "train" if n < 4 else "val", "root": root} for n in range(6)]
    put(root, [stored.format(**own) for own in values])
    for path in (coco(root, file, [listed.format(**own) for own in values], key), root):
        data = read(root, dataset="coco", path=path)
        assert [(record.image, record.boxes[0, 0]) for record in records(data)] == [(image(n), n) for n in range(6)]


def test_two_names_are_never_shortened_to_one_image(root):
    put(root, ["images/0.jpg", "images/1.jpg"])
    coco(root, "result.json", ["a/0.jpg", "b/0.jpg", "1.jpg"])
    with pytest.raises(UsageError, match=r"2 of the images .* are missing"):
        read(root, dataset="coco")


@pytest.mark.parametrize("label", [None, "{}.cls", "{}.jpg.cls", "{}.json"])
def test_dotted_names_in_a_tar_are_samples_of_their_own(root, label):
    members, keys = {}, [f"train/{pet}.{n}" for pet in ("cat", "dog") for n in range(6)]
    for number, key in enumerate(keys):
        text = json.dumps({"label": number % 2}) if label == "{}.json" else str(number % 2)
        members |= {f"{key}.jpg": image(number)} | ({label.format(key): text.encode()} if label else {})
    data = read(root, dataset="shards", path=write_tar(root / "a.tar", members))
    assert [record.image for record in records(data)] == list(map(image, range(12)))
    assert class_names(data) == (["0", "1"] * 6 if label else ["unlabelled"] * 12)


@pytest.mark.parametrize("parts", [["left.jpg", "right.jpg"], ["0.jpg", "1.jpg", "txt"]])
def test_further_images_of_a_sample_are_counted(root, caplog, parts):
    members = {f"{n}.{part}": image(2 * n + at) for n in range(3) for at, part in enumerate(parts)}
    data = read(root, dataset="shards", path=write_tar(root / "a.tar", members))
    assert [record.image for record in records(data)] == [image(0), image(2), image(4)]
    assert "Left out 3 images that share a sample" in caplog.text


@pytest.mark.parametrize("order", [1, -1])
def test_labels_may_lie_anywhere_in_a_tar(root, order):
    parts = [{f"{n}.jpg": image(n) for n in range(8)}, {f"{n}.cls": b"%d" % (n % 2) for n in reversed(range(8))}]
    first, second = parts[::order]
    data = read(root, dataset="shards", path=write_tar(root / "a.tar", first | second))
    assert [(record.image, record.label) for record in records(data)] == [(image(n), n % 2) for n in range(8)]


def test_shards_of_other_splits_are_counted_whether_left_out_or_pooled(root, caplog):
    for number, name in enumerate(["0.tar", "1.tar", "test-0.tar"]):
        write_tar(root / name, {"a.jpg": image(number)})
    assert len(read(root, dataset="shards")) == 2
    assert "left out 1 of test" in caplog.text
    assert len(read(root, dataset="shards", path=root / "*.tar")) == 3
    assert "read as one: 2 of no split, 1 of test" in caplog.text


def test_splits_within_a_tar_are_counted(root, caplog):
    tar = write_tar(root / "a.tar", {"train/1.jpg": image(0), "train/2.jpg": image(1), "val/1.jpg": image(2)})
    assert len(read(root, dataset="shards", path=tar)) == 3
    assert "read as one: 2 of train, 1 of val" in caplog.text


def test_a_folder_above_all_shards_does_not_name_their_split(root):
    for number, split in enumerate(["train", "val"]):
        write_tar(root / "training_data" / f"{split}-0.tar", {"a.jpg": image(number)})
    assert [record.image for record in records(read(root, "val", "shards"))] == [image(1)]


def test_a_png_with_a_huge_profile_is_read_by_every_decoder(root):
    write(root / "a" / "0.png", images.encode(picture(0), "png", icc_profile=bytes(2_000_000)))
    assert Image.open(io.BytesIO(records(read(root))[0].image)).tobytes() == picture(0).tobytes()


@pytest.mark.parametrize("dataset", ["folder", "shards"])
@pytest.mark.parametrize(("name", "remedy"), [("a.parquet", "dataset=parquet"), ("a.zip", r"a\.zip .* unpack it")])
def test_other_kinds_of_file_are_named_with_the_remedy(root, dataset, name, remedy):
    for path in (write(root / name, b"PK"), root):
        with pytest.raises(UsageError, match=remedy):
            read(root, dataset=dataset, path=path)
