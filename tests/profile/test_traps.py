"""Datasets on which keeping samples, or keeping workers, would change what the model learns."""

import itertools
import multiprocessing
import os
import random
import time
from dataclasses import asdict
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms

from loaderbench.profile.fixes.mender import Mender
from loaderbench.profile.fixes.plan import Fixes, Plan
from loaderbench.profile.recorder.channel import StepModel
from loaderbench.profile.recorder.equivalence import SharedHandles
from loaderbench.profile.recorder.replay import Replayer
from loaderbench.profile.session.race import LoaderSettings
from pipelines import Made, assert_same, epochs, frame, offer_for, photos, plan_of, resized_first, write_files

GENERATOR = np.random.default_rng(0)
SIZE, epoch = 4, 0
KEEP_SAMPLES = Plan("", {}, {}, Fixes("samples"))
PERSIST = Plan("", {}, {"persistent_workers": True}, Fixes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("traps"))


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr("loaderbench.profile.fixes.audit._MOST", 8)


def counting(self, index):
    self.calls += 1
    return index + (self.calls % 200 == 0)


def in_place(self, index):
    return self.rows[index].mul_(2)


class Shaker:
    def __call__(self, value):
        return value + np.random.default_rng().normal()


def seldom(self, index):
    return self.change(index) if index % 200 == 199 else index


def compiled(function):
    """Like numba's dispatcher, it runs no Python and keeps the function."""
    return type("Dispatcher", (), {"__call__": abs.__call__, "__wrapped__": function})()


