"""A checked and converted copy of a dataset: payloads and a manifest. Each library's format is made from it."""

import hashlib
import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.location import Location
from loaderbench.datasets.manifest import FILES_PER_FOLDER, PACK, Manifest, file_key
from loaderbench.datasets.modality import find_modality
from loaderbench.datasets.schema import Field, Ints, Row, Schema


@dataclass(frozen=True, eq=False)
class Prepared:
    """A dataset on this host's disk, which `Adapter.write` reads by `row` or `rows`. `len` gives its samples.

    Attributes:
        folder: Where it lies.
        manifest: Its schema, classes and labels.
    """

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Prepared":
        saved = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
        schema = _schema(**saved.pop("schema"))
        with np.load(folder / "manifest.npz") as columns:
            return cls(folder, find_modality(schema.modality).manifest(schema, **saved, columns=dict(columns)))

    def __len__(self) -> int:
        return len(self.manifest)

    def at_hand(self) -> Ints:
        """The ids whose payloads can be read."""
        return np.arange(len(self), dtype=np.int64)

    def payload(self, id: int) -> bytes:
        stored = self.manifest.read(Location(str(self.folder)), id)
        if len(stored) != self.manifest.nbytes[id]:  # or a library's format would keep the damage
            raise OSError(f"{self.folder / self.manifest.key(id)} has changed: run again to have it prepared anew.")
        return stored

    def row(self, id: int) -> Row:
        """A value for each field of the schema.

        Args:
            id: The sample's, from 0.
        """
        return self.manifest.row(id, self.payload(id))

    def rows(self) -> Iterator[Row]:
        """All rows, in the order of their ids."""
        return map(self.row, range(len(self)))


def write_prepared(
    folder: Path,
    schema: Schema,
    classes: Sequence[str],
    records: Iterable[Any],
    metadata: Mapping[str, Any] | None = None,
) -> Prepared:
    """Stream a source's records into `folder`. The fingerprint covers all that a loader can see of them."""
    digest = hashlib.sha256(json.dumps(metadata).encode() if metadata else b"")
    rows = find_modality(schema.modality).rows(schema, classes, records, digest.update)
    columns = _columns(schema, _stored(folder, schema, rows))
    return _write_manifest(folder, schema, classes, columns, digest.hexdigest(), metadata)


def write_index(
    folder: Path, schema: Schema, classes: Sequence[str], columns: Mapping[str, Any], metadata: Mapping[str, Any]
) -> Prepared:
    """For data in place. Its fingerprint covers names, sizes and labels, since the payloads are not all read."""
    digest = hashlib.sha256(json.dumps([list(classes), metadata["origin"]["shards"]]).encode())
    for column in columns.values():
        digest.update(column.tobytes())
    return _write_manifest(folder, schema, classes, columns, digest.hexdigest(), metadata)


def _write_manifest(
    folder: Path,
    schema: Schema,
    classes: Sequence[str],
    columns: Mapping[str, Any],
    digest: str,
    metadata: Mapping[str, Any] | None,
) -> Prepared:
    np.savez(folder / "manifest.npz", **columns)
    saved = {"schema": asdict(schema), "classes": list(classes), "fingerprint": digest[:16]}
    saved |= {"metadata": metadata} if metadata else {}
    (folder / "manifest.json").write_text(json.dumps(saved), encoding="utf-8")
    return Prepared.open(folder)


def _schema(payload: Any, labels: Any, others: Any, suffixes: list[str], modality: str, task: str) -> Schema:
    """From JSON, which has no tuples."""

    def field(shape: list[int | None], **rest: Any) -> Field:
        return Field(shape=tuple(shape), **rest)

    fields = field(**payload), labels and field(**labels), tuple(field(**other) for other in others)
    return Schema(*fields, modality=modality, task=task, suffixes=tuple(suffixes))


def _stored(folder: Path, schema: Schema, rows: Iterable[Row]) -> Iterator[Row]:
    """Write each row's payload, and pass on the rest of it."""
    names: set[str] = set()
    with (folder / PACK).open("wb") if not schema.suffixes else nullcontext() as pack:
        for id, row in enumerate(map(dict, rows)):
            names = names or set(row)
            if row.keys() != names or row.pop("id") != id:  # or the manifest's columns would not line up
                raise ValueError(f"Row {id} must have that id, and the entries of the first: {sorted(names)}")
            payload = schema.payload.to_bytes(row.pop(schema.payload.name))
            if pack:
                pack.write(payload)
            else:
                path = f"{folder}/{file_key(schema, id, row['suffix'])}"
                if id % FILES_PER_FOLDER == 0:
                    Path(path).parent.mkdir(parents=True)
                with open(path, "wb") as file:  # noqa: PTH123 (a Path would cost 10 µs)
                    file.write(payload)
            yield row | {"nbytes": len(payload)}


def _columns(schema: Schema, rows: Iterable[Row]) -> dict[str, NDArray[Any]]:
    """The manifest's columns. They are gathered as bare values, since a million small objects take far more memory."""
    ragged = {field.name: field for field in schema.annotations if field.kind != "int"}
    values = {name: bytearray() for name in ragged}
    ints = defaultdict(lambda: array("q"), {f"{name}.starts": array("q", [0]) for name in ragged})
    for row in rows:
        for name, value in row.items():
            if name in ragged:
                values[name] += ragged[name].to_bytes(value)
                ints[f"{name}.starts"].append(len(values[name]))
            else:
                ints[name].append(value)
    columns: dict[str, NDArray[Any]] = {name: np.array(column, np.int64) for name, column in ints.items()}
    for name, field in ragged.items():
        columns[name] = np.frombuffer(values[name], field.dtype or np.uint8)
        columns[f"{name}.starts"] //= columns[name].itemsize
    return columns
