import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from loaderbench.datasets.image.sources import coco, images
from loaderbench.errors import UsageError
from sources import overwrite_unnoticeably, prepare, write
from tiny import encode, picture, records


def box(image, category, *bbox, **more):
    return {"image_id": image, "category_id": category, "bbox": list(bbox), "segmentation": [[1, 2, 3, 4]], **more}


@pytest.fixture
def document():
    return {
        "images": [{"id": id, "file_name": f"{id}.jpg", "width": 60, "height": 40} for id in (30, 10, 20)],
        "categories": [{"id": 0, "name": "cat"}, {"id": 17, "name": "dog"}, {"id": 90, "name": "pizza"}],
        "annotations": [box(10, 90, 1, 2, 10, 20), box(30, 0, 5, 5, 20.5, 10), box(10, 17, 0, 0, 60, 40)],
    }


EXPECTED = [[("cat", [5, 5, 25.5, 15])], [("pizza", [1, 2, 11, 22]), ("dog", [0, 0, 60, 40])], []]


def store(root, document, file="annotations/instances_train2017.json", folder="train2017", encoding="utf-8"):
    for seed in (30, 10, 20):
        write(root / folder / f"{seed}.jpg", encode(picture(seed, 60, 40)))
    return write(root / file, json.dumps(document, indent=1).encode(encoding))


def read(tmp_path, document, **knobs):
    return prepare(tmp_path, "coco", path=store(tmp_path / "set", document), **knobs)


def boxes(data):
    names = data.manifest.classes
    return [
        [(names[label], box) for label, box in zip(r.box_labels, r.boxes.tolist(), strict=True)] for r in records(data)
    ]


def test_images_keep_their_bytes_and_boxes_and_one_without_any_is_kept(tmp_path, document):
    data = read(tmp_path, document)
    assert boxes(data) == EXPECTED
    assert [record.image for record in records(data)] == [encode(picture(seed, 60, 40)) for seed in (30, 10, 20)]
    assert records(data)[2].boxes.shape == (0, 4)
    assert data.manifest.select(data.manifest.labels_named(["dog", "pizza"])).tolist() == [1]


def test_a_set_without_any_box_is_kept(tmp_path, document):
    assert boxes(read(tmp_path, document | {"annotations": []}, samples=2)) == [[], []]


def test_odd_boxes_are_clipped_or_dropped_and_counted(tmp_path, document, caplog):
    document["annotations"] += [
        box(20, 0, -5, 30, 100, 1e300),
        box(20, 0, 5, 5, 0, 10),
        box(20, 0, 5, 5, -3, 10),
        box(20, 0, 70, 5, 10, 10),
        box(20, 0, 5, 5, 10, 10, iscrowd=1),
        box(20, 0, 5, 5, 10, 10, iscrowd=True),
        box(20, 17, 5, 5, 10, 10, iscrowd="0"),
    ]
    assert boxes(read(tmp_path, document))[2] == [("cat", [0, 30, 60, 40]), ("dog", [5, 5, 15, 15])]
    assert "2 crowd boxes dropped; 3 boxes without area dropped; 1 boxes clipped" in caplog.text


def test_ids_are_opaque_and_optional_fields_optional(tmp_path, document):
    document["images"] = [{"id": str(image["id"]), "file_name": image["file_name"]} for image in document["images"]]
    document["categories"][2]["id"] = document["annotations"][0]["category_id"] = "food/1"
    document["annotations"][1]["image_id"] = 30.0
    assert boxes(read(tmp_path, document)) == EXPECTED


