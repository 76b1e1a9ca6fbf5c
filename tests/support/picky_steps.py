"""Steps that fail unless they get what an optimisation promises."""

import resource

import torch


def wants_floats(spec):
    def step(batch):
        assert batch["image"].dtype == torch.float32
        assert batch["image"].min() < 0

    return step


class _WantsChannelsLast(torch.nn.Conv2d):
    def forward(self, images):
        assert all(each.is_contiguous(memory_format=torch.channels_last) for each in (images, self.weight))
        return super().forward(images).mean((2, 3))


def wants_channels_last(spec):
    return _WantsChannelsLast(3, spec.num_classes, 3)


def counts_faults(spec):
    """Prints the pages that a second batch of large samples had to fault in."""

    def step(batch):
        for _ in range(2):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            samples = [bytearray(b"x") * 2**20 for _ in range(200)]
            del samples
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

    return step
