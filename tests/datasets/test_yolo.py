import pytest

from layouts import put
from loaderbench.errors import UsageError
from sources import prepare, write
from tiny import records


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def fill(root, image="images/{}/{}.jpg", val="val", box="{} .5 .25 .5 .25\n"):
    pictures = [image.format("train" if n < 8 else val, n) for n in range(12)]
    for n, name in enumerate(pictures):
        write(root / name.replace("images/", "labels/").replace(".jpg", ".txt"), box.format(n % 2).encode())
    return put(root, pictures)


def read(root, split="train", **knobs):
    return prepare(root.parent, "yolo", split, **{"path": root} | knobs)


@pytest.mark.parametrize(
    ("image", "val", "described"),
    [
        ("images/{}/{}.jpg", "val", "train: images/train\nval: images/val\ntest:\nnames: [no, '010']"),
        ("images/{}/{}.jpg", "val", "path: /elsewhere\ntrain: [images/train]\nval: val.txt\nnames: {1: 010, 0: no}"),
        ("{}/images/{}.jpg", "valid", "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['no', '010']"),
        ("{}/{}.jpg", "test", None),
    ],
)
def test_each_split_has_its_images_and_boxes(root, image, val, described):
    names = fill(root, image, val)
    write(root / "val.txt", "".join(f"./images/val/{n}.jpg\r\n" for n in range(8, 12)).encode())
    write(root / "data.yaml", described.encode()) if described else write(root / "classes.txt", b"no\n010\n")
    for split, numbers in {"train": range(8), "val": range(8, 12)}.items():
        data = read(root, split)
        assert data.manifest.classes == ["no", "010"]
        found = {
            int(names[one.image].split("/")[-1][:-4]): (one.box_labels.tolist(), one.boxes.tolist())
            for one in records(data)
        }
        assert found == {n: ([n % 2], [[8, 4, 24, 12]]) for n in numbers}


def test_a_path_that_exists_as_it_is_written_is_not_shortened(root):
    fill(root / "a")
    names = put(root, ["b/images/train/0.jpg"])
    write(root / "b/labels/train/0.txt", b"0 .5 .5 .5 .5")
    file = write(root / "a/data.yaml", b"train: ../b/images/train\nval: images/val\nnames: [a, b]")
    assert [names[record.image] for record in records(read(root, path=file))] == ["b/images/train/0.jpg"]


def test_as_a_folder_it_is_the_training_images_and_a_line_that_points_here(root, caplog):
    fill(root)
    assert len(prepare(root.parent, "folder", path=root)) == 8
    assert "dataset=yolo" in caplog.text


def test_an_outline_becomes_its_box_and_an_image_without_a_file_is_kept(root, caplog):
    fill(root, box="\ufeff{} .25 .125 .75 .25 .5 .375\r\n\r\n")
    (root / "labels/train/0.txt").unlink()
    assert sorted(record.boxes.tolist() for record in records(read(root))) == [[]] + [[[8, 4, 24, 12]]] * 7
    assert "1 of the 8 images have no file of boxes" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [("2 .5 .5 .1 .1", "class 2"), ("0 16 16 8 8", "pixels"), ("0 .5 .5", "four"), ("a 1", "numbers")],
)
def test_a_broken_line_is_named_or_else_skipped(root, line, cause):
    fill(root)
    write(root / "data.yaml", b"train: images/train\nnames: [a, b]")
    assert len(read(root)) == 8
    write(root / "labels/train/3.txt", f"0 .5 .5 .1 .1\n{line}".encode())
    with pytest.raises(UsageError, match=rf"line 2 of .*3\.txt .*{cause}"):
        read(root)
    assert len(read(root, skip_bad=True, path=root / "data.yaml")) == 7