def test_categories_of_one_name_are_one_class(tmp_path, document):
    document["categories"].insert(0, {"id": 5, "name": "dog"})
    data = read(tmp_path, document)
    assert (data.manifest.classes, boxes(data)) == (["dog", "cat", "pizza"], EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_backslashes_are_accepted(tmp_path, document, encoding):
    for image in document["images"]:
        image["file_name"] = "day 1\\" + image["file_name"]
    store(tmp_path / "set", document, folder="train2017/day 1", encoding=encoding)
    assert boxes(prepare(tmp_path, "coco", path=tmp_path / "set")) == EXPECTED


@pytest.mark.parametrize(("listed", "stored"), [("café", "cafe\u0301"), ("cafe\u0301", "café")])
def test_an_image_is_found_however_its_accents_are_stored(tmp_path, document, listed, stored):
    write(tmp_path / "set" / "train2017" / f"{stored}.jpg", encode(picture(99, 60, 40)))
    document["images"][0]["file_name"] = f"{listed}.jpg"
    assert records(read(tmp_path, document))[0].image == encode(picture(99, 60, 40))


@pytest.mark.parametrize("prefix", ["/home/someone/", "C:\\data\\", "../../"])
def test_a_name_never_leads_out_of_the_set(tmp_path, document, prefix):
    write(tmp_path / "30.jpg", encode(picture(99)))
    document["images"][0]["file_name"] = prefix + "30.jpg"
    assert records(read(tmp_path, document))[0].image == encode(picture(30, 60, 40))


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("annotations/instances_train2017.json", "train2017"),
        ("annotations/instances_train2017.json", "images/train2017"),
        ("annotations/instances_default.json", "images"),
        ("train/_annotations.coco.json", "train"),
        ("_annotations.coco.json", "."),
        ("labels.json", "data"),
    ],
)
def test_usual_layouts_are_found_from_the_folder_or_the_file(tmp_path, document, file, folder):
    annotations = store(tmp_path / "set", document, file, folder)
    write(annotations.with_name("captions_train2017.json"), b"{}")
    found = [prepare(tmp_path, "coco", split, path=tmp_path / "set") for split in ("train", "val")]
    found.append(prepare(tmp_path, "coco", path=annotations))
    assert len({data.folder for data in found}) == 1
    assert boxes(found[0]) == EXPECTED


@pytest.mark.parametrize(
    ("file", "train", "val"),
    [("annotations/instances_{}.json", "train2017", "val2017"), ("{}/_annotations.coco.json", "train", "valid")],
)
def test_the_phase_picks_the_split(tmp_path, document, file, train, val):
    store(tmp_path / "set", document, file.format(train), train)
    store(tmp_path / "set", document | {"images": document["images"][:2]}, file.format(val), val)
    assert [len(prepare(tmp_path, "coco", split, path=tmp_path / "set")) for split in ("train", "val", val)] == [
        3,
        2,
        2,
    ]


def test_two_candidates_are_not_guessed_between(tmp_path, document):
    for name in ("train2014", "train2017"):
        store(tmp_path / "set", document, f"annotations/instances_{name}.json", name)
    with pytest.raises(UsageError, match=r"Both train2014 and train2017.*dataset\.split"):
        prepare(tmp_path, "coco", path=tmp_path / "set")


def test_a_missing_image_is_named_with_its_place_or_else_skipped(tmp_path, document, caplog):
    document["images"][0]["file_name"] = "gone.jpg"
    with pytest.raises(UsageError, match=r"(?s)instances_train2017\.json.*images\[0\]: .*train2017/gone\.jpg"):
        read(tmp_path, document)
    assert boxes(read(tmp_path, document, skip_bad=True)) == EXPECTED[1:]
    assert "Skipped 1 of the images" in caplog.text


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (b'{"images": [\n{"id": 1,,', "broken JSON at line 2, column 10"),
        (b"", "broken JSON at line 1"),
        (b'{"caf\xe9": 1}', "not UTF-8 at byte 5"),
        (b"[]", "no list 'images'"),
        (b'{"images": [1], "categories": [{"id": 1}], "annotations": []}', r"categories\[0\] has no 'name'"),
    ],
)
def test_a_broken_file_is_named_with_the_place(tmp_path, content, place):
    with pytest.raises(UsageError, match=f"broken.json.* {place}"):
        prepare(tmp_path, "coco", path=write(tmp_path / "broken.json", content))


