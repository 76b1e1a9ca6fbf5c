"""`slow_photos.py FOLDER [START_METHOD]` prints a checksum of each epoch. Every resizing leaves a line in `resized`."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
from torchvision import datasets, transforms


class Shrink:
    def __call__(self, picture):
        time.sleep(0.03)
        with Path("resized").open("a") as file:
            file.write("\n")
        return picture.resize((32, 32))


def main(folder, context=None):
    torch.manual_seed(0)
    steps = transforms.Compose([Shrink(), transforms.RandomCrop(24), transforms.ToTensor()])
    data, sampler = datasets.ImageFolder(folder, steps), None
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        sampler = torch.utils.data.DistributedSampler(data)
    settings = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loader = torch.utils.data.DataLoader(data, 1, sampler=sampler, **settings)
    try:
        for epoch in range(3):
            checksum = hashlib.sha256()
            if sampler:
                sampler.set_epoch(epoch)
                torch.distributed.barrier()
            for pixels, _ in loader:
                torch.ones(1, requires_grad=True).sum().backward()
                checksum.update(pixels.numpy().tobytes())
            os.write(1, f"{checksum.hexdigest()}\n".encode())
            time.sleep(float(os.environ.get("PAUSE_S", 0)))
    finally:
        Path("checkpoint").write_text("saved")


if __name__ == "__main__":
    main(*sys.argv[1:])
