import json

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import loaderbench
from apart import Apart
from commands import BROKEN
from layouts import DATASETS, READERS, lay_out
from libraries import require
from loaderbench.config.expand import config_from_keys
from loaderbench.config.groups import Groups
from loaderbench.datasets.image.work import ImageWork
from loaderbench.loaders.registry import adapter_names, find_adapter
from resuming_probes import by_its_own_state, read, saved, started, stops_and_restarts
from sources import write
from tiny import encode, picture

SMALL = {"dataset.samples": 65, "dataset.image_size": 16, "batch_size": 8, "workers": 0, "gpus": 0}
TEXT = {"dataset": "random_text", "dataset.samples": 150, "batch_size": 2, "workers": 0, "bucketing": True}
# FFCV compiles whenever it is opened. The other three are given their order as PyTorch's loader is.
LIBRARIES = [name for name in adapter_names() if name not in ("ffcv", "deeplake", "lance", "s3torch")]


@pytest.fixture
def probe(sweep, data_dir):
    def run(name, keys, function=stops_and_restarts):
        require(name)
        own = {"spawn_workers": False} | ({} if "dataset.in_place" in keys else {"shard_size": 13})
        keys = (
            {"loader": name} | keys | {f"loader.{k}": v for k, v in own.items() if k in Groups().knobs("loader", name)}
        )
        assert not sweep.stage(sweep.plan([config_from_keys(keys, Groups())]))
        return Apart(sweep.runner.host, name)(function, keys | {"data_dir": str(data_dir)})

    return run


@pytest.fixture
def small(data_dir):
    return SMALL | {"data_dir": data_dir}


def assert_exact(found):
    _, second, third = found["unbroken"]
    assert found["set back"] == second
    for place, done in {"start": 0, "third batch": 3, "fifth batch": 5, "last batch": len(second)}.items():
        assert found[place] == [second[done:], third], place


def flat(batches):
    return [id for batch in batches for id in batch]


def assert_nothing_is_lost_or_repeated(found):
    first, second, third = found["unbroken"]
    whole = sorted(flat(first))
    assert len(whole) == len(set(whole))
    before = {"start": [], "third batch": second[:3], "last batch": second}
    before["fifth batch"] = second[:3] + found["fourth and fifth"]
    for place, done in before.items():
        rest, following = found[place]
        assert sorted(flat(done + rest)) == sorted(flat(following)) == whole, place
        assert following not in (first, second, done + rest), place
    assert first not in [second, third, *found["start"]]


@pytest.mark.parametrize("name", LIBRARIES)
def test_no_library_loses_or_repeats_a_sample_or_replays_its_first_epoch(probe, name):
    found, said = probe(name, SMALL | {"workers": 2})
    assert len(flat(found["unbroken"][0])) == 65
    assert_nothing_is_lost_or_repeated(found)
    assert not [text for text in said if text.startswith("loader=")]
    if name in ("pytorch", "torchdata"):
        assert_exact(found)
    if name not in ("hub", "spdl"):  # whose orders are never the same twice
        _, second, third = found["unbroken"]
        assert found["start"] == [second, third]
        assert found["third batch"][1] == found["last batch"][1] == third


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("pytorch", TEXT),
        ("webdataset", TEXT | {"workers": 2}),
        ("huggingface", SMALL | {"loader.streaming": True, "filter": list("0123456789"), "batch_size": 4}),
        ("huggingface", SMALL | {"loader.streaming": False}),
        ("torchdata", SMALL | {"loader.in_order": False, "loader.method": "thread", "workers": 2}),
    ],
    ids=["bucketing", "bucketed stream", "filtered stream", "mapped", "batches that overtake"],
)
def test_nor_do_these_modes(probe, name, keys):
    assert_nothing_is_lost_or_repeated(probe(name, keys)[0])


