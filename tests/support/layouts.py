"""One set of numbered pictures, laid out as files, tars or Parquet."""

from functools import cache

from sources import write, write_hub_parquet, write_tar
from tiny import encode, picture, records

CLASSES = ["ant", "bee", "cat"]
DATASETS = {"files": "folder", "tars": "shards", "parquet": "parquet"}
READERS = {"files": "pytorch", "tars": "webdataset", "parquet": "huggingface"}


@cache
def image(number):
    return encode(picture(number))


def put(root, names):
    """Returns the names by their files' content."""
    return {write(root / name, image(number)).read_bytes(): name for number, name in enumerate(names)}


def labelled(data, names):
    """The class of each file that `put` wrote."""
    return {names[record.image]: data.manifest.classes[record.label] for record in records(data)}


def lay_out(root, layout, count=24, shards=3, content=image):
    """Picture `n` is of class `n % 3`. Beside the training split lies one of a single picture."""
    parts = [("train", shard, range(shard * count // shards, (shard + 1) * count // shards)) for shard in range(shards)]
    for split, shard, numbers in [*parts, ("val", 0, [count])]:
        if layout == "files":
            for n in numbers:
                write(root / split / CLASSES[n % 3] / f"é {n}+.jpg", content(n))
        elif layout == "tars":
            files = ((f"./{n}.{kind}", own) for n in numbers for kind, own in _members(n, content).items())
            write_tar(root / f"{split}-{shard:02}.tar{'.gz' * (shard == 2)}", dict(files))
        else:
            file = root / "data" / f"{split}-{shard:05}-of-{shards:05}.parquet"
            write_hub_parquet(file, list(map(content, numbers)), [n % 3 for n in numbers], CLASSES)
    return root


def _members(number, content):
    return {"cls": CLASSES[number % 3].encode(), "jpg": content(number)}
