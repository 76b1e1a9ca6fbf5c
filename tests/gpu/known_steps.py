"""A training script whose step is a kernel of 20 ms: `known_steps.py HABIT LOAD_MS`."""

import sys
import time
from contextlib import nullcontext

import torch

from known_kernels import kernel_of_20_ms


def load(index):
    time.sleep(float(sys.argv[2]) / 1000)
    return torch.full((3, 64, 64), float(index))


def step(batch):
    (weight * batch.cuda(non_blocking=True)).sum().backward()
    kernel(batch)


habit, weight, kernel = sys.argv[1], torch.ones(1, device="cuda", requires_grad=True), kernel_of_20_ms()
loader = torch.utils.data.DataLoader(range(10**6), None, collate_fn=load, pin_memory=True)
side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
if habit == "graph":
    with torch.cuda.graph(graph):
        kernel(None)
for batch in loader:
    with torch.cuda.stream(side) if habit == "stream" else nullcontext():
        graph.replay() if habit == "graph" else step(batch)