@pytest.mark.parametrize("layout", DATASETS)
def test_nor_does_data_that_is_read_in_place(probe, tmp_path, layout):
    keys = {"dataset": DATASETS[layout], "dataset.path": str(lay_out(tmp_path, layout)), "dataset.in_place": True}
    found, _ = probe(READERS[layout], keys | {"batch_size": 2, "workers": 0})
    assert len(flat(found["unbroken"][0])) == 24
    assert_nothing_is_lost_or_repeated(found)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("pytorch", SMALL),
        ("torchdata", SMALL),
        ("grain", SMALL | {"workers": 2}),
        ("mosaic", SMALL | {"workers": 2}),
        ("huggingface", SMALL | {"shuffle": False, "loader.streaming": True}),
        ("litdata", SMALL),
        ("dali", {"dataset": "random_boxes", "dataset.samples": 33, "batch_size": 4}),
    ],
    ids=["pytorch", "torchdata", "grain", "mosaic", "huggingface, no buffer", "litdata, constant workers", "dali"],
)
def test_these_are_exact_by_their_own_state(probe, name, keys):
    assert_exact(probe(name, keys, by_its_own_state)[0])


def test_a_library_with_neither_subsets_nor_a_state_says_that_it_starts_the_epoch_again(probe):
    found, said = probe("webdataset", SMALL, by_its_own_state)
    assert sorted(flat(found["third batch"][0])) == list(range(65))
    assert any("starts epoch 1 again: 3 batches repeat" in text for text in said)


def test_delivered_samples_are_not_decoded_again(small, monkeypatch):
    with started(small | {"loader": "webdataset"}) as loader:
        done, state = flat(read(loader, 5)), saved(loader)
    decoded, process = [], ImageWork.process
    monkeypatch.setattr(ImageWork, "process", lambda work, row: decoded.append(row["id"]) or process(work, row))
    with started(small | {"loader": "webdataset"}, state) as loader:
        read(loader)
    assert sorted(done + decoded) == list(range(65))


def test_peeks_leave_a_restored_epoch_whole_but_do_not_stall_a_loop_of_them(small):
    with started(small) as loader:
        whole = read(loader)
        loader.set_epoch(0)
        read(loader, 3)
        state = saved(loader)
        for look, then in [(1, lambda: None), (1, lambda: next(iter(loader))), (3, lambda: loader.set_epoch(0))]:
            loader.load_state_dict(state)
            read(loader, look)
            then()
            assert (loader.epoch, read(loader)) == (0, whole[3:])
        loader.load_state_dict(state)
        assert len({tuple(read(loader, 1)[0]) for _ in range(15)}) > 1


def test_a_loop_inside_a_loop_is_refused(small):
    with started(small) as loader, pytest.raises(loaderbench.UsageError, match="second loop"):
        [next(iter(loader)) for _ in loader]


DAMAGE = [{"batches": 999}, {"batches": -2}, {"batches": "3"}, {"epoch": -1}, {"order": {}}, {"order": None}]
CUSTOM = {"loader": "custom", "loader.factory": f"{BROKEN.with_name('resumed_loaders.py')}:stateful", "workers": 0}


@pytest.mark.parametrize("keys", [{}, {"loader": "webdataset"}, CUSTOM], ids=["pytorch", "webdataset", "custom"])
def test_a_damaged_state_is_refused_and_changes_nothing(small, keys):
    with started(CUSTOM | {"batch_size": 8} if keys is CUSTOM else small | keys) as loader:
        read(loader, 3)
        state = saved(loader)
        own = [{"library": text} for text in (None, "", "AAAAAAAAAAAA")]
        for damage in [*DAMAGE, *own, {"batches": 0}, {"batches": 4}]:
            with pytest.raises(loaderbench.UsageError, match="state is damaged"):
                loader.load_state_dict(state | damage)
        with pytest.raises(loaderbench.UsageError, match="later version"):
            loader.load_state_dict(state | {"format": 3})
        assert saved(loader)["checksum"] == state["checksum"]


@pytest.mark.parametrize("batches", [None, 2], ids=["between epochs", "within one"])
@pytest.mark.parametrize(
    ("other", "named"), [({"loader": "webdataset"}, "loader=pytorch"), ({"phase": "eval"}, "train")]
)
def test_another_loader_s_state_is_refused(small, other, named, batches):
    with started(small) as loader:
        read(loader, batches)
        state = saved(loader)
    with started(small | other) as loader, pytest.raises(loaderbench.UsageError, match=f"saved with .*{named}"):
        loader.load_state_dict(state)


