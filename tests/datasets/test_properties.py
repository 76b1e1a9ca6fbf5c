"""Whatever a reader is given, it delivers all of it or says what is wrong."""

import json
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from loaderbench.datasets.sources.splits import is_split
from loaderbench.datasets.sources.tree import is_litter
from loaderbench.errors import UsageError
from sources import class_names, prepare, write, write_tar
from tiny import encode, picture, records

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
PICTURES = [encode(picture(seed, 60, 40)) for seed in range(12)]
names = st.text("a1. []()*{}=é<#%'\\", min_size=1, max_size=6).filter(
    lambda name: not (is_litter(name) or is_split(name))
)
coordinates = st.one_of(st.integers(-20, 80), st.floats(-1e12, 1e12))


@seeded
@given(st.lists(st.tuples(names, names), min_size=1, max_size=len(PICTURES), unique=True))
def test_a_folder_gives_each_image_once_with_its_class(tmp_path_factory, places):
    root = tmp_path_factory.mktemp("folder")
    for (folder, file), content in zip(places, PICTURES, strict=False):
        write(root / "set" / folder / file, content)
    data = prepare(root, "folder", path=root / "set")
    found = zip(class_names(data), (record.image for record in records(data)), strict=True)
    assert sorted(found) == sorted(zip((folder for folder, _ in places), PICTURES, strict=False))


@seeded
@given(st.lists(st.lists(coordinates, min_size=4, max_size=4), max_size=6))
@example([[-2e9, 0, 3e9, 10]])
def test_a_box_is_kept_as_far_as_it_lies_in_its_image(tmp_path_factory, boxes):
    root = tmp_path_factory.mktemp("coco")
    write(root / "set" / "0.jpg", PICTURES[0])
    document = {
        "images": [{"id": 0, "file_name": "0.jpg"}],
        "categories": [{"id": id, "name": str(id)} for id in range(6)],
        "annotations": [{"image_id": 0, "category_id": id, "bbox": box} for id, box in enumerate(boxes)],
    }
    (record,) = records(prepare(root, "coco", path=write(root / "set" / "coco.json", json.dumps(document).encode())))
    kept = dict(zip(record.box_labels.tolist(), record.boxes.tolist(), strict=True))
    for id, (x, y, width, height) in enumerate(boxes):
        inside = [max(x, 0), max(y, 0), min(x + width, 60), min(y + height, 40)]
        if id in kept:
            assert kept[id] == pytest.approx(inside, abs=1e-3)
        else:
            assert min(inside[2] - inside[0], inside[3] - inside[1]) < 1e-3


@seeded
@given(st.sampled_from(["tar", "tgz"]), st.floats(0, 1), st.sampled_from([1, 512]))
def test_a_shard_that_is_cut_anywhere_is_whole_or_refused(tmp_path_factory, suffix, share, block):
    root = tmp_path_factory.mktemp("shards")
    shard = write_tar(root / f"0.{suffix}", {f"{id}.jpg": content for id, content in enumerate(PICTURES)})
    content = shard.read_bytes()
    shard.write_bytes(content[: math.ceil(share * len(content) / block) * block])
    try:
        delivered = [record.image for record in records(prepare(root, "shards", path=shard))]
    except UsageError as error:
        refusal = str(error)
    else:
        assert delivered == PICTURES
        return
    assert shard.name in refusal
    assert shard.stat().st_size < len(content)
