from types import SimpleNamespace

import pytest
import yaml

import loaderbench
import tiny
from commands import rows_of
from loaderbench.config.expand import config_from_keys, expand
from loaderbench.config.groups import Groups
from loaderbench.datasets.schema import Field, Schema
from loaderbench.results.speeds import Speeds
from loaderbench.tune.output import before_and_after, verdict_of
from loaderbench.tune.tuning import Challenge
from loaderbench.tune.winner import describe_best, for_training

HELD = "gpus=0 workers=0 batch_size=2 decoder=pil normalize=host allocator=default protocol=epochs repeats=1"


def config_of(keys):
    (config,), _ = expand(["gpus=0", *keys.split()], False, Groups())
    return config


def test_best_yaml_trains_on_all_of_the_data_where_it_was_prepared(command, tmp_path):
    photos, cache = tiny.image_folder(tmp_path / "photos"), tmp_path / "own cache"
    keys = f"dataset=folder dataset.path={photos} dataset.samples=4 cache=cold loader.prefetch=2"
    done = command(f"tune {HELD} {keys} 'data_dir={cache}' out=out")
    best = tmp_path / "out" / "best.yaml"
    assert {row["epoch_samples"] for row in rows_of(tmp_path / "out")} == {"4"}
    assert yaml.safe_load(best.read_text())["data_dir"] == str(cache)
    for text in (best.read_text(), " ".join(done.stdout.split())):
        assert "Augmentation: a random horizontal flip and a random 8×8 cutout" in text
        assert "only served the benchmark: dataset.samples=4 cache=cold." in text

    before, everything = set(cache.rglob("*")), sum(file.is_file() for file in photos.rglob("*"))
    with loaderbench.open_loader(best) as loader:
        assert sum(len(batch["id"]) for batch in loader) == everything > 4
    assert set(cache.rglob("*")) > before
    assert command(f"run --config-name {best} protocol=epochs repeats=1 out=again").returncode == 0
    assert [row["epoch_samples"] for row in rows_of(tmp_path / "again")] == [str(everything)]


@pytest.mark.parametrize(
    ("job", "shortcuts"),
    [
        ("dataset=cifar10 filter=[dog] seed=3", "dataset.samples=192 cache=cold protocol=cutoff"),
        ("dataset.samples=192 ranks=2", "model=emulated model.step_ms=80 barrier=ssp"),
        ("loader=webdataset transform=imagenet", "storage=minio network=wifi"),
        ("storage=minio storage.endpoint=http://127.0.0.1:9000", "network=aws storage.count=false"),
        ("loader=s3torch storage=minio", "network=aws"),
    ],
)
def test_what_stood_in_for_the_job_is_left_out_and_the_rest_is_kept(job, shortcuts):
    assert config_from_keys(for_training(config_of(f"{job} {shortcuts}")), Groups()) == config_of(job)


@pytest.mark.parametrize(
    ("keys", "modality", "task", "words"),
    [
        ("transform=imagenet", "image", "classification", "a random resized crop"),
        ("transform=none", "image", "classification", "none (transform=none)"),
        ("phase=eval", "image", "classification", "none, as phase=eval"),
        ("dataset=random_boxes", "image", "detection", "a random crop that keeps the boxes"),
        ("dataset=random_audio transform=log_mel", "audio", "classification", "none (transform=log_mel)"),
        ("dataset=random_video", "video", "classification", "each clip starts at a random frame"),
    ],
)
def test_the_augmentation_is_named(keys, modality, task, words):
    schema = Schema(Field("payload", "bytes"), modality=modality, task=task)
    assert describe_best(config_of(keys), schema)[0].startswith(f"Augmentation: {words}")


@pytest.mark.parametrize(
    ("speeds", "words"),
    [
        ((130, 131, 129), "as fast as your settings, and best.yaml holds it"),
        ((90, 180, 130), "which is inconclusive. best.yaml holds it"),
        ((130,), "which is inconclusive. best.yaml holds it"),
        ((103, 103, 103), "so best.yaml holds your settings"),
    ],
)
def test_a_setting_is_called_faster_only_by_the_rule_of_a_race(speeds, words):
    def in_rounds(own):
        return Speeds([{"samples_per_s": speed, "heat": f"h{at}"} for at, speed in enumerate(own)])

    baseline = config_of("workers=0")
    race = Challenge(config_of("workers=4"), in_rounds(speeds), in_rounds([100] * len(speeds)))
    winner = race.config if race.is_preferred else baseline
    assert words in verdict_of(SimpleNamespace(baseline=baseline, is_users_baseline=True, winner=winner, deciding=race))


def test_before_and_after_are_shown_side_by_side():
    before, after = (Speeds([{"samples_per_s": speed}] * 2) for speed in (80, 1200))
    race = Challenge(config_of("workers=12 normalize=device"), after, before)
    assert before_and_after(SimpleNamespace(baseline=config_of("workers=0"), winner=race.config, deciding=race)) == [
        "Before:   80.0 samples/s  (80.0–80.0)    workers=0   normalize=host",
        "After:   1,200 samples/s  (1,200–1,200)  workers=12  normalize=device",
    ]


def test_the_output_says_where_the_trials_went(command):
    keys = "loader=pytorch,s3torch dataset.samples=8 dataset.image_size=16 loader.prefetch=1,2,4,8 tune.trials=3"
    text = " ".join(command(f"tune {HELD} {keys} out=out").stdout.split())
    assert "The search took 3 trials: 2 for pytorch and 1 for s3torch. No trial of s3torch ran" in text
