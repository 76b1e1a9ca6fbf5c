"""From documents to rows: tokenised, and truncated or packed. Also the source of made-up documents."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.cache import digest
from loaderbench.datasets.schema import Field, Schema
from loaderbench.datasets.sources.source import Contents, Forecast, Recipe, Records, Source
from loaderbench.datasets.text.tokenizer import BYTES, Tokenizer, load_tokenizer, read_definition
from loaderbench.errors import Unavailable, UsageError, unknown

Document = bytes | NDArray[Any]  # text in UTF-8, or token ids
_Tokenised = tuple[bytes, NDArray[Any]]  # a text, if it is known, and its tokens

_CHUNK_BYTES, _CHUNK_DOCUMENTS = 250_000, 1000  # tokenised together


@dataclass(frozen=True, kw_only=True)
class TextSource(Source):
    """A row is a document or a packed block. Its `length` in tokens is known even if they are made live."""

    modality = "text"

    tokenizer: str = BYTES
    tokenize: str = "ahead"
    sequence_length: int = 2048
    packing: bool = False

    def __post_init__(self) -> None:
        if self.packing and self.tokenize == "live":
            raise UsageError("dataset.packing=true packs tokens while preparing, so it needs dataset.tokenize=ahead.")

    @abstractmethod
    def documents(self, split: str, data_dir: Path) -> Recipe:
        """Its records are `Document`s, all of one kind, and it can be read several times."""

    @property
    def schema(self) -> Schema:
        return self._schema(self._load()[1].vocab_size)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        documents = self.documents(split, data_dir)
        key = documents.key, digest(read_definition(self.tokenizer)), self.tokenize, self.sequence_length, self.packing
        return Recipe(key, lambda: self._contents(documents.read), documents.notes)

    def _schema(self, vocab_size: int) -> Schema:
        dtype = np.min_scalar_type(vocab_size - 1).name
        payload = Field("text", "bytes") if self.tokenize == "live" else Field("tokens", "array", dtype, (None,))
        return Schema(payload, modality="text", task="language_modeling")

    def _load(self) -> tuple[str, Tokenizer]:
        definition = read_definition(self.tokenizer)
        try:
            return definition, load_tokenizer(definition)
        except Unavailable:
            raise
        except Exception as error:  # before 1.0 the library raises no narrower type
            raise UsageError(f"dataset.tokenizer {self.tokenizer} is not a tokenizer.json: {error}") from None

    def _contents(self, read: Callable[[], Contents]) -> Contents:
        (definition, tokenizer), documents = self._load(), read()
        # The first document that is not empty tells whether all are token ids.
        empty = 0
        first: Any = b""
        for first in documents.records:
            if len(first):
                break
            empty += 1
        records: Iterator[Any] = chain(repeat(b"", empty), [first] if len(first) else [], documents.records)
        if isinstance(first, bytes):
            vocab_size, pairs = tokenizer.vocab_size, _tokenised(records, tokenizer)
        else:
            vocab_size, pairs = self._vocab_size(read().records, tokenizer), ((b"", ids) for ids in records)
        metadata: dict[str, Any] = {"vocab_size": vocab_size, "sequence_length": self.sequence_length}
        metadata |= {"tokenizer": definition} if self.tokenize == "live" else {}
        schema, notes = self._schema(vocab_size), documents.notes
        rows = (self._blocks if self.packing else self._truncated)(_not_empty(pairs, notes), schema.payload, notes)
        count = None if self.packing else documents.count
        return Contents([], count, documents.nbytes, rows, notes, metadata, schema=schema)

    def _vocab_size(self, documents: Iterable[NDArray[Any]], tokenizer: Tokenizer) -> int:
        """For data that is tokenised already. It takes a pass of its own, since it sets the type that is stored."""
        if self.tokenize == "live":
            raise UsageError("The data is token ids already, so it needs dataset.tokenize=ahead.")
        lowest = highest = 0
        for ids in filter(len, documents):
            lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
        if lowest < 0 or (self.tokenizer != BYTES and highest >= tokenizer.vocab_size):
            whose = "no tokenizer has" if lowest < 0 else f"dataset.tokenizer={self.tokenizer} lacks"
            raise UsageError(f"The data has the token id {lowest or highest}, which {whose}.")
        return highest + 1 if self.tokenizer == BYTES else tokenizer.vocab_size

    def _truncated(self, documents: Iterable[_Tokenised], payload: Field, notes: list[str]) -> Records:
        most = self.sequence_length
        cut = lost = 0
        for id, (text, tokens) in enumerate(documents):
            cut, lost = cut + (len(tokens) > most), lost + max(0, len(tokens) - most)
            stored = text if payload.kind == "bytes" else tokens[:most].astype(payload.dtype)
            yield {"id": id, payload.name: stored, "length": min(len(tokens), most)}
        if cut:
            notes.append(
                f"Truncated {cut:,} of the documents to dataset.sequence_length={most}, losing {lost:,} tokens."
            )

    def _blocks(self, documents: Iterable[_Tokenised], payload: Field, notes: list[str]) -> Records:
        block, id, filled = np.empty(self.sequence_length, payload.dtype), 0, 0
        for _, tokens in documents:
            while len(tokens):
                part, tokens = tokens[: len(block) - filled], tokens[len(block) - filled :]
                block[filled : filled + len(part)] = part
                filled += len(part)
                if filled == len(block):
                    yield {"id": id, "tokens": block.copy(), "length": filled}
                    id, filled = id + 1, 0
        if not id:
            raise UsageError(f"The text has {filled:,} tokens, too few for one block: lower dataset.sequence_length.")
        if filled:
            notes.append(f"Packing leaves out the last {filled:,} tokens, which fill no block of {len(block):,}.")


def _tokenised(texts: Iterable[bytes], tokenizer: Tokenizer) -> Iterator[_Tokenised]:
    for chunk in _chunks(texts):
        for text, tokens in zip(chunk, tokenizer.encode_all(chunk), strict=True):
            yield text, tokens if text.strip() else tokens[:0]


def _not_empty(documents: Iterable[_Tokenised], notes: list[str]) -> Iterator[_Tokenised]:
    kept = empty = 0
    for text, tokens in documents:
        if len(tokens):
            kept += 1
            yield text, tokens
        else:
            empty += 1
    if not kept:
        raise UsageError("The data has no document with any text in it.")
    if empty:
        notes.append(f"Left out {empty:,} of the documents, which are empty.")


def _chunks(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    chunk, nbytes = [], 0
    for text in texts:
        chunk.append(text)
        nbytes += len(text)
        if nbytes >= _CHUNK_BYTES or len(chunk) == _CHUNK_DOCUMENTS:
            yield chunk
            chunk, nbytes = [], 0
    yield chunk


COUNTS = {"train": 50_000, "val": 5_000}
MEDIAN_BYTES, SIGMA = 300, 0.9
_MEAN_BYTES = round(MEDIAN_BYTES * math.exp(SIGMA**2 / 2))
_SURE = 0.97  # the share of the expected bytes that a forecast counts on, since the lengths are random
_WORDS, _POOL_WORDS = 20_000, 200_000
_SYLLABLES = [first + last for first in "bdfghklmnprstvw" for last in "aeiou"]


@dataclass(frozen=True, kw_only=True)
class RandomText(TextSource):
    """Made-up words. Lengths are log-normal, as on the web: most documents are short, and a few very long."""

    is_generated = True

    seed: int = 0

    def forecast(self, split: str) -> Forecast:
        if split not in COUNTS:
            raise unknown("dataset.split", split, COUNTS)
        count = self.samples or COUNTS[split]
        if self.packing:
            each = self.sequence_length / (_SURE * _MEAN_BYTES)
            return Forecast(max(1, int(count / each)), count * _MEAN_BYTES, self.sequence_length, documents_each=each)
        return Forecast(count, count * _MEAN_BYTES, min(_MEAN_BYTES, self.sequence_length))

    def documents(self, split: str, data_dir: Path) -> Recipe:
        nbytes, count = self.forecast(split).nbytes, self.samples or COUNTS[split]
        return Recipe((self.seed, split, count), lambda: Contents([], count, nbytes, _texts(self.seed, split, count)))


def _texts(seed: int, split: str, count: int) -> Records:
    """Each is a stretch of one long text, whose words follow Zipf's law."""
    generator = np.random.default_rng([seed, split == "val"])
    syllables = generator.choice(_SYLLABLES, (_WORDS, 4)).tolist()
    words = ["".join(own[: 1 + int(math.log10(rank + 1))]) for rank, own in enumerate(syllables)]
    ranks = (_WORDS ** generator.random(_POOL_WORDS)).astype(int) - 1
    pool = " ".join(words[rank] for rank in ranks.tolist()).encode()
    for _ in range(count):
        length = min(max(2, round(generator.lognormal(math.log(MEDIAN_BYTES), SIGMA))), len(pool))
        start = int(generator.random() * (len(pool) - length))
        yield pool[start : start + length]
