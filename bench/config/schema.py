"""The type and range of every key. Defaults are in conf/, where each option's file also says which knobs it owns."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from omegaconf import BooleanNode, FloatNode, IntegerNode, StringNode, ValidationError

from loaderbench import user_code
from loaderbench.errors import UsageError, unknown
from loaderbench.settings import PUBLISHED_DEMANDS

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""


def class_names(value: Any) -> str | tuple[str, ...]:
    """The key `filter`, from a list or as it is typed."""
    if value in ("none", "paper"):
        return str(value)
    return tuple(sorted(set(names_in("filter", value))))


def names_in(key: str, value: Any) -> list[str]:
    """One name or several, from a list or as they are typed."""
    expected = (
        "none, paper, or class names such as [dog,truck]" if key == "filter" else "a name, or names such as [a,b]"
    )
    if isinstance(value, list | tuple):
        names = list(map(str, value))
    elif (text := str(value)).startswith("[") != text.endswith("]"):
        raise UsageError(f"Cannot read {key}={text}: expected {expected}.")
    else:
        names = list(map(unquoted, split(text[1:-1]) if text.startswith("[") else [text]))
    if not names or not all(names):
        what = "class name, so it would keep nothing" if key == "filter" else "name"
        raise UsageError(f"{key}={value} has an empty {what}.")
    return names


def split(text: str) -> list[str]:
    """At the commas outside brackets and quotes. A quote counts only where a value starts, so `o'clock` is a name."""
    parts, depth = [""], 0
    for token in re.findall(rf"(?:^|(?<=[\[,])) *(?:{_QUOTED})(?= *(?:[\],]|$))|.", text, re.DOTALL):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token, 0)
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def unquoted(text: str) -> str:
    return text[1:-1].replace(f"\\{text[0]}", text[0]) if re.fullmatch(_QUOTED, text) else text


def exists(text: str) -> bool:
    try:
        return Path(text).expanduser().exists()
    except (OSError, RuntimeError):
        return False


@dataclass(frozen=True)
class Rule:
    """A key's range, its words, or how its text is read."""

    least: float = 0
    most: float = math.inf
    words: tuple[str, ...] = ()  # all that a `str` may be, or what may stand in place of a number
    read: Callable[[Any], Any] | None = None  # for text, which neither Hydra nor YAML may take for a number


def _absolute(path: Any) -> str:
    """So that a configuration means one thing, wherever it is run."""
    return str(Path(str(path)).expanduser().resolve())


def _data_path(path: Any) -> str:
    if str(path).startswith("s3://"):
        return f"s3://{str(path).removeprefix('s3://').rstrip('/')}"
    if scheme := re.match(r"\w+://", str(path)):
        raise UsageError(f"Data is read from a disk or from s3://bucket/prefix, and not from {scheme[0]}.")
    return _absolute(path)


def _labels(name: Any) -> str:
    """A file is made absolute. Anything else may be a file in dataset.path, a keyword or a column, and stays."""
    return _absolute(name) if exists(str(name)) and Path(_absolute(name)).is_file() else str(name)


def _root(name: Any) -> str:
    """A folder here or in a bucket is made absolute. Anything else may be one beside the table, and stays."""
    return _data_path(name) if "://" in str(name) or exists(str(name)) else str(name)


def _function(reference: Any) -> str:
    found = user_code.absolute(str(reference))
    user_code.source_files(found)
    return found


def _paths(listed: Any) -> str:
    paths = sorted(map(_absolute, listed if isinstance(listed, list) else str(listed).split(os.pathsep)))
    if absent := [path for path in paths if not Path(path).exists()]:
        raise UsageError(f"loader.code names {absent[0]}, which does not exist.")
    return os.pathsep.join(paths)


def _fields(value: Any) -> str:
    """One name as it is, and several as a JSON list, since a knob is a single cell."""
    names = names_in("dataset.field", value)
    return json.dumps(names, ensure_ascii=False) if names[1:] else names[0]


def _tokenizer(name: Any) -> str:
    return _absolute(name) if name != "bytes" and exists(str(name)) else str(name)


