import multiprocessing
import threading
from contextlib import closing
from dataclasses import replace
from unittest import mock

import torch

from loaderbench.loaders.grain import Grain
from specs import ids, written


def in_spawned_workers(root):
    spec = written("grain", root, workers=2)
    spec = replace(spec, work=replace(spec.work, record_rng_draw=True))
    alone = Grain().open(replace(spec, workers=0))
    epochs = [ids(alone) for _ in range(4)]

    loader = Grain().open(spec)
    loader.seek(0, 1)
    batches = list(loader)
    workers = multiprocessing.active_children()
    assert ids(batches) == epochs[0][4:]
    assert all(type(batch["image"]) is torch.Tensor for batch in batches)
    assert len({draw for batch in batches for draw in batch["draw"].tolist()}) == 19
    next(iter(loader))
    assert ids(loader) == epochs[2]
    loader.seek(3, 3)
    assert ids(loader) == epochs[3][12:]
    assert set(multiprocessing.active_children()) == set(workers)
    loader.close()
    assert [worker.is_alive() for worker in workers] == [False, False]


def test_spawned_workers_keep_the_order_of_none_and_outlast_a_broken_epoch(within, tmp_path):
    within("grain")(in_spawned_workers, tmp_path)


def pin_and_seek(root):
    """Without a GPU, so that pinning only notes its thread."""
    spec, threads = written("grain", root, workers=2, spawn_workers=False), set()
    expected = ids(Grain().open(spec))

    def pin(tensor):
        threads.add(threading.current_thread())
        return tensor

    with (
        mock.patch("torch.Tensor.pin_memory", pin),
        mock.patch("torch.cuda.device"),
        closing(Grain().open(replace(spec, device="cuda:0"))) as loader,
    ):
        assert ids(loader) == expected
        loader.seek(0, 2)
        assert ids(loader) == expected[8:]
    assert threads
    assert threading.main_thread() not in threads
    assert not any(thread.is_alive() for thread in threads)


def test_batches_are_pinned_off_the_training_thread(within, tmp_path):
    within("grain")(pin_and_seek, tmp_path)