def of_format_1(loader, batches, resume="exact"):
    """As release b0b022f saved it in the second epoch. The fingerprint depends on the JPEG encoder."""
    now = loader.state_dict()["order"]
    order = {"loader": now["loader"], "seed": 0, "shuffle": True, "batch_size": 8, "ranks": 1, "filter": []}
    order |= {"dataset": now["dataset"], "sharding": None, "bucketing": None, "rect": False}
    return {"format": 1, "epoch": 1, "batches": batches, "rank": 0, "resume": resume, "order": order, "library": None}


def test_a_state_of_the_last_release_goes_on_where_that_release_would(small):
    with started(small) as loader:
        loader.load_state_dict(of_format_1(loader, 7))
        assert read(loader) == [[51, 18, 44, 6, 56, 40, 12, 34], [37]]
        for damage in DAMAGE:
            with pytest.raises(loaderbench.UsageError, match="state is damaged"):
                loader.load_state_dict(of_format_1(loader, 3) | damage)
    with started(small | {"batch_size": 4}) as loader, pytest.raises(loaderbench.UsageError, match="batch_size=8"):
        loader.load_state_dict(of_format_1(loader, 3))


def test_one_that_does_not_tell_which_samples_were_read_loads_only_between_epochs(small):
    with started(small | {"loader": "webdataset"}) as loader:
        with pytest.raises(loaderbench.UsageError, match=r"earlier version.*set_epoch\(1\)"):
            loader.load_state_dict(of_format_1(loader, 3, "unsupported"))
        loader.load_state_dict(of_format_1(loader, 0, "unsupported"))
        assert (loader.epoch, len(flat(read(loader)))) == (1, 65)


def test_a_custom_loader_s_state_of_the_last_release_loads():
    with started(CUSTOM | {"batch_size": 8}) as loader:
        done = read(loader, 3)
        order = {"loader": "custom", "seed": 0, "shuffle": True, "batch_size": 8, "ranks": 1}
        state = {"format": 1, "epoch": 0, "batches": 3, "rank": 0, "resume": "exact", "order": order}
        state["library"] = saved(loader)["library"]
    with started(CUSTOM | {"batch_size": 8}, state) as loader:
        assert sorted(flat(done + read(loader))) == list(range(120))
        for damage in [*DAMAGE, {"library": None}]:
            with pytest.raises(loaderbench.UsageError, match="state is damaged"):
                loader.load_state_dict(state | damage)


def test_a_state_is_json_and_suits_other_workers(small):
    with started(small) as loader:
        whole = read(loader)
        loader.set_epoch(0)
        read(loader, 3)
        state = json.loads(json.dumps(loader.state_dict()))
        assert read(loader) != whole  # an epoch that was left is over
    with started(small | {"workers": 2}, state) as loader:
        assert loader.state_dict() == state
        assert (read(loader), loader.epoch) == (whole[3:], 1)


def test_another_epoch_s_number_discards_a_loaded_place(small):
    with started(small) as loader:
        read(loader, 3)
        loader.load_state_dict(loader.state_dict())
        with pytest.warns(match=r"batch 3 of epoch 0, which set_epoch\(4\) discards"):
            loader.set_epoch(4)
        assert len(read(loader)) == len(loader)
        with pytest.raises(loaderbench.UsageError, match="whole number"):
            loader.set_epoch(-1)
        loader.load_state_dict(loader.state_dict())
        with pytest.warns(match="start the loop at loader.epoch"):
            loader.set_epoch(0)


@pytest.mark.parametrize("name", ["pytorch", "webdataset"])
def test_a_state_suits_another_batch_size_and_other_workers(small, name):
    with started(small | {"loader": name, "workers": 2}) as loader:
        done, state = read(loader, 3), saved(loader)
    with started(small | {"loader": name, "batch_size": 5}, state) as loader:
        assert sorted(flat(done + read(loader))) == list(range(65))


