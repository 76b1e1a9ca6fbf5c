"""How many samples a batch holds, from its fields and from what its loader declares. An ambiguous one is refused."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from numbers import Number
from typing import Any, NamedTuple

from loaderbench.errors import UsageError
from loaderbench.results.columns import CodedWarning

Count = Callable[[Any], int]
MOST_VIEWS = 4  # by convention, a longer list of like things is samples
_CHANNELS = (1, 3)
_SHOWN = 6
_INSPECTED = 8  # items at each end of a list: the first batch is timed too, and may hold a million tokens


class Reading(NamedTuple):
    """`count` gives `samples` for this batch. It is `usual` if convention favours it over the others."""

    samples: int
    count: Count
    usual: bool = True
    tied: bool = False  # another axis of the same field is as long, so later batches may prove this one wrong


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """What a batch may look like."""

    axes: int = 1  # 2 allows time-major arrays
    ragged: bool = False  # some fields may have rows that are not samples, such as a graph's nodes
    stacked: bool = False  # by PyTorch's default collation, after which only text is a list of samples

    def readings(self, value: Any) -> list[Reading]:
        if count := _own_count(value):
            return [Reading(count(value), count)]
        if shape := shape_of(value):
            tied = len(shape) > 1 and shape[0] == shape[1]
            sizes = shape[: 1 if is_pictures(value) else self.axes]  # their second axis is the channels'
            return [Reading(size, _axis(axis), axis == 0, tied) for axis, size in enumerate(sizes)]
        if is_sequence(value):
            return self._of_sequence(value)
        if _has_only_length(value):
            return [Reading(len(value), len)]
        return self.of_fields(value, parts_of(value))

    def of_fields(self, value: Any, fields: Mapping[Any, Any]) -> list[Reading]:
        found = {key: self.readings(field) for key, field in fields.items() if has_rows(field) and not is_empty(field)}
        sizes = [{reading.samples for reading in readings} for readings in found.values()]
        return [
            reading._replace(count=_within(value, key, reading.count))
            for key in sorted(found, key=lambda key: not is_pictures(fields[key]))
            for reading in found[key]
            if self.ragged or all(reading.samples in own for own in sizes)
        ]

    def _of_sequence(self, items: Any) -> list[Reading]:
        as_fields = self.of_fields(items, parts_of(items))
        if not _are_alike(items, deep=bool(as_fields) and not self.ragged) or (self.stacked and as_fields):
            return as_fields
        if all(is_one_sample(item, likely=False) for item in parts_of(items).values()):
            return [Reading(len(items), len)]
        holds_batches = any(map(is_pictures, leaves(items[0])))
        is_short = len(items) <= MOST_VIEWS or (holds_batches and _are_crops(items))
        are_samples = is_one_sample(items[0], likely=True) or not (is_short or holds_batches)
        are_fields = is_short and not are_samples and (holds_batches or isinstance(items, tuple))
        tied = any(reading.samples == len(items) for reading in as_fields)
        return [
            Reading(len(items), len, are_samples or not (as_fields or isinstance(items, tuple)), tied),
            *(reading._replace(usual=reading.usual and are_fields, tied=reading.tied or tied) for reading in as_fields),
        ]


def is_one_sample(value: Any, likely: bool) -> bool:
    """Whether this is a picture with its label. Where a single sample is `likely`, less is needed to show one."""
    if is_sequence(value) and _are_alike(value):
        return False
    parts = list(leaves(value))
    sized = [part for part in parts if has_rows(part)]
    is_labelled = any(_is_scalar(part) for part in parts)
    if pictures := [part for part in parts if is_picture(part)]:
        rows = {shape_of(picture)[:1] for picture in pictures}
        others = (part for part in sized if not is_picture(part))
        return (is_labelled or likely) and not any(shape_of(part)[:1] in rows or is_pictures(part) for part in others)
    return likely and (not sized or (is_labelled and [len(shape_of(part)) for part in sized] == [1]))


def is_empty(batch: Any) -> bool:
    """What a collate function returns when it has given up: None, or containers with nothing in them."""
    return all(part is None or shape_of(part)[:1] == (0,) or (is_sequence(part) and not part) for part in leaves(batch))


def is_picture(value: Any) -> bool:
    shape = shape_of(value)
    is_channels_last = len(shape) == 3 and shape[2] == 3 and str(_attribute(value, "dtype")).endswith("uint8")
    is_channels_first = len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) > 1
    return is_channels_first or is_channels_last or hasattr(type(value), "getbands")


def is_pictures(value: Any) -> bool:
    shape = shape_of(value)
    return len(shape) == 4 and (shape[1] in _CHANNELS or shape[3] in _CHANNELS)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not hasattr(value, "_fields")


def has_rows(value: Any) -> bool:
    if _own_count(value) or shape_of(value) or is_sequence(value) or _has_only_length(value):
        return True
    return any(map(has_rows, parts_of(value).values()))


def shape_of(value: Any) -> tuple[int, ...]:
    return () if _own_count(value) else tuple(_attribute(value, "shape") or ())


def parts_of(value: Any) -> Mapping[Any, Any]:
    """A container's items or fields, by their keys."""
    if is_sequence(value):
        indices = range(len(value)) if len(value) <= 2 * _INSPECTED else [*range(_INSPECTED), *range(-_INSPECTED, 0)]
        return {index: value[index] for index in indices}
    if _is_mapping(value):
        return dict(value)
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def leaves(value: Any) -> Iterator[Any]:
    """A list of numbers or of text is one leaf, as an array is."""
    parts = {} if _own_count(value) else parts_of(value)
    is_flat = is_sequence(value) and _are_alike(value) and all(map(_is_scalar, parts.values()))
    if is_flat or not (parts or _is_mapping(value)):
        yield value
        return
    for part in parts.values():
        yield from leaves(part)


