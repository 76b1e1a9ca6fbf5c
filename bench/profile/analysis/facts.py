"""What explains a loader's cost, from the few batches that were probed."""

import os
from collections import Counter
from collections.abc import Collection
from statistics import median

import psutil

from loaderbench.profile.fields import LoadingFacts
from loaderbench.profile.recorder.channel import BatchFacts, LoadTimes
from loaderbench.profile.session.samples import Seconds

# Who starts threads, by a word in the name of the function that is called.
_THREAD_LIBRARIES = {"cv2": "OpenCV", "albument": "OpenCV", "token": "the tokeniser", "encode": "the tokeniser"}
_THREAD_LIBRARIES |= {"numpy": "BLAS", "scipy": "BLAS", "sklearn": "BLAS", "librosa": "BLAS", "torch.": "torch"}
_THREAD_LIBRARIES |= {"pyarrow": "Arrow", "polars": "Polars"}


def probes_of(workers: Collection[LoadTimes]) -> list[BatchFacts]:
    return [BatchFacts(**probe) for times in workers for probe in times.probes]


def loading_facts(workers: Collection[LoadTimes], seconds: Seconds, has_workers: bool) -> LoadingFacts:
    """`seconds` are the loader's sampled stacks. Without workers, native threads may be the step's and are left out."""
    if not (probes := probes_of(workers)):
        return LoadingFacts()

    def total(name: str) -> float:
        return float(sum(getattr(probe, name) or 0 for probe in probes))

    def per_sample(amount: float) -> float | None:
        return amount / total("samples") if total("samples") else None

    batches = sum(times.batches for times in workers)
    mean_s = sum(times.wall_s for times in workers) / batches
    variance = max(0.0, sum(times.squares for times in workers) / batches - mean_s**2)
    opening = sum(
        spent for site, spent in seconds.items() if site.leaf in ("open", "io.open", "os.open", "builtins.open")
    )
    open_s = mean_s * opening / sum(seconds.values()) if opening else None
    threads = round(median(probe.native_threads for probe in probes)) if has_workers else None
    decoder = next((probe.decoder for probe in probes if probe.decoded_values), None)
    folder = next((probe.folder for probe in probes if probe.folder), None)
    itemsize = total("decoded_bytes") / (total("decoded_values") or 1)
    return LoadingFacts(
        decoded_bytes=per_sample(total("decoded_bytes")) if decoder else None,
        used_bytes=per_sample(total("batch_values") * itemsize) if decoder and total("batch_values") else None,
        decoder=decoder,
        read_bytes=None if probes[0].read_bytes is None else per_sample(total("read_bytes")),
        files_opened=per_sample(total("files")) or None,  # a library may open them in C
        open_ms=1000 * open_s * len(probes) / total("files") if open_s and total("files") else None,
        file_system=_file_system(folder) if folder else None,
        native_threads=threads,
        thread_library=_thread_library(seconds) if threads else None,
        batch_bytes=total("batch_bytes") / len(probes) or None,
        float64_share=total("float64_bytes") / total("batch_bytes") if total("batch_bytes") else None,
        load_spread=variance**0.5 / mean_s if mean_s else None,
    )


def _file_system(folder: str) -> str | None:
    path = os.path.realpath(folder) + os.sep
    mounts = [each for each in psutil.disk_partitions(all=True) if path.startswith(each.mountpoint.rstrip("/") + "/")]
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else None


def _thread_library(seconds: Seconds) -> str | None:
    """The one of those that are known for their threads in which most time was sampled, if that is a tenth or more."""
    spent_in: Counter[str] = Counter()
    for site, spent in seconds.items():
        names = f"{site.leaf} {site.entry}".lower()
        if library := next((library for word, library in _THREAD_LIBRARIES.items() if word in names), None):
            spent_in[library] += spent  # type: ignore[assignment]
    return next((name for name, spent in spent_in.most_common(1) if spent >= 0.1 * sum(seconds.values())), None)
