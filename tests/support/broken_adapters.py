"""Adapters with one fault each, of the kinds that real ones have had."""

import time
from dataclasses import replace

import torch
from PIL import Image

from loaderbench.adapters import Support
from loaderbench.loaders.litdata import LitData
from loaderbench.loaders.pytorch import PyTorch
from loaderbench.loaders.shared.epochs import Epochs
from loaderbench.loaders.shared.torch_loader import EpochSampler, PlainFiles, data_loader
from loaderbench.loaders.spdl import Spdl


class Altered(PyTorch):
    def open(self, spec):
        loader = super().open(spec)
        return Epochs(lambda epoch: (batch | self.alter(batch) for batch in loader))


class SwapsChannels(Altered):
    def alter(self, batch):
        return {"image": batch["image"].flip(1)}


class Brightens(Altered):
    def alter(self, batch):
        return {"image": batch["image"] + 3 / 255}


class SpoilsOneImage(Altered):
    def alter(self, batch):
        return {"image": batch["image"] + (batch["id"] == 7)[:, None, None, None] * 5 / 255}


class ShiftsLabels(Altered):
    def alter(self, batch):
        return {"label": batch["label"].roll(1)}


class ShiftsBoxes(Altered):
    def alter(self, batch):
        return {"boxes": [boxes + 1 for boxes in batch["boxes"]]}


class DeliversBytes(Altered):
    def alter(self, batch):
        return {"image": batch["image"].to(torch.uint8)}


class RepeatsPerWorker(PyTorch):
    def open(self, spec):
        class Everything(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (PlainFiles(spec)[id] for id in spec.ids().tolist())

        return data_loader(Everything(), spec)


class LosesAShard(PyTorch):
    def open(self, spec):
        return super().open(replace(spec, subset=spec.ids()[17:]))


class IgnoresTheFilter(PyTorch):
    def open(self, spec):
        return super().open(replace(spec, classes=None))


class IgnoresRanks(PyTorch):
    def open(self, spec):
        return super().open(replace(spec, rank=0, world_size=1))


class NeverReshuffles(PyTorch):
    def open(self, spec):
        return data_loader(PlainFiles(spec), spec, sampler=list(EpochSampler(spec)))


class AlwaysShuffles(PyTorch):
    def open(self, spec):
        return super().open(replace(spec, shuffle=True))


class SkipsAugmentation(PyTorch):
    def open(self, spec):
        return super().open(replace(spec, work=replace(spec.work, augment=False)))


class SeedsWorkersAlike(PyTorch):
    def open(self, spec):
        return data_loader(
            PlainFiles(spec), spec, sampler=EpochSampler(spec), worker_init_fn=lambda _: torch.manual_seed(0)
        )


class SeedsOwnOperatorsAlike(SeedsWorkersAlike):
    def open(self, spec):
        return super().open(replace(spec, work=replace(spec.work, record_rng_draw=False)))


class DropsAsDeclared(LosesAShard):
    def evening_out(self, spec):
        return 17, 0


class StarvesTheLastRank(PyTorch):
    def open(self, spec):
        ids = spec.ids() if spec.rank == 0 else spec.ids()[:0]
        return super().open(replace(spec, subset=ids, rank=0, world_size=1))


class ShardsUnevenly(PyTorch):
    def open(self, spec):
        return super().open(
            replace(spec, subset=spec.ids()[:24] if spec.rank else spec.ids()[24:], rank=0, world_size=1)
        )


class ShiftsNotes(Altered):
    def alter(self, batch):
        return {"notes": batch["notes"].roll(1, 1)}


class ShiftsTokens(Altered):
    def alter(self, batch):
        return {"input_ids": batch["input_ids"].roll(1, 1)}


class PadsTooFar(Altered):
    def alter(self, batch):
        return {"input_ids": torch.nn.functional.pad(batch["input_ids"], (0, 1))}


class SwapsLeftAndRight(Altered):
    def alter(self, batch):
        return {"audio": batch["audio"].flip(1)}


class SwapsColours(Altered):
    def alter(self, batch):
        return {"video": batch["video"].flip(2)}


class PlaysBackwards(Altered):
    def alter(self, batch):
        return {"video": batch["video"].flip(1)}


class SeeksOneFrameOff(Altered):
    def alter(self, batch):
        return {"start": (batch["start"] - 1).abs()}


class StartsInTheMiddle(PyTorch):
    def open(self, spec):
        return super().open(replace(spec, work=replace(spec.work, augment=False)))


class KnowsOnlyImages(PyTorch):
    supports = Support(filter="index", modalities=("image",))


class NormalisesAnyway(PyTorch):
    def open(self, spec):
        return super().open(replace(spec, work=replace(spec.work, finishes_on_device=False)))


class _WithoutPillow:
    def open(self, spec):
        Image.open = None
        return super().open(spec)


class SpdlWithoutPillow(_WithoutPillow, Spdl):
    pass


class LitdataWithoutPillow(_WithoutPillow, LitData):
    pass


class SlowOnLargeFiles(PyTorch):
    def open(self, spec):
        return _Late(super().open(spec), 0.0 if "short_side" in spec.manifest.metadata else 0.1)


class _Late:
    def __init__(self, loader, seconds):
        self.loader, self.seconds = loader, seconds

    def __iter__(self):
        for batch in self.loader:
            time.sleep(self.seconds)
            yield batch
