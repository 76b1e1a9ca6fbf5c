import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import loaderbench
from loaderbench.timing.batches import BatchReader

IMAGES = torch.zeros(6, 3, 4, 4)


@pytest.mark.parametrize(
    "batch",
    [
        IMAGES,
        IMAGES.numpy(),
        (IMAGES, torch.zeros(6)),
        [IMAGES, torch.zeros(6, dtype=torch.int64)],
        [IMAGES, IMAGES],
        list(IMAGES),
        [torch.zeros(3, 4 + n, 4) for n in range(6)],
        [(image, 1) for image in IMAGES],
        [{"image": image} for image in IMAGES],
        (tuple(IMAGES), tuple({"boxes": None} for _ in IMAGES)),
        list(range(6)),
        ["some text"] * 6,
        {"epoch": 3, "pixels": IMAGES},
        {"inputs": {"pixels": IMAGES}},
        {"id": list("abcdef")},
    ],
)
def test_every_shape_of_batch_is_counted(batch):
    assert loaderbench.measure([batch], protocol="epochs", epochs=2).samples == 12


def test_a_short_list_of_images_is_samples_and_not_fields():
    assert loaderbench.measure([list(IMAGES[:2])], protocol="epochs").samples == 2


def test_an_ambiguous_batch_is_refused_until_it_is_explained():
    batch = [torch.zeros(5, 7), torch.zeros(5, 7)]
    with pytest.raises(loaderbench.UsageError, match="2 samples, or 2 fields of 5"):
        loaderbench.measure([batch])
    assert loaderbench.measure([batch], protocol="epochs", count=len).samples == 2
    assert BatchReader(batch_size=5).read(batch)[0] == 5


def test_a_dataloader_is_counted_by_what_it_delivers():
    seen = []
    loader = DataLoader(TensorDataset(torch.zeros(23, 2), torch.zeros(23, 2)), batch_size=5)
    result = loaderbench.measure(loader, seen.append, protocol="epochs", epochs=2)
    assert (result.samples, len(seen)) == (46, 10)
    assert result.samples_per_s == result.samples / result.seconds


def test_an_iterator_is_read_once():
    result = loaderbench.measure(iter([IMAGES] * 3))
    assert (result.samples, result.timed_as) == (18, "epochs")
    with pytest.raises(loaderbench.UsageError, match="more than once"):
        loaderbench.measure(iter([IMAGES] * 3), protocol="epochs", epochs=2)


@pytest.mark.parametrize(
    "buffer",
    [
        np.zeros(4, np.int64),
        torch.zeros(4, dtype=torch.int64),
        torch.zeros(8, dtype=torch.int64)[::2],
        torch.zeros(4, dtype=torch.int32),
    ],
)
def test_ids_survive_a_reused_buffer(buffer):
    def batches():
        for first in range(0, 20, 4):
            for row in range(4):
                buffer[row] = first + row
            yield {"id": buffer}

    assert loaderbench.measure(batches(), protocol="epochs").samples == 20


def test_repeated_ids_give_no_speed():
    with pytest.raises(loaderbench.UsageError, match="2 samples were repeated"):
        loaderbench.measure([{"id": ["a", "b"]}, {"id": ["b", "a"]}], protocol="epochs")
