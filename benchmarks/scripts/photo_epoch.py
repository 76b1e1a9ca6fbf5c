"""Trains a small model for one epoch on a folder of photographs."""

import sys

import torch
from torchvision import datasets, transforms

recipe = transforms.Compose(
    [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
)
loader = torch.utils.data.DataLoader(datasets.ImageFolder(sys.argv[1], recipe), 16, shuffle=True, num_workers=2)
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 64 * 64, 10))
optimiser = torch.optim.SGD(model.parameters(), lr=0.001)
for images, labels in loader:
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimiser.step()
