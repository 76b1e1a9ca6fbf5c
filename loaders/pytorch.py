"""PyTorch's DataLoader over the prepared files."""

from collections.abc import Iterable
from typing import Any

from loaderbench.loaders.adapter import Adapter, LoaderSpec, Package, Spec, Support
from loaderbench.loaders.shared.torch_loader import EpochSampler, PlainFiles, data_loader, loader_snippet


class PyTorch(Adapter):
    package = Package("torch", modules=("torch.utils.data",))
    supports = Support(filter="index", ordered=True, resume="exact")

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        return data_loader(PlainFiles(spec), spec, sampler=EpochSampler(spec))

    def snippet(self, spec: Spec) -> str:
        return loader_snippet(spec)
