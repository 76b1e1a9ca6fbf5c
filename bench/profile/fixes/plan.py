"""What is to be done to a loader."""

from dataclasses import dataclass, field, replace
from typing import Any

SAMPLES, TRANSFORMS, FILES = "samples", "transforms", "files"


@dataclass(frozen=True)
class Fixes:
    keep: str | None = None  # whole "samples", the results of the first "transforms", or decoded "files"
    kept_steps: int = 0  # how many of a Compose's transforms are kept
    uint8: bool = False  # pixels leave a worker as bytes, and are converted once for each batch
    one_thread: bool = False  # for OpenCV, BLAS and tokenizers in each worker
    allocator: bool = False  # workers reuse the memory that they free
    fast_decoder: bool = False  # simplejpeg decodes Pillow's JPEGs
    reduced_size: int = 0  # JPEGs are decoded smaller, down to this short side. Only this changes the data


@dataclass(frozen=True)
class Plan:
    loader: str  # the class, as module:name
    dataset: dict[str, str]  # checksums by which the dataset is recognised. Where ranks differ, there are several
    settings: dict[str, Any]  # the DataLoader's arguments that change
    fixes: Fixes
    memory_mb: float | None = None  # for what is kept. By default, half of the memory that is free when loading begins
    kept_bytes: int = 0  # that the whole dataset was estimated to take, and in how many entries
    kept_entries: int = 0
    watched_files: list[str] = field(default_factory=list)  # which a worker reads only once

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Plan":
        return replace(cls(**fields), fixes=Fixes(**fields["fixes"]))
