"""From text to token ids, by a Hugging Face tokenizer or by bytes. A trial gets it from the manifest, never the hub."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.extras import require_extra
from loaderbench.errors import UsageError

BYTES = "bytes"
_FILE = "tokenizer.json"


class ByteTokenizer:
    """A token for each byte of UTF-8."""

    name, vocab_size = BYTES, 256

    def encode(self, text: bytes) -> NDArray[Any]:
        return np.frombuffer(text, np.uint8)

    def encode_all(self, texts: Sequence[bytes]) -> list[NDArray[Any]]:
        return list(map(self.encode, texts))


class HuggingFaceTokenizer:
    """With the special tokens that it adds, and without any padding or truncation that it was saved with."""

    def __init__(self, definition: str) -> None:
        require_extra("text", "tokenizers")
        import tokenizers

        loaded: Any = tokenizers.Tokenizer.from_str(definition)
        if hasattr(loaded, "compile"):
            loaded.padding = loaded.truncation = None
            loaded = loaded.compile()
            if os.environ.get("OMP_NUM_THREADS") == "1":  # as in a trial, where a long text must not take all cores
                tokenizers.set_max_threads(1)
        else:  # before 1.0, as in Mosaic's environment
            loaded.no_padding()
            loaded.no_truncation()
        self._definition, self._tokenizer, self.name = definition, loaded, f"tokenizers {tokenizers.__version__}"

    def __reduce__(self) -> tuple[Any, ...]:
        return load_tokenizer, (self._definition,)

    @property
    def vocab_size(self) -> int:
        """Ids may have gaps, and the special tokens need not be in the vocabulary."""
        return int(max([*self._tokenizer.get_vocab().values(), *self.encode(b"")])) + 1

    def encode(self, text: bytes) -> NDArray[Any]:
        return np.array(self._tokenizer.encode(text.decode()).ids, np.int64)

    def encode_all(self, texts: Sequence[bytes]) -> list[NDArray[Any]]:
        """On all cores."""
        return [np.array(each.ids, np.int64) for each in self._tokenizer.encode_batch([t.decode() for t in texts])]


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


@cache
def load_tokenizer(definition: str) -> Tokenizer:
    return ByteTokenizer() if definition == BYTES else HuggingFaceTokenizer(definition)


def read_definition(name: str) -> str:
    """`bytes`, or the content of the tokenizer.json that a path or a name on the hub leads to."""
    if name == BYTES:
        return BYTES
    is_path = name.startswith(("/", ".", "~")) or name.endswith(".json") or Path(name).exists()
    file = Path(name) if is_path else _download(name)
    try:
        return (file / _FILE if file.is_dir() else file).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(
            f"Cannot read dataset.tokenizer {name} ({cause}): expected a {_FILE}, or its folder."
        ) from None


def _download(name: str) -> Path:
    require_extra("text", "tokenizers")
    from huggingface_hub import hf_hub_download

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(name, _FILE, local_files_only=True))
    try:
        return Path(hf_hub_download(name, _FILE))
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UsageError(
            f"Cannot get the {_FILE} of {name} from the Hugging Face Hub ({cause}): check dataset.tokenizer, or give "
            "it a path, or `bytes`."
        ) from None