@pytest.mark.parametrize(
    ("change", "named"),
    [({"filter": ["0", "1"]}, "filter="), ({"seed": 1}, "seed=0"), ({"dataset.samples": 101}, "other data")],
)
def test_a_place_that_would_mean_other_samples_is_refused(small, change, named):
    with started(small) as loader:
        read(loader)
        between = saved(loader)
        read(loader, 2)
        within = saved(loader)
    with started(small | change, between) as loader:
        assert loader.epoch == 1
        with pytest.raises(loaderbench.UsageError, match=rf"saved with {named}.*set_epoch\(1\)"):
            loader.load_state_dict(within)
        with pytest.raises(loaderbench.UsageError, match="that is not it"):
            loader.load_state_dict({"loader": within})


def test_an_adapter_that_knows_no_epochs_says_so(small):
    with started(small | {"loader.adapter": f"{__file__}:plain_adapter"}) as loader, pytest.warns(match="be told"):
        loader.set_epoch(2)


@pytest.mark.parametrize("factory", ["sampled", "sampled_in_batches"])
def test_a_custom_loader_is_told_the_epoch(factory):
    with started({"loader": "custom", "loader.factory": f"{__file__}:{factory}"}) as loader:
        epochs = [read(loader), read(loader)]
        loader.set_epoch(1)
        assert epochs[0] != epochs[1] == read(loader)


def test_a_custom_loader_keeps_its_own_state():
    found, _ = stops_and_restarts(CUSTOM | {"batch_size": 8})
    assert_exact(found | {"set back": found["unbroken"][1]})  # it has no `set_epoch`


def test_training_makes_up_for_a_custom_loader_s_empty_pass_after_a_restore():
    keys = CUSTOM | {"loader.factory": f"{BROKEN.with_name('resumed_loaders.py')}:EmptyAfterARestore", "batch_size": 8}
    with started(keys) as loader:
        read(loader)
        state, second = saved(loader), read(loader)
    with started(keys, state) as loader:
        assert read(loader) == second


@pytest.mark.parametrize("overrides", [{"phase": "eval", "batch_size": 3}, ["phase=eval", "batch_size=3"]])
def test_one_file_gives_the_training_and_the_validation_loader(data_dir, tmp_path, overrides):
    for seed, path in enumerate(["train/ant", "train/bee", "train/bee", "train/bee", "val/ant", "val/bee"]):
        write(tmp_path / "images" / path / f"{seed}.jpg", encode(picture(seed)))
    best = tmp_path / "best.yaml"
    best.write_text(f"dataset: folder\ndataset.path: {tmp_path / 'images'}\ndataset.split: train\nworkers: 0\n")
    with (
        loaderbench.open_loader(best, data_dir) as train,
        loaderbench.open_loader(best, data_dir, overrides=overrides) as val,
    ):
        assert train.classes == val.classes == ["ant", "bee"]
        assert (len(flat(read(train))), read(val)) == (4, [[0, 1]])


def test_another_loader_leaves_the_saved_one_s_knobs_behind(small):
    with loaderbench.open_loader(
        small | {"loader": "webdataset", "loader.shard_size": 9}, overrides={"loader": "pytorch"}
    ) as loader:
        assert len(loader) == 9
    with pytest.raises(loaderbench.UsageError, match="give workers one value"):
        loaderbench.open_loader(small, overrides=["workers=1,2"])
    with pytest.raises(loaderbench.UsageError, match="samples is a column"):
        loaderbench.open_loader(small, overrides={"samples": 10})


def sampled(spec):
    rows = [{"id": id} for id in range(40)]
    return DataLoader(rows, 8, sampler=DistributedSampler(rows, spec.world_size, spec.rank))


def sampled_in_batches(spec):
    plain = sampled(spec)
    return DataLoader(plain.dataset, batch_sampler=BatchSampler(plain.sampler, 8, drop_last=False))


def plain_adapter():
    class Plain(type(find_adapter("pytorch"))):
        def open(self, spec):
            return list(super().open(spec))

    return Plain()