def describe(value: Any) -> str:
    """Such as `{x: (144, 4), y: (16,)}`."""
    if shape := shape_of(value):
        return str(shape)
    if is_sequence(value):
        parts = [describe(item) for item in parts_of(value).values()]
        return f"[{len(value)} × {parts[0]}]" if len(parts) > 1 and len(set(parts)) == 1 else f"[{_joined(parts)}]"
    if fields := parts_of(value):
        return f"{{{_joined([f'{key}: {describe(field)}' for key, field in fields.items()])}}}"
    return type(value).__name__


def _joined(parts: list[str]) -> str:
    return ", ".join(parts[:_SHOWN]) + ", …" * (len(parts) > _SHOWN)


def _attribute(value: Any, name: str) -> Any:
    """A dict whose keys double as attributes may raise KeyError for the others, or make them up."""
    return None if isinstance(value, dict) else getattr(value, name, None)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes | Number) or _attribute(value, "ndim") == 0


def _is_mapping(value: Any) -> bool:
    """As `dict` sees it. PyTorch Geometric's `Data` is one, and its length is that of its keys."""
    has_keys = hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")
    return isinstance(value, Mapping) or (has_keys and not hasattr(value, "shape"))


def _has_only_length(value: Any) -> bool:
    return isinstance(value, Sized) and not (isinstance(value, tuple) or _is_mapping(value) or _is_scalar(value))


def _are_crops(items: Any) -> bool:
    """Multi-crop: some large views, then some small ones."""
    return len(list(groupby(items, shape_of))) == 2


def _own_count(value: Any) -> Count | None:
    """For the types that know how many samples they hold, whatever their arrays look like."""
    if hasattr(type(value), "batch_sizes"):  # torch's PackedSequence
        return lambda packed: int(packed.batch_sizes[0])
    if isinstance(_attribute(value, "num_graphs"), int):  # PyTorch Geometric's Batch
        return lambda graphs: int(graphs.num_graphs)
    if _attribute(value, "is_nested") is True:
        return lambda nested: int(nested.size(0))
    return None


def _are_alike(items: Any, deep: bool = False) -> bool:
    def kind(item: Any) -> object:
        if isinstance(item, Number):
            return Number
        inner = frozenset(map(kind, parts_of(item).values())) if deep else None
        return type(item), str(_attribute(item, "dtype")), _attribute(item, "ndim"), inner

    some = parts_of(items).values()
    return len(set(map(kind, some))) <= 1 and not any(item is None for item in some)


def _rows(array: Any) -> int:
    return array.shape[0]  # type: ignore[no-any-return]


def _axis(axis: int) -> Count:
    return (lambda array: array.shape[axis]) if axis else _rows


