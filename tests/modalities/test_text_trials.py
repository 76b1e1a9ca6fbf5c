import numpy as np
import pytest
import torch

from commands import BROKEN, rows_of
from loaderbench import open_loader
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets import extras
from loaderbench.datasets.text.model import LanguageModeling, Transformer
from loaderbench.errors import UsageError
from loaderbench.sweep.plan import sized_for_windows

KNOBS = {"samples": 300, "sequence_length": 600}
KEYS = {"dataset": "random_text"} | {f"dataset.{knob}": value for knob, value in KNOBS.items()}
TEXT = " ".join(f"{key}={value}" for key, value in KEYS.items())
ONCE = "protocol=epochs protocol.epochs=1 workers=0"


def test_tokens_and_padding_are_those_of_the_batches_delivered(trials, data_dir):
    shares = []
    for row in trials(f"{TEXT} {ONCE} shuffle=false bucketing=false,true"):
        keys = KEYS | {"bucketing": row.get("bucketing"), "shuffle": False, "batch_size": 8, "workers": 0}
        with open_loader(keys, data_dir) as loader:
            batches = [batch["input_ids"] for batch in loader]
            assert len(batches) == len(loader)
        tokens = sum(int(batch.count_nonzero()) for batch in batches)  # no byte of the text is 0
        assert (row["unit"], row["units"], row["samples"]) == ("tokens", tokens, 300)
        assert row["units_per_s"] == pytest.approx(tokens / row["seconds"])
        assert row["padding_share"] == pytest.approx(1 - tokens / sum(batch.numel() for batch in batches))
        shares.append(row["padding_share"])
    assert shares[1] < 0.1 < 0.35 < shares[0]


def test_bucketed_epochs_hold_every_sample_in_a_new_order(data_dir):
    with open_loader(KEYS | {"bucketing": True, "batch_size": 4, "workers": 1}, data_dir) as loader:
        first, second = list(loader), list(loader)
    ids = [torch.cat([batch["id"] for batch in epoch]).tolist() for epoch in (first, second)]
    assert ids[0] != ids[1]
    assert sorted(ids[0]) == sorted(ids[1]) == list(range(300))
    widths = [batch["input_ids"].shape[1] for batch in first[:16]]
    assert widths != sorted(widths)


def test_one_figure_compares_padding_bucketing_and_packing(command, tmp_path):
    done = command(f"run -m {TEXT} {ONCE} bucketing=false,true dataset.packing=false,true repeats=1 gpus=0 out=out")
    assert "3 trials of 3 configurations: 3 ok" in done.stdout
    assert "tokens/s" in done.stdout
    assert "samples/s" not in done.stdout + done.stderr
    assert [row["padding_share"] for row in rows_of(tmp_path / "out") if row["dataset.packing"] == "true"] == ["0.0"]
    figure = (tmp_path / "out" / "figures" / "speed_by_padding.svg").read_text()
    assert all(words in figure for words in ("padded to the batch", "bucketed", "packed", "tokens/s", "(0% padding)"))


def test_packed_and_padded_text_are_of_one_size_and_timed_alike(sweep):
    def configs(keys):
        return expand(f"dataset=random_text dataset.packing=false,true {keys}".split(), True, Groups())[0]

    padded, packed = (config.dataset.knobs["samples"] for config in sized_for_windows(configs("batch_size=512")))
    assert padded == packed > 50_000
    plans = sweep.plan(configs("dataset.samples=400 batch_size=8"))
    assert [(plan.follows_others, plan.method.whole) for plan in plans] == [(True, True), (False, True)]


@pytest.mark.parametrize(
    ("adapter", "command", "problem"),
    [
        ("ShiftsTokens", "verify", "differs from the source in input_ids"),
        ("PadsTooFar", "run", "padded to the longest"),
    ],
)
def test_a_broken_adapter_is_caught(trials, adapter, command, problem):
    (row,) = trials(f"{TEXT} {ONCE} loader.adapter={BROKEN}:{adapter}", command)
    assert row["status"] == "invalid"
    assert problem in row["message"]


def test_the_transformer_trains_on_two_ranks_and_validates(trials):
    small = f"dataset=random_text dataset.samples=20 dataset.sequence_length=32 model=transformer {ONCE}"
    trained, validated = trials(f"{small} ranks=2") + trials(f"{small} phase=eval")
    assert trained["status"] == "ok", trained["message"]
    assert validated["loss"] == pytest.approx(np.log(256), rel=0.15)


def test_padding_changes_no_loss():
    network, tokens = Transformer(5000).eval(), torch.randint(5000, (2, 9))
    alone = LanguageModeling().predict(network, {"input_ids": tokens[:1, :4], "length": torch.tensor([4])})
    padded = LanguageModeling().predict(network, {"input_ids": tokens, "length": torch.tensor([4, 9])})
    torch.testing.assert_close(alone["loss"], padded["loss"][:1])


@pytest.mark.parametrize(
    ("keys", "choice"),
    [
        *(("dataset=random_text", key) for key in ("transform=imagenet", "decoder=torchcodec", "model=resnet18")),
        *(("dataset=random", key) for key in ("bucketing=true", "model=transformer", "decoder=none")),
        ("dataset=random_text phase=eval", "rect=true"),
        (f"loader=custom loader.factory={BROKEN}:Altered", "model=transformer"),
    ],
)
def test_a_choice_for_other_data_is_refused(keys, choice):
    with pytest.raises(UsageError, match=f"{choice} (does not apply|needs the batches)"):
        expand([*keys.split(), choice], False, Groups())


def test_text_has_no_classes_to_filter(trials):
    with pytest.raises(UsageError, match="no classes to filter"):
        trials(f"{TEXT} filter=[a]")


def test_a_missing_extra_makes_a_row_that_names_it(trials, tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    (tmp_path / "a.parquet").touch()
    (row,) = trials(f"dataset=text dataset.path={tmp_path}/a.parquet")
    assert row["status"] == "unavailable"
    assert row["message"] == "pyarrow is not installed: run `loaderbench install text`."
