import pytest

from layouts import CLASSES, image, lay_out
from libraries import require_extra
from loaderbench.errors import UsageError
from sources import class_names, prepare, write_hub_parquet, write_parquet
from tiny import records

IMAGES = [image(0), image(1)]


@pytest.fixture
def root(tmp_path):
    require_extra("text")
    return tmp_path / "set"


def read(root, split="train", **knobs):
    return prepare(root.parent, "parquet", split, **{"path": root} | knobs)


def test_the_hubs_layout_gives_splits_bytes_and_class_names(root, caplog):
    data = read(lay_out(root, "parquet"))
    assert [(record.image, record.label) for record in records(data)] == [(image(n), n % 3) for n in range(24)]
    assert "left out 1 of val" in caplog.text
    val = read(root, "val")
    assert (data.manifest.classes, val.manifest.classes, len(val)) == (CLASSES, CLASSES, 1)
    assert sorted(class_names(read(root, samples=6))) == sorted(CLASSES * 2)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"class": ["b", "a"]}, ["b", "a"]),
        ({"label": [10.0, 2.0]}, ["10", "2"]),
        ({"text": ["a", "b"]}, ["unlabelled"] * 2),
    ],
)
def test_plain_columns_serve_too(root, labels, expected):
    write_parquet(root / "a.parquet", {"jpg": IMAGES} | labels)
    assert class_names(read(root)) == expected


def test_hidden_labels_are_one_class_and_a_stray_one_is_bad(root):
    write_hub_parquet(root / "test-0.parquet", IMAGES, [-1, -1], CLASSES)
    write_hub_parquet(root / "train-0.parquet", [*IMAGES, None], [-1, 1, 1], CLASSES)
    assert class_names(read(root, "val")) == ["unlabelled"] * 2
    with pytest.raises(
        UsageError, match=r"(?s)row 1 in .*train-0\.parquet: its label is -1.*row 3 .* no image's bytes"
    ):
        read(root)
    assert [record.image for record in records(read(root, skip_bad=True))] == [image(1)]


def test_an_ambiguity_is_refused_with_the_key_that_settles_it(root):
    features = {name: {"_type": "ClassLabel", "names": ["x", "y"]} for name in ("fine", "coarse")}
    columns = {"image": IMAGES, "mask": IMAGES[::-1], "fine": [1, 0], "coarse": [0, 0]}
    for subset in ("full", "cropped"):
        write_parquet(root / subset / "train-0.parquet", columns, features)
    keys = {}
    for key, value in {"path": root / "full", "field": "mask", "labels": "fine"}.items():
        with pytest.raises(UsageError, match=rf"set dataset\.{key} to one"):
            read(root, **keys)
        keys[key] = value
    assert [(record.image, record.label) for record in records(read(root, **keys))] == [(image(1), 1), (image(0), 0)]


def test_text_and_a_cut_file_are_named(root):
    file = write_parquet(root / "a.parquet", {"question": ["why"]})
    with pytest.raises(UsageError, match=r"it has question\. Text is for dataset=text"):
        read(root)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UsageError, match="not a whole Parquet file"):
        read(root)


@pytest.mark.parametrize("knobs", [{}, {"in_place": True}, {"in_place": True, "samples": 2}])
def test_a_column_of_splits_keeps_training_and_test_images_apart(root, knobs):
    columns = {"image": [image(n) for n in range(4)], "label": list("abcd"), "split": ["train", "Test"] * 2}
    write_parquet(root / "all.parquet", columns)
    assert class_names(read(root, **knobs)) == ["a", "c"]
    assert class_names(read(root, "val", **knobs)) == ["b", "d"]
    assert class_names(read(root / "all.parquet", "test", **knobs)) == ["b", "d"]