def _within(value: Any, key: Any, count: Count) -> Count:
    """These run on every batch, so the usual case is a single call."""
    if not _is_mapping(value) and not is_sequence(value):
        return lambda batch: count(getattr(batch, key))
    return (lambda batch: batch[key].shape[0]) if count is _rows else lambda batch: count(batch[key])


_REMEDY = "give loader.count=file.py:function, or measure(count=function), which returns a batch's number of samples"


@dataclass(frozen=True)
class Batching:
    """What is known of a loader's batches before any is seen."""

    size: int | None = None  # of the first
    last: int | None = None  # the size of a short last one
    is_drawn: bool = False  # a DataLoader draws the samples, so `size` is a fact, and not what was asked for
    is_stacked: bool = False  # and collates them in PyTorch's default way
    is_unbatched: bool = False  # a DataLoader that passes on its dataset's items, be they samples or batches

    @classmethod
    def of(cls, loader: Any, asked: int | None) -> "Batching":
        if not (hasattr(loader, "batch_sampler") and hasattr(loader, "collate_fn")):
            return cls(_batch_size(loader) or asked)
        sampler = loader.batch_sampler
        if sampler is None:
            sampler = getattr(loader, "sampler", None)  # which may give lists of indices
            if not _batch_size(sampler):
                return cls(asked, is_unbatched=True)
        is_stacked = getattr(loader.collate_fn, "__name__", None) == "default_collate"
        if isinstance(sampler, Sequence) and sampler:
            return cls(len(sampler[0]), is_drawn=True, is_stacked=is_stacked)
        if not (size := _batch_size(sampler)):
            return cls(asked, is_stacked=is_stacked)
        with suppress(TypeError, AttributeError, NotImplementedError):
            total = len(sampler.sampler)
            return cls(min(size, total), total % size, is_drawn=True, is_stacked=is_stacked)
        return cls(size, is_drawn=True, is_stacked=is_stacked)


def counter(batch: Any, batching: Batching) -> tuple[Count, CodedWarning | None]:
    """The function that counts batches like this one, and a warning if it rests on convention alone."""
    if _is_plain_object(batch):
        of_attributes, warning = counter(vars(batch), batching)
        return lambda batch: of_attributes(vars(batch)), warning
    agreed = BatchLayout(stacked=batching.is_stacked).readings(batch)
    if batching.size == 1 and batching.is_drawn and not batching.is_stacked and not _of_one(batch):
        batching = Batching(is_unbatched=True)  # it unwraps the dataset's one item
    is_collated = batching.is_drawn or batching.is_stacked
    if not is_collated and is_one_sample(batch, batching.is_unbatched):
        reading = Reading(1, lambda batch: int(batch is not None))
        is_sure = not any(1 < other.samples == batching.size for other in agreed)
    elif count := _of_declared_size(batch, batching, agreed):
        reading = Reading(count(batch), count)
        usual = {other.samples for other in agreed if other.usual}
        is_sure = batching.is_drawn or not usual or reading.samples in usual
    else:
        reading, is_sure = _by_fields(batch, batching, agreed)
    if not is_collated and reading.samples != _number_of_dicts(batch) > 1:
        raise _ambiguity(batch, batching)  # one dict for each pipeline would add up, and one for each view would not
    text = f"A batch of {describe(batch)} was counted as {reading.samples} samples. If it is not, {_REMEDY}."
    return reading.count, None if is_sure else CodedWarning("count_in_doubt", text)


def _of_one(batch: Any) -> bool:
    return any(reading.samples == 1 for reading in BatchLayout(axes=2, ragged=True).readings(batch))


def _of_declared_size(batch: Any, batching: Batching, agreed: list[Reading]) -> Count | None:
    def fitting(readings: list[Reading]) -> list[Reading]:
        found = [reading for reading in readings if reading.samples == batching.size]
        return sorted(found, key=lambda reading: (reading.tied, not reading.usual))

    on_any_axis = fitting(BatchLayout(axes=2, stacked=batching.is_stacked).readings(batch))
    if found := fitting(agreed):
        if found[0].tied and batching.last is not None and not batching.is_stacked:
            return _whichever_fits(on_any_axis[:2], {batching.size, batching.last})
        return found[0].count
    if on_any_axis and not batching.is_stacked:
        if agreed and not batching.is_drawn and any(reading.usual for reading in agreed):
            raise _ambiguity(batch, batching)  # time-major, or from a loader that ignores the size that was asked for
        return on_any_axis[0].count
    if not any(reading.usual for reading in agreed) and (found := fitting(BatchLayout(ragged=True).readings(batch))):
        return found[0].count
    return None


