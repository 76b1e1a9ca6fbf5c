"""What libraries with decoders and operators of their own have in common."""

from typing import TYPE_CHECKING

from loaderbench.errors import Unsupported
from loaderbench.loaders.adapter import ImageSpec, Keys

if TYPE_CHECKING:
    from loaderbench.datasets.image.work import ImageWork


def may_default_to_own_decoder(keys: Keys) -> bool:
    """Whether the decoder was left open, and nothing needs the shared one. Images in place may be of any kind."""
    needs_shared = keys["reduced_decode"] or keys["transform"] == "custom" or keys.get("dataset.in_place")
    return keys["decoder"] is None and not needs_shared


def refuse_foreign_work(library: str, work: "ImageWork") -> None:
    if work.factory:
        raise Unsupported(f"{library} runs only its own operators, so it cannot apply a custom transform.")
    if work.decoder not in ("pil", "native"):
        raise Unsupported(f"{library} has a decoder of its own, so it cannot use decoder={work.decoder}.")
    if work.rect:
        raise Unsupported(f"{library} delivers images of one size, so it cannot pad each batch for rect=true.")


def resizes(spec: ImageSpec) -> bool:
    """Whether any image is cropped or scaled."""
    work, manifest = spec.work, spec.manifest
    if work.is_random if work.task == "detection" else work.transform == "imagenet":
        return True
    return bool((manifest.heights != work.size.height).any() or (manifest.widths != work.size.width).any())