Positive = Annotated[int, Rule(least=1)]
Verbatim = Annotated[str, Rule(read=str)]
AbsolutePath = Annotated[str, Rule(read=_absolute)]
Factory = Annotated[str, Rule(read=_function)]
Hertz = Annotated[int, Rule(least=1000, most=384_000)]
Delay = Annotated[int | float, Rule(most=10_000)]  # clients give up on a link that is slower


@dataclass
class AddressKeys:
    url: Verbatim
    endpoint: Verbatim
    profile: Verbatim
    region: Verbatim


@dataclass
class LoaderKeys(AddressKeys):
    """An adapter's other knobs have the types of their defaults."""

    prefetch: Positive
    shard_size: Positive
    shard_mb: Annotated[float, Rule(least=0.001)]
    streaming: bool
    upsample_chroma: bool
    python: Verbatim
    adapter: Factory
    path: AbsolutePath
    out: AbsolutePath
    data_dir: AbsolutePath
    split: Verbatim


@dataclass
class CustomLoaderKeys:
    """Its other knobs are the user's, and stay as typed."""

    factory: Factory
    count: Factory
    units: Factory
    unit: Verbatim
    audit: bool
    code: Annotated[str, Rule(read=_paths)]


@dataclass
class DatasetKeys:
    path: Annotated[str, Rule(read=_data_path)]
    in_place: bool
    labels: Annotated[str, Rule(read=_labels)]
    label_column: Verbatim
    root: Annotated[str, Rule(read=_root)]
    encoding: Verbatim
    whole_files: bool
    token_dtype: Annotated[str, Rule(words=("uint8", "uint16", "uint32", "int32", "int64"))]
    split: Verbatim
    samples: Positive
    image_size: Annotated[int, Rule(least=1, most=8192)]
    short_side: Annotated[int, Rule(least=1, most=8192)]
    seed: int
    skip_bad: bool
    max_pixels: Positive
    max_annotation_mb: Positive
    field: Annotated[str, Rule(read=_fields)]
    tokenizer: Annotated[str, Rule(read=_tokenizer)]
    tokenize: Annotated[str, Rule(words=("ahead", "live"))]
    sequence_length: Annotated[int, Rule(least=2, most=2**20)]
    packing: bool
    max_characters: Positive
    sample_rate: Hertz
    source_rate: Hertz
    channels: Annotated[int, Rule(least=1, most=2)]
    format: Verbatim
    max_seconds: Positive
    frames: Annotated[int, Rule(least=1, most=10_000)]
    stride: Positive
    keyframe_interval: Annotated[int, Rule(least=1, most=100_000)]
    source_frames: Annotated[int, Rule(least=1, most=100_000)]
    source_size: Annotated[int, Rule(least=16, most=4096)]


@dataclass
class ModelKeys:
    factory: Factory
    autocast: bool
    ema: bool
    channels_last: bool
    cudnn_benchmark: bool
    step_ms: float
    overlap: bool
    stragglers: Annotated[float, Rule(most=1)]
    slowdown: Annotated[float, Rule(least=1)]


@dataclass
class TransformKeys:
    factory: Factory
    mel_bins: Annotated[int, Rule(least=1, most=512)]


@dataclass
class ProtocolKeys:
    seconds: Annotated[float, Rule(least=0.01)]
    warmup_s: float
    confirm_s: float
    epochs: Positive
    batches: Annotated[int, Rule(least=2)]


@dataclass
class StorageKeys(AddressKeys):
    count: bool
    anonymous: bool
    requester_pays: bool


@dataclass
class NetworkKeys:
    rtt_ms: Delay
    jitter_ms: Delay
    min_ms: Delay
    mbps: Annotated[int | float, Rule(least=0.01, most=1_000_000)]


@dataclass
class BarrierKeys:
    staleness: int
    sample: int