def _whichever_fits(readings: list[Reading], sizes: set[int | None]) -> Count:
    """Two axes were as long in the first batch. Only the samples' axis keeps to the sizes that the sampler draws."""
    counts = [reading.count for reading in readings]

    def count(batch: Any) -> int:
        found = [count(batch) for count in counts]
        return min((size for size in found if size in sizes), default=found[0])

    return count


def _by_fields(batch: Any, batching: Batching, agreed: list[Reading]) -> tuple[Reading, bool]:
    """Where no size is declared, or the batch does not have it. Also says whether no other reading is possible."""
    usual = [reading for reading in agreed or _of_telling_field(batch) if reading.usual]
    if len({reading.samples for reading in agreed}) == 1 and not (is_sequence(batch) and agreed[0].count is len):
        usual = usual or agreed
    elif isinstance(batch, tuple) and len(batch) <= MOST_VIEWS and agreed and agreed[0].count is len:
        usual = agreed[1:] or usual  # (inputs, targets), though each may look like a picture
    if len({reading.samples for reading in usual}) != 1:
        raise _ambiguity(batch, batching)
    reading = min(usual, key=lambda reading: reading.tied)
    # A collate function may leave samples out. One that makes more of them, or packs them into a row, hides them.
    drawn = batching.size if batching.is_drawn and not batching.is_stacked else None
    if drawn and not 1 < reading.samples <= drawn:
        raise _ambiguity(batch, batching)
    parts = list(leaves(batch))
    is_sure = len({reading.samples for reading in agreed}) == 1
    if batching.size and not batching.is_stacked and any(len(shape_of(part)) > 1 for part in parts):
        # Its rows may be nodes or time steps, unless they are pictures or the audit has their ids.
        is_sure = is_sure and (any(map(is_pictures, parts)) or "id" in parts_of(batch))
    if batching.is_unbatched:
        if all(len(shape_of(part)) == 1 for part in parts) or not all(map(has_rows, parts)):
            raise _ambiguity(batch, batching)  # a single sample looks just like this
        is_sure = is_sure and len(parts) > 1 and any(map(is_pictures, parts))
    return reading, is_sure and not drawn


def _of_telling_field(batch: Any) -> list[Reading]:
    """Beside ragged entries, the ids or a stack of pictures tell, unless it may be several for each sample."""
    fields = parts_of(batch)
    if has_rows(fields.get("id")):
        return BatchLayout().of_fields(batch, {"id": fields["id"]})
    stacks = {key: field for key, field in fields.items() if len(shape_of(field)) == 4}
    labels = [len(field) for field in fields.values() if len(shape_of(field)) == 1]
    found = BatchLayout().of_fields(batch, stacks)
    return [one for one in found if not any(0 < rows < one.samples and not one.samples % rows for rows in labels)]


def _is_plain_object(batch: Any) -> bool:
    return not isinstance(batch, Sized) and bool(getattr(batch, "__dict__", None)) and not has_rows(batch)


def _number_of_dicts(batch: Any) -> int:
    is_list = isinstance(batch, list) and all(isinstance(item, Mapping) for item in batch)
    return len(batch) if is_list and len({frozenset(item) for item in batch}) == 1 else 0


def _batch_size(owner: Any) -> int | None:
    size = getattr(owner, "batch_size", None)
    return size if isinstance(size, int) else None


def _ambiguity(batch: Any, batching: Batching) -> UsageError:
    given = f", with batch_size={batching.size}" if batching.size else ""
    rows = BatchLayout().of_fields(batch, parts_of(batch)) if isinstance(batch, list) and len(batch) > 1 else []
    either = f"It could be {len(batch)} samples, or {len(batch)} fields of {rows[0].samples}. " if rows else ""
    shown = describe(batch)
    return UsageError(f"Cannot count the samples in a batch of {shown}{given}. {either}To settle it, {_REMEDY}.")