@pytest.mark.parametrize(
    "broken", [box(99, 0, 1, 1, 5, 5), box(10, 1, 1, 1, 5, 5), box(10, 0, 1, 1, 5), box(10, 0, 1, 1, 5, np.nan), None]
)
def test_a_broken_annotation_is_named_or_else_skipped(tmp_path, document, caplog, broken):
    document["annotations"].append(broken)
    with pytest.raises(UsageError, match=r"instances_train2017\.json: annotations\[3\] has"):
        read(tmp_path, document)
    assert boxes(read(tmp_path, document, skip_bad=True)) == EXPECTED
    assert "Skipped 1 of the annotations" in caplog.text


def test_a_repeated_image_id_is_refused(tmp_path, document):
    document["images"][2]["id"] = "10"
    with pytest.raises(UsageError, match=r"images\[2\] repeats the id"):
        read(tmp_path, document)


def test_too_large_an_annotation_file_names_the_key(tmp_path, document):
    with pytest.raises(UsageError, match=r"dataset\.max_annotation_mb"):
        read(tmp_path, document | {"info": " " * 10**6}, max_annotation_mb=1)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_the_stored_pixels_turn_with_them(tmp_path, document, orientation):
    image, exif = Image.new("L", (60, 40)), Image.Exif()
    image.paste(255, (1, 2, 11, 22))
    exif[0x0112] = orientation
    annotations = store(tmp_path / "set", document)
    write(tmp_path / "set" / "train2017" / "10.jpg", images.encode(image, "png", exif=exif))
    record = records(prepare(tmp_path, "coco", path=annotations))[1]
    assert (record.width, record.height) == (40, 60)
    assert tuple(record.boxes[0]) == Image.open(io.BytesIO(record.image)).getbbox()


def test_the_file_is_parsed_once_and_changes_are_noticed(tmp_path, document, monkeypatch):
    annotations = store(tmp_path / "set", document)
    first = prepare(tmp_path, "coco", path=annotations)
    with monkeypatch.context() as patch:
        patch.delattr(coco, "_parse")
        write(tmp_path / "set" / "train2017" / "30.jpg", encode(picture(1, 60, 40)))
        assert records(prepare(tmp_path, "coco", path=annotations))[0].image != records(first)[0].image
    overwrite_unnoticeably(annotations, annotations.read_bytes().replace(b"20.5", b"30.5"))
    assert boxes(prepare(tmp_path, "coco", path=annotations))[0] == [("cat", [5, 5, 35.5, 15])]


def test_a_sample_keeps_rare_classes(tmp_path, document):
    document["images"] = [{"id": id, "file_name": "10.jpg"} for id in range(40)]
    document["annotations"] = [
        *(box(id, 0, 1, 1, 5, 5) for id in range(40)),
        box(7, 17, 1, 1, 5, 5),
        box(9, 90, 1, 1, 5, 5),
    ]
    assert set(read(tmp_path, document, samples=3).manifest.box_labels) == {0, 1, 2}


def test_the_official_archives_are_read_without_unpacking(tmp_path, document, server, monkeypatch):
    def offer(name, members):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for member, content in members.items():
                archive.writestr(member, content)
        return server.offer(name, buffer.getvalue())

    pictures = {f"val2017/{seed}.jpg": encode(picture(seed, 60, 40)) for seed in (30, 10, 20)}
    monkeypatch.setattr(
        coco, "ANNOTATIONS", offer("a.zip", {"annotations/instances_val2017.json": json.dumps(document)})
    )
    monkeypatch.setattr(coco, "IMAGES", {"train2017": offer("train.zip", {}), "val2017": offer("val.zip", pictures)})
    data = prepare(tmp_path, "coco", "val")
    assert (boxes(data), [record.image for record in records(data)]) == (EXPECTED, list(pictures.values()))
    assert [path for path, _ in server.requests] == ["/a.zip", "/val.zip"]