@dataclass
class AllKeys:
    loader: LoaderKeys
    dataset: DatasetKeys
    model: ModelKeys
    transform: TransformKeys
    protocol: ProtocolKeys
    storage: StorageKeys
    network: NetworkKeys
    barrier: BarrierKeys
    workers: int
    batch_size: Positive
    gpus: int
    ranks: Positive
    filter: Annotated[str, Rule(read=class_names)]
    decoder: Annotated[str, Rule(words=("pil", "torchcodec", "turbojpeg", "native", "none", "soundfile", "pyav"))]
    normalize: Annotated[str, Rule(words=("host", "device"))]
    reduced_decode: bool
    device_prefetch: bool
    allocator: Annotated[str, Rule(words=("default", "retain"))]
    phase: Annotated[str, Rule(words=("train", "eval"))]
    sharding: Annotated[str, Rule(words=("auto", "strided", "contiguous", "rank0"))]
    rect: bool
    bucketing: bool
    cache: Annotated[str, Rule(words=("warm", "cold"))]
    shuffle: bool
    seed: int
    repeats: Annotated[int, Rule(least=1, words=("auto",))]
    budget_s: Annotated[float, Rule(least=0.1)]
    then: Verbatim
    slices: bool
    demand: Annotated[float, Rule(least=0.001, words=tuple(PUBLISHED_DEMANDS))]
    timeout_s: Annotated[float, Rule(least=0.1)]
    max_trials: Positive
    out: AbsolutePath
    data_dir: AbsolutePath


def _rules(schema: Any, prefix: str = "") -> Iterator[tuple[str, tuple[Any, Rule]]]:
    for name, hint in get_type_hints(schema, include_extras=True).items():
        if is_dataclass(hint):
            yield from _rules(hint, f"{name}.")
        else:
            yield prefix + name, get_args(hint) if get_origin(hint) is Annotated else (hint, Rule())


RULES, _CUSTOM = dict(_rules(AllKeys)), dict(_rules(CustomLoaderKeys, "loader."))
TEXT_KEYS = {key for key, (_, rule) in (RULES | _CUSTOM).items() if rule.read}
CHOICES = {key: rule.words for key, (kind, rule) in RULES.items() if kind is str and rule.words}
# These values are stored as null. An id leaves null keys out, so results from before a key was added keep theirs.
NULL_MEANS = {
    "normalize": "host",
    "reduced_decode": False,
    "device_prefetch": False,
    "allocator": "default",
    "model.overlap": False,
    "model.channels_last": False,
    "model.cudnn_benchmark": False,
    "storage.anonymous": False,
    "storage.requester_pays": False,
}
_NODES = {bool: BooleanNode(), int: IntegerNode(), float: FloatNode(), str: StringNode()}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a word"}


def checked(key: str, value: Any, default: Any, is_custom: bool = False) -> Any:
    """The value in its key's type. `is_custom` is for the knobs of `loader=custom`."""
    if value is None and (default is None or key in NULL_MEANS):
        return None
    kind, rule = (_CUSTOM if is_custom else RULES).get(key, (type(default), None))
    rule = rule or Rule(least=min(0, default) if kind in (int, float) else 0)
    if rule.read and value is not None:
        try:
            return rule.read(value)
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"Cannot use {key}={value}: {error}") from None
    if value in rule.words:
        return value
    if key in CHOICES:
        raise unknown(key, str(value), rule.words)
    # A whole number stays one under a null default, since stored ids have it so.
    kinds = [float] if type(default) is float else [each for each in get_args(kind) or [kind] if each in _NODES]
    if not kinds:
        if isinstance(value, bool | int | float | str):
            return value
        raise UsageError(f"{key} must be a number, true or false, or text: put {value} in quotes to pass it as text.")
    if (typed := _converted(value, kinds)) is None:
        raise UsageError(f"{key} must be {' or '.join([_WORDS[kinds[-1]], *rule.words])}, not {value!r}.")
    if type(typed) in (int, float) and not rule.least <= typed <= rule.most:
        bound = f"at least {rule.least:,}" if typed < rule.least else f"at most {rule.most:,}"
        raise UsageError(f"{key} must be {bound}, not {value}.")
    return None if is_custom and key == "loader.audit" and typed else typed  # the default, which must have its id


def _converted(value: Any, kinds: list[Any]) -> Any:
    """As a structured config converts it, so "4" from the environment is 4; but 2 is not true, nor inf a number."""
    for kind in kinds:
        with suppress(ValidationError, OverflowError):
            typed = _NODES[kind].validate_and_convert(value)
            is_loose = kind is bool and not re.fullmatch("true|false", str(value), re.IGNORECASE)
            return None if is_loose or (isinstance(typed, float) and not math.isfinite(typed)) else typed
    return None