JITTED = compiled(lambda value: -value if np.random.random() < 0.005 else value)
TRAPS = {
    "1 in 200, compiled": (lambda _, index: JITTED(index), {}, "uses `random`"),
    "1 in 200": (lambda _, index: index + (random.random() < 0.005), {}, "draws random numbers"),
    "1 in 200, torch": (lambda _, index: index + int(torch.rand(()) < 0.005), {}, "draws random numbers"),
    "1 in 200, by index": (lambda _, index: np.random.rand() if index == 199 else 0.0, {}, "uses `rand`"),
    "1 in 200, by count": (counting, {"calls": 0}, "changes as it is read"),
    "1 in 200, by a cycle": (lambda self, _: next(self.turns), {"turns": itertools.cycle([0] * 199 + [1])}, "changes"),
    "1 in 200, in a helper": (seldom, {"change": Shaker()}, "uses `default_rng`"),
    "1 in 200, unseeded": (lambda _, index: index + (os.urandom(4) == b"rare"), {}, "draws random numbers"),
    "own generator": (lambda self, i: i + (self.dice.random() < 0.005), {"dice": random.Random(0)}, "of its own"),
    "own, torch": (lambda s, i: i + int(torch.rand((), generator=s.g) < 0.005), {"g": torch.Generator()}, "of its own"),
    "own, global": (lambda _, index: index + (GENERATOR.integers(200) == 0), {}, "of its own"),
    "in place": (in_place, {"rows": torch.ones(400, 2)}, "changes as it is read"),
    "epoch counter": (lambda self, index: index + self.epoch, {"epoch": 0}, "is told the epoch"),
    "a global epoch": (lambda _, index: index + epoch, {}, "uses `epoch`"),
    "the clock": (lambda _, index: index + (time.time() < 0), {}, "uses `time`"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_is_not_kept_and_the_answer_says_why(name):
    load, attributes, reason = TRAPS[name]
    offer = offer_for(DataLoader(Made(load, 400, **attributes), 4))
    assert offer.keeps == {}
    assert reason in offer.declined[0]


def test_a_rare_transform_is_after_the_cut(folder):
    rare = transforms.Lambda(lambda picture: picture.rotate(90) if random.random() < 0.005 else picture)
    offer = offer_for(DataLoader(photos(folder, transforms.Resize((24, 24)), rare, transforms.CenterCrop(20)), 4))
    assert (list(offer.keeps), offer.last_kept) == (["transforms"], "Resize")


def test_work_in_place_does_not_reach_what_is_kept(folder):
    def make():
        noise = transforms.Lambda(lambda pixels: pixels.add_(torch.randint(9, ())))
        steps = [transforms.PILToTensor(), transforms.Resize((8, 8)), noise]
        return Made(
            lambda self, i: self.steps(self.inner.loader(self.inner.samples[i][0])),
            inner=resized_first(folder),
            steps=transforms.Compose(steps),
        )

    def collate(samples):
        return torch.stack([each.mul_(2) for each in samples])

    offer = offer_for(DataLoader(make(), 4, collate_fn=collate))
    assert offer.last_kept == "Resize"
    assert_same(epochs(make(), plan_of(offer, "transforms"), collate_fn=collate)[0], epochs(make(), collate_fn=collate))


def test_a_draw_that_the_audit_missed_drops_what_is_kept_before_it_is_used_again():
    dataset = Made(lambda _, index: np.random.rand() if index == 9 else 0.0)
    batches, _, said = epochs(dataset, KEEP_SAMPLES)
    assert_same(batches, epochs(dataset))
    assert "has drawn a random number" in said[0]


def swap(loader, epoch):
    if epoch == 2:
        loader.dataset.transform = photos(loader.dataset.root.parent, transforms.Resize((40, 40))).transform


def grow(loader, epoch):
    loader.dataset.transform.transforms[0].size = 32 + 8 * (epoch == 2)


def relabel(loader, epoch):
    loader.dataset.samples[7] = loader.dataset.samples[7][0], 5 * (epoch == 2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("change", [swap, grow, relabel])
def test_a_change_at_the_third_epoch_is_seen_before_its_first_batch(folder, change, workers):
    plan = Plan("", {}, {}, Fixes("transforms", kept_steps=1, uint8=True))
    batches, _, said = epochs(resized_first(folder), plan, change, 4, num_workers=workers)
    assert_same(batches, epochs(resized_first(folder), None, change, 4, num_workers=workers))
    assert said == [
        "What was kept is dropped, since the dataset has changed. Every sample is loaded afresh from here on."
    ]


class Scaling:
    factor = 1

    def __call__(self, samples):
        return torch.tensor(samples) * self.factor


def _set_global(_, epoch):
    globals()["SIZE"] = epoch


def _set_cell(loader, epoch):
    loader.dataset.frame.loc[3, "b"] = epoch


CONFIG = ModuleType("config")
CONFIG.__file__ = "config.py"
CHANGES = {
    "attribute": (lambda: Made(lambda self, _: self.stage, stage=0), lambda it, n: setattr(it.dataset, "stage", n)),
    "global": (lambda: Made(lambda _, index: index + SIZE), _set_global),
    "a frame's cell": (frame, _set_cell),
    "a module": (
        lambda: Made(lambda self, _: self.config.size, config=CONFIG),
        lambda _, n: setattr(CONFIG, "size", n),
    ),
}


@pytest.mark.parametrize("plan", [KEEP_SAMPLES, PERSIST], ids=["kept", "persistent"])
@pytest.mark.parametrize("name", CHANGES)
def test_neither_kept_samples_nor_persistent_workers_hide_a_change(name, plan):
    make, change = CHANGES[name]
    batches, _, said = epochs(make(), plan, change, num_workers=1)
    assert_same(batches, epochs(make(), None, change, num_workers=1))
    assert "since the dataset has changed" in said[0]


def test_persistent_workers_hide_no_change_to_the_collate_function_or_a_new_seed():
    def change(loader, epoch):
        loader.collate_fn.factor = epoch

    batches, *_ = epochs(Made(lambda _, index: 1), PERSIST, change, num_workers=1, collate_fn=Scaling())
    assert [int(epoch[0][0]) for epoch in batches] == [0, 1, 2]
    dataset = Made(lambda self, _: self.dice.random(), dice=random.Random())
    batches, *_ = epochs(dataset, PERSIST, lambda _, epoch: dataset.dice.seed(epoch), num_workers=1)
    assert [float(epoch[0][0]) for epoch in batches] == [random.Random(epoch).random() for epoch in range(3)]


@pytest.mark.parametrize("at", [3, 5])
@pytest.mark.parametrize("look", [lambda batches: next(batches), list])
def test_a_second_pass_within_an_epoch_leaves_the_first_whole(look, at):
    loader, mender, seen = DataLoader(range(5), num_workers=1), Mender(PERSIST), []
    for number, batch in enumerate(mender.epoch(loader, DataLoader.__iter__), start=1):
        seen.append(int(batch))
        if number == at:
            look(mender.epoch(loader, DataLoader.__iter__))
    assert seen == [int(batch) for batch in mender.epoch(loader, DataLoader.__iter__)] == [0, 1, 2, 3, 4]


def test_added_workers_are_given_up_if_the_script_changes_its_dataset_within_an_epoch(monkeypatch):
    monkeypatch.setattr("loaderbench.profile.fixes.mender._SOONEST_LOOK_S", 0)
    monkeypatch.setattr("loaderbench.profile.fixes.mender._LOOK_SHARE", 1)
    dataset, said, seen = Made(lambda self, index: (index, self.size), 40, size=1), [], []
    mender = Mender(Plan("", {}, {"num_workers": 2, "persistent_workers": True}, Fixes("samples")), said.append)
    for index, size in mender.epoch(loader := DataLoader(dataset), DataLoader.__iter__):
        seen.append((int(index), int(size)))
        dataset.size += int(index) == 9
    assert seen == [(index, 1 + (index > 13)) for index in range(40)]  # four batches had been prefetched
    assert "without workers from here on" in said[-1]
    assert (len(list(mender.epoch(loader, DataLoader.__iter__))), loader.num_workers) == (40, 0)


def test_persistent_workers_do_not_keep_a_file_that_is_written_again(tmp_path):
    def load(self, _):
        self.label = self.label or (tmp_path / "label").read_text()
        return int(self.label)

    def write(_, epoch):
        (tmp_path / "label").write_text(str(epoch))
        os.utime(tmp_path / "label", (epoch, epoch))

    write(None, 0)
    offer = offer_for(DataLoader(dataset := Made(load, label=""), 4))
    batches, *_ = epochs(
        dataset, plan_of(offer, "samples", settings={"persistent_workers": True}), write, num_workers=1
    )
    assert [torch.cat(epoch).unique().tolist() for epoch in batches] == [[0], [1], [2]]


@pytest.mark.parametrize("settings", [LoaderSettings(1, 2, True, False), LoaderSettings(0, None, False, False)])
def test_workers_do_not_last_longer_where_augmentation_in_place_would_add_up(settings):
    def load(self, index):
        self.rows[index, np.random.randint(80)] = 0
        return index

    replayer = Replayer(DataLoader(Made(load, 40, rows=np.ones((40, 80))), 4, num_workers=1), 9, None, SharedHandles())
    replayer.run(LoaderSettings(1, 2, False, False).arguments, 0.01, asdict(StepModel(0.001, 0)))
    replayer.answer({"memory_mb": None})
    assert "copy a sample before changing it" in replayer.run(settings.arguments, 0.01).error


def test_workers_do_persist_while_nothing_changes():
    batches, _, said = epochs(Made(lambda *_: os.getpid()), PERSIST, num_workers=1)
    assert (len({int(epoch[0][0]) for epoch in batches}), said) == (1, [])


def test_a_file_that_is_opened_on_first_use_is_no_change(folder):
    def load(self, index):
        self.file = self.file or (folder / "0.npz").open("rb")
        return os.pread(self.file.fileno(), 1, index)[0]

    dataset = Made(load, file=None)
    assert epochs(dataset, KEEP_SAMPLES)[2] == []
    dataset.file.close()


def test_a_change_that_no_attribute_shows_is_found_by_a_fresh_sample(tmp_path):
    dataset = Made(lambda _, index: int((tmp_path / "label").read_text()))
    batches, _, said = epochs(dataset, KEEP_SAMPLES, lambda _, epoch: (tmp_path / "label").write_text(str(epoch)))
    assert [torch.cat(epoch).unique().tolist() for epoch in batches] == [[0], [1], [2]]
    assert "a fresh sample differs" in said[0]


def test_a_counter_in_shared_memory_is_a_change():
    dataset = Made(lambda self, _: self.stage.value, stage=multiprocessing.Value("i"))
    said = epochs(dataset, KEEP_SAMPLES, lambda _, epoch: setattr(dataset.stage, "value", epoch))[2]
    assert "the dataset has changed" in said[0]


def test_a_file_that_is_written_again_is_decoded_again(tmp_path):
    def write(_, epoch):
        np.savez(tmp_path / "a.npz", value=epoch)
        os.utime(tmp_path / "a.npz", (1, 1))

    batches, *_ = epochs(Made(lambda *_: np.load(tmp_path / "a.npz")["value"]), Plan("", {}, {}, Fixes("files")), write)
    assert [torch.cat(epoch).unique().tolist() for epoch in batches] == [[0], [1], [2]]


def test_a_dataset_that_seldom_works_on_its_composes_result_gets_the_result(folder):
    def load(self, index):
        try:
            pixels = self.inner[index][0]
            return pixels.flip(0) if index == 9 else pixels
        except Exception:
            return torch.zeros(3, 8, 8)

    dataset = Made(load, inner=photos(folder, transforms.Resize((8, 8))))
    batches, mender, _ = epochs(dataset, Plan("", {}, {}, Fixes("transforms", 1, uint8=True)), num_workers=1)
    assert_same(batches, epochs(dataset, num_workers=1))
    assert mender.store.is_dropped


@pytest.mark.parametrize("is_seeded", [False, True])
def test_no_worker_is_added_that_would_repeat_a_private_generator_in_every_epoch(is_seeded):
    def start(_):
        (info := torch.utils.data.get_worker_info()).dataset.dice.seed(info.seed)

    dataset = Made(lambda self, index: (index, self.dice.random()), 400, dice=random.Random(0))
    replayer = Replayer(DataLoader(dataset, 4, worker_init_fn=start if is_seeded else None), 9, None, SharedHandles())
    replayer.run(LoaderSettings(0, None, False, False).arguments, 0.01, asdict(StepModel(0.001, 0)))
    replayer.answer({"memory_mb": None})
    run = replayer.run(LoaderSettings(1, 2, False, False).arguments, 0.01)
    assert (run.different_samples, "own generator" in (run.error or "")) == (not is_seeded, not is_seeded)
