"""What the first release's users have stored. The ids and fingerprints here were printed by its code."""

import json

import pytest

import tiny
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from sources import prepare

CONFIG_IDS = {
    "workers=2": "c09318fb0406",
    "loader=webdataset loader.shard_size=50 dataset=random_boxes filter=paper batch_size=4": "6b698c800d22",
    "loader=ffcv dataset=cifar10 filter=[dog,truck] model=resnet18 transform=imagenet": "2fd4a557c767",
    "loader=litdata storage=minio network=aws ranks=2 model=emulated model.overlap=false barrier=ssp "
    "protocol=epochs loader.shard_size=1000 decoder=pil": "916ba916fef1",
    "loader=deeplake dataset=coco phase=eval rect=true decoder=torchcodec protocol=cutoff": "db63c06cba67",
    # Its defaults, typed as the changelog says.
    "loader=webdataset loader.shard_size=500": "d3cb6129cb01",
    "loader=squirrel loader.shard_size=500": "c3ddfc9f8ef8",
    "loader=hub loader.shard_size=1000": "38ab740fb8a1",
    "loader=mosaic loader.shard_size=1000": "cf4019a75c15",
    "loader=huggingface loader.shard_size=1000 loader.streaming=true": "ca0e76c8700b",
    "loader=spdl decoder=pil": "ec96d71eaf22",
}
FINGERPRINTS = {
    "random": "3619ae1529884d94",
    "random_boxes": "71ec12d762a04b07",
    "folder": "be107dda946c1795",
    "coco": "9e95112ac5ca4274",
}


def config_id(overrides):
    (config,), _ = expand(["gpus=0", *overrides.split()], False, Groups())
    return config.id


def fingerprint(name, folder):
    """The user's own data is a JPEG and two PNGs, which are not compressed, so that zlib's version plays no part."""
    files = ["a/0.png", "a/1.jpg", "b/2.png"]
    for index, file in enumerate(folder / "set" / file for file in files):
        file.parent.mkdir(parents=True, exist_ok=True)
        tiny.picture(index, 20 + index, 10).save(file, compress_level=0)
    boxes = [(0, 1, [1, 2, 3, 4]), (2, 2, [0.5, 0, 9, 9]), (2, 1, [4, 4, 2, 2])]
    annotations = {
        "images": [{"id": id, "file_name": file} for id, file in enumerate(files)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "café"}],
        "annotations": [dict(zip(("image_id", "category_id", "bbox"), box, strict=True)) for box in boxes],
    }
    (folder / "set" / "boxes.json").write_text(json.dumps(annotations))
    knobs = {
        "random": {"samples": 400, "image_size": 16},
        "random_boxes": {"samples": 5},
        "folder": {"path": folder / "set"},
        "coco": {"path": folder / "set" / "boxes.json"},
    }
    return prepare(folder, name, **knobs[name]).manifest.fingerprint


@pytest.mark.parametrize("overrides", CONFIG_IDS)
def test_a_configuration_keeps_its_id(overrides):
    assert config_id(overrides) == CONFIG_IDS[overrides]


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_dataset_keeps_its_fingerprint(name, tmp_path):
    assert fingerprint(name, tmp_path) == FINGERPRINTS[name]
