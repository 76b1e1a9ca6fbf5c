"""Datasets that a fix can speed up, and traps on which it would change what the model learns."""

import itertools
import os
import random
import time

import numpy as np
import pandas as pd
import soundfile
import torch
from cv2 import imread
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

from loaderbench.profile.fixes.audit import Audit
from loaderbench.profile.fixes.mender import Mender
from loaderbench.profile.fixes.plan import TRANSFORMS, Fixes

COUNT = 12


def write_files(folder):
    draw = np.random.default_rng(0)
    for number in range(COUNT):
        (place := folder / "photos" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(draw.integers(0, 256, (9, 12, 3), "uint8")).resize((160 + number, 120))
        odd = {3: picture.convert("L"), 4: picture.convert("P"), 5: picture.convert("RGBA")}.get(number)
        (odd or picture).save(place / f"{number:02}.{'png' if number in (4, 5) else 'jpg'}")
        np.savez_compressed(folder / f"{number}.npz", volume=draw.integers(0, 99, (16, 16), "int16"))
        soundfile.write(folder / f"{number}.flac", draw.uniform(-1, 1, 800), 8000)
    for file in folder.rglob("*"):  # a file that is still fresh is not kept
        os.utime(file, (time.time() - 60,) * 2)
    return folder


class Made(Dataset):
    def __init__(self, load, length=COUNT, **attributes):
        self.load, self.length = load, length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(self, index)


def photos(folder, *steps, library=transforms):
    last = [transforms.ToTensor()] if library is transforms else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    compose = library.Compose([*steps, *last, library.Normalize([0.45] * 3, [0.225] * 3)])
    return datasets.ImageFolder(folder / "photos", compose)


def resized_first(folder, library=transforms):
    return photos(folder, library.Resize(32), library.RandomCrop(24), library.RandomHorizontalFlip(), library=library)


def _row(self, index):
    return torch.tensor(self.frame.iloc[index][["a", "b"]].to_numpy("float32")), self.frame.label.iat[index]


def frame(_=None):
    return Made(_row, frame=pd.DataFrame({"a": range(COUNT), "b": 0.5, "label": 1, "name": "x"}))


def _patch(self, index):
    volume = np.load(self.folder / f"{index}.npz")["volume"]
    volume += 1  # in place, on what the decoder gave
    start = np.random.randint(8)
    return volume[start : start + 8]


def _pillow_by_hand(self, index):
    with Image.open(self.files[index]) as picture:
        pixels = np.asarray(picture.convert("RGB"))
    start = random.randrange(50)
    return pixels[start : start + 20, :20].copy()


def _opencv(self, index):
    start = random.randrange(50)
    return imread(str(self.files[index]))[start : start + 20, :20].copy()


def _recording(self, index):
    start = int(torch.randint(400, ()))
    return soundfile.read(self.folder / f"{index}.flac", dtype="float32")[0][start : start + 400]


def _two_views(self, index):
    picture = Image.open(self.files[index]).convert("RGB")
    return {"views": [self.compose(picture), self.compose(picture)], "index": index}


def _brightened(self, index):
    return self.compose(Image.open(self.files[index]).convert("RGB")) + 1


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


def _composed(self, index):
    return self.compose(Image.open(self.files[index]).convert("RGB"))


def _composed_by(kind):
    def make(folder):
        return Made(_composed, files=_files(folder), compose=kind(resized_first(folder, v2).transform.transforms))

    return make


def _files(folder):
    return sorted(folder.glob("photos/*/*"))


def _augment(folder):
    return resized_first(folder).transform


# How to make each, and what can be kept of it.
FIXABLE = {
    "frame": (frame, "samples"),
    "imagenet": (lambda folder: photos(folder, transforms.RandomResizedCrop(24)), "transforms"),
    "resize first": (resized_first, "transforms"),
    "v2": (lambda folder: resized_first(folder, v2), "transforms"),
    "subset": (lambda folder: torch.utils.data.Subset(resized_first(folder), range(2, COUNT)), "transforms"),
    "own Compose": (_composed_by(Compose), "transforms"),
    "Sequential": (_composed_by(lambda steps: torch.nn.Sequential(*steps)), "transforms"),
    "two views": (lambda folder: Made(_two_views, files=_files(folder), compose=_augment(folder)), "transforms"),
    "works on the result": (lambda folder: Made(_brightened, files=_files(folder), compose=_augment(folder)), "files"),
    "compressed arrays": (lambda folder: Made(_patch, folder=folder), "files"),
    "pillow": (lambda folder: Made(_pillow_by_hand, files=_files(folder)), "files"),
    "opencv": (lambda folder: Made(_opencv, files=_files(folder)), "files"),
    "soundfile": (lambda folder: Made(_recording, folder=folder), "files"),
}


def offer_for(loader, memory_mb=None):
    return Audit(loader, itertools.chain.from_iterable(itertools.repeat(loader._index_sampler)), memory_mb).offer()


def plan_of(offer, keep, memory_mb=None, settings=None, **fixes):
    fixes = Fixes(keep, offer.kept_steps if keep == TRANSFORMS else 0, **fixes)
    return offer.plan(settings or {}, fixes, memory_mb)


def epochs(dataset, plan=None, between=lambda loader, epoch: None, count=3, **settings):
    """The batches of some epochs under a fixed seed. With a plan, also its mender and what that said."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(7)
    loader, said, batches = DataLoader(dataset, 4, **settings), [], []
    mender = plan and Mender(plan, said.append)
    for epoch in range(count):
        between(loader, epoch)
        batches.append(list(mender.epoch(loader, DataLoader.__iter__) if mender else loader))
    return (batches, mender, said) if plan else batches


def assert_same(batches, others):
    torch.testing.assert_close(batches, others, rtol=0, atol=0)
