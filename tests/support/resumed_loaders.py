"""Users' loaders with `state_dict` and `load_state_dict`: sound ones, and one for each well-known fault."""

import random
import time
from collections import deque
from itertools import islice

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES = 120


class Sound:
    def __init__(self, spec):
        self.spec, self.epoch, self.done = spec, 0, 0

    def order(self):
        samples = self.spec.knobs.get("samples", SAMPLES)
        return random.Random(self.epoch).sample(range(samples), samples)[self.spec.rank :: self.spec.world_size]

    def samples(self):
        for id in self.order()[self.done :]:
            self.done += 1
            yield id

    def batches(self):
        samples = self.samples()
        while ids := list(islice(samples, self.spec.batch_size)):
            yield {"id": torch.tensor(ids)}

    def __iter__(self):
        yield from self.batches()
        self.epoch, self.done = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.done = state["epoch"], state["done"]


class SkipsPrefetched(Sound):
    """It counts the two batches in its queue as done."""

    def batches(self):
        queue = deque()
        for batch in super().batches():
            queue.append(batch)
            if len(queue) > 2:
                yield queue.popleft()
        yield from queue


class RestartsTheEpoch(Sound):
    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class LosesItsBuffer(Sound):
    def samples(self):
        buffer, generator = [], random.Random(0)
        for id in super().samples():
            buffer.append(id)
            if len(buffer) > 20:
                yield buffer.pop(generator.randrange(20))
        yield from buffer


class CountsFromTheRestart(Sound):
    """Right the first time."""

    loaded = 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": max(self.done - self.loaded, 0)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loaded = self.done


class ForgetsTheEpoch(Sound):
    def load_state_dict(self, state):
        self.done = state["done"]


class CountsAllRanks(Sound):
    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done * self.spec.world_size}


class SkipsMoreWithOtherWorkers(Sound):
    def state_dict(self):
        return super().state_dict() | {"workers": self.spec.workers}

    def load_state_dict(self, state):
        self.epoch, self.done = state["epoch"], state["done"] + 3 * (state["workers"] != self.spec.workers)


class Unseeded(Sound):
    def order(self):
        return torch.randperm(SAMPLES).tolist()


class SeededAtTheStart(Sound):
    """Right only in a script that seeds."""

    def __init__(self, spec):
        super().__init__(spec)
        self.seed = random.random()

    def order(self):
        return random.Random(self.seed + self.epoch).sample(range(SAMPLES), SAMPLES)


class ListsFilesInASet(Sound):
    def order(self):
        files = list({str(id) for id in range(SAMPLES)})
        return [int(files[at]) for at in super().order()]


class KeepsItsOffset(Sound):
    """It adds the restored place to its count in later epochs too."""

    offset = 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done + (self.offset if self.epoch else 0)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.offset = self.done


class GoesStraightOn(Sound):
    """Restored after an epoch's last batch, it delivers the next epoch."""

    def load_state_dict(self, state):
        super().load_state_dict(state)
        if self.done == len(self.order()):
            self.epoch, self.done = self.epoch + 1, 0


class DeliversAnEpochTwice(GoesStraightOn):
    """And is then told to deliver that epoch."""

    def set_epoch(self, epoch):
        self.epoch = epoch


class EmptyAfterARestore(Sound):
    """It moves on to the next epoch only when that begins, which a restored one does not know to do."""

    has_finished = False

    def __iter__(self):
        if self.has_finished:
            self.epoch, self.done = self.epoch + 1, 0
        yield from self.batches()
        self.has_finished = True


class CannotLoad(Sound):
    def load_state_dict(self, state):
        raise KeyError("offset")


def stateful(spec):
    rows = [{"id": id} for id in range(spec.rank, SAMPLES, spec.world_size)]
    return StatefulDataLoader(rows, spec.batch_size, shuffle=True, num_workers=spec.workers)


def quicker_in_blocks(spec):
    """It buys its speed with the shuffle."""

    class Loader:
        def __iter__(self):
            blocks = spec.knobs["blocks"]
            time.sleep(0.2 / blocks)
            for block in torch.arange(400).chunk(blocks):
                yield from ({"id": ids} for ids in block[torch.randperm(len(block))].split(5))

    return Loader()
