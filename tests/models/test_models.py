import pytest
import torch

import odd_models
from commands import OWN_CODE, own
from loaderbench.datasets.image.work import ImageWork
from loaderbench.models.steps import ModelSpec, TrainingStep


def test_resnet_trains_through_a_last_batch_of_one(trials):
    (row,) = trials("dataset.samples=9 model=resnet18 model.ema=true workers=0 protocol=epochs protocol.epochs=1")
    assert (row["status"], row["samples"]) == ("ok", 9)
    assert row["model_threads"] >= 1


@pytest.mark.slow
def test_faster_rcnn_trains_and_validates(trials):
    keys = "dataset=random_boxes dataset.samples=3 batch_size=2 workers=0 protocol=epochs protocol.epochs=1"
    assert [(row["status"], row["samples"]) for row in trials(f"{keys} model=fasterrcnn phase=train,eval")] == [
        ("ok", 3)
    ] * 2


def test_a_users_network_is_trained_and_kept_equal_across_ranks(trials, results):
    (row,) = trials(f"model=custom model.factory={OWN_CODE}:net_that_prints_its_weights ranks=2 workers=0")
    lines = [line.split() for line in results.log_path(row["trial_id"]).read_text().splitlines()]
    weights = [[line[1] for line in lines if line[0] == rank] for rank in "01"]
    assert weights[0] == weights[1]
    assert len(set(weights[0])) == 14


def test_a_users_step_gets_the_batches_of_a_users_transform(trials, results):
    transform = f"transform=custom transform.factory={OWN_CODE}:sevens"
    (row,) = trials(f"model=custom model.factory={OWN_CODE}:step_that_prints {transform}")
    assert set(results.log_path(row["trial_id"]).read_text().splitlines()) == {"(3, 5, 6) 7.0"}
    assert trials(transform, "verify")[0]["status"] == "ok"


def test_a_model_takes_the_pairs_of_a_users_loader(trials):
    (row,) = trials(f"{own('pairs')} workers=0 model=custom model.factory={OWN_CODE}:net_that_differs_by_rank")
    assert (row["status"], row["samples"]) == ("ok", 34)


def test_a_loss_that_is_not_finite_is_not_ok(trials):
    for row in trials(f"model=custom model.factory={odd_models.__file__}:diverges workers=0 phase=train,eval"):
        assert row["status"] == "failed"
        assert "loss became nan" in row["message"]
        assert "samples_per_s" not in row


def test_momentum_survives_a_first_step_that_the_scaler_skips(monkeypatch):
    network = odd_models.Detector(4, 2)
    spec = ModelSpec(batch_size=1, workers=0, work=ImageWork("detection", (4, 4)))
    training = TrainingStep(network, None, spec, autocast=True)
    training.scaler = torch.amp.GradScaler("cpu", init_scale=1e38, backoff_factor=1e-36)
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    batch = {"image": torch.full((1, 4), 100.0), "boxes": [], "labels": []}
    before = network.weight.clone()
    training.step(batch)
    assert torch.equal(network.weight, before)
    training.step(batch)
    assert not torch.equal(network.weight, before)
    assert network.weight.isfinite().all()
