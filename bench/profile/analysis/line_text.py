"""The sentences on slow lines, on the facts that explain them, and on a loop without a loader."""

from collections.abc import Sequence

from loaderbench.formatting import amount, byte_size, counted, listed
from loaderbench.profile.fields import NOTABLE, LoaderProfile, Profile, SlowLine
from loaderbench.profile.recorder.loop import DATA_NAMES, MODEL_NAMES

_LONGEST_CODE, _LONGEST_CALL = 80, 32
_RUNNER_UP = 0.15
_WASTE = 2  # times as much is decoded or read as is used
_STORAGE_SHARE = 0.25  # of the loading time, spent neither computing nor waiting for a core
_LARGE_FLOAT64_BYTES, _LARGE_BATCH_BYTES = 1e6, 100e6


def quoted(line: SlowLine, whole: str) -> str:
    """Such as: data.py:31  volume = np.load(path)["volume"]    91% of loading, CPU (zlib.decompress)"""
    code = line.code if len(line.code) <= _LONGEST_CODE else f"{line.code[: _LONGEST_CODE - 1]}…"
    return f"{place(line)}  {code}    {line.share:.0%} of {whole}, {kind_text(line)}"


def place(line: SlowLine) -> str:
    """FILE:LINE, from the package's name on if the file is installed."""
    return f"{line.file.rpartition('-packages/')[2]}:{line.line}"


def kind_text(line: SlowLine) -> str:
    """Such as "CPU (zlib.decompress)". Of a long or private name, only the package is given."""
    calls = line.calls or ""
    if len(calls) > _LONGEST_CALL or "._" in calls or "<" in calls:
        calls = calls.partition(".")[0]
    return ("CPU" if line.kind == "cpu" else "waiting") + f" ({calls})" * bool(calls)


def runners_up(lines: Sequence[SlowLine]) -> list[str]:
    others = [f"{place(each)} {each.share:.0%}" for each in lines[1:3] if each.share >= _RUNNER_UP]
    return [f"Next: {listed(others)}."] if others else []


def fact_sentences(loader: LoaderProfile, everything: bool = False) -> list[str]:
    """Those facts that may explain the loader's cost, or with `everything` all that are known."""
    facts, said = loader.facts, []
    used = facts.used_bytes
    if facts.decoded_bytes and used and (everything or facts.decoded_bytes >= _WASTE * used):
        is_inflated = any("zlib" in (each.calls or "") for each in loader.lines[:1])
        verb = "inflates" if is_inflated else "loads" if facts.decoder == "numpy" else "decodes"
        said.append(f"Each sample {verb} {byte_size(facts.decoded_bytes)} to use {byte_size(used)}.")
    if reading := _reading(loader, everything):
        said.append(reading)
    if facts.native_threads:
        who = facts.thread_library or "a library"
        said.append(f"In each worker, {who} starts {counted(facts.native_threads, 'thread')} of its own.")
    is_float64 = (facts.float64_share or 0) >= 0.5
    least = 1 if everything else _LARGE_FLOAT64_BYTES if is_float64 else _LARGE_BATCH_BYTES
    if facts.batch_bytes and facts.batch_bytes >= least:
        float64 = f", {facts.float64_share:.0%} of it as float64" if is_float64 else ""
        said.append(f"A batch holds {byte_size(facts.batch_bytes)}{float64}.")
    return said


def _reading(loader: LoaderProfile, everything: bool) -> str:
    facts = loader.facts
    read, files = facts.read_bytes or 0, facts.files_opened or 0
    waits = 1 - (loader.load_cpu_share or 0) - (loader.load_queued_share or 0) >= _STORAGE_SHARE
    sample_bytes = (facts.batch_bytes or 0) * loader.batches / loader.samples if loader.samples else 0
    is_wasteful = not facts.decoded_bytes and read >= max(_WASTE * sample_bytes, 100e3)
    if not ((files or read >= 1000) and (everything or waits or is_wasteful or files >= 3)):
        return ""
    count = counted(round(files), "file") if abs(files - round(files)) < 0.05 <= files else f"{amount(files)} files"
    parts = [f"reads {byte_size(read)}"] * (read >= 50) + [f"opens {count}"] * bool(files)
    opening = f", at {amount(facts.open_ms)} ms for each" if facts.open_ms and facts.open_ms >= 0.1 else ""
    return f"Each sample {' and '.join(parts)}{f' on {facts.file_system}' if facts.file_system else ''}{opening}."


def loop_time(profile: Profile) -> str:
    if not profile.loop_functions:
        share = sum(each.share for each in profile.step_lines)
        return f"The loop spends {share:.0%} of its time outside forward, backward and the optimiser."
    first, *others = profile.loop_functions[:3]
    shares = [
        f"{first.share:.0%} of its time in {first.function}",
        *(f"{it.share:.0%} in {it.function}" for it in others),
    ]
    return f"The loop spends {listed(shares)}."


def naming_a_loader(profile: Profile) -> list[str]:
    """The option for the slowest function that may make the batches, if there is one that costs enough."""
    slow = [each for each in profile.loop_functions if each.share >= NOTABLE]
    likely = [each for each in slow if DATA_NAMES.search(each.function) or not MODEL_NAMES.search(each.function)]
    return [
        f"If {each.function} makes the batches, add --loader {each.file}:{each.function} to time it as the loader."
        for each in likely[:1]
    ]
