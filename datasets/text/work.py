"""The work that every loader does on text: tokenise, unless that was done, and pad."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.audit import ContentAudit
from loaderbench.datasets.padding import PaddedLayout, PaddedWork
from loaderbench.datasets.schema import Row, Sample, Schema
from loaderbench.datasets.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextWork(PaddedWork):
    """A batch has `id`, `length`, and `input_ids` (N × the longest, padded with 0 on the right), all int64."""

    key = "input_ids"

    stored: Schema
    sequence_length: int
    tokenizer: Tokenizer | None  # if the rows hold text
    skips_payload: bool = False  # each document is one token

    @property
    def decoder(self) -> str:  # type: ignore[override]
        return self.tokenizer.name if self.tokenizer else "none"

    @property
    def schema(self) -> Schema:
        return self.stored

    def decode(self, payload: Any) -> NDArray[np.int64]:
        if self.skips_payload:
            return np.zeros(1, np.int64)
        tokens = self.tokenizer.encode(bytes(payload)) if self.tokenizer else payload
        return np.array(tokens[: self.sequence_length], np.int64)

    def for_ids(self) -> "TextWork":
        return replace(self, skips_payload=True)

    def process(self, row: Row) -> Sample:
        tokens = self.decode(row[self.stored.payload.name])
        return {"id": int(row["id"]), "input_ids": tokens, "length": len(tokens)}


class TextAudit(ContentAudit):
    """Every token must be the source's."""

    layout = PaddedLayout
