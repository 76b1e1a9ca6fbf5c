import pytest

from commands import BROKEN


@pytest.mark.parametrize(
    ("adapter", "keys", "complaint"),
    [
        ("RepeatsPerWorker", "", "202 samples were repeated"),
        ("LosesAShard", "", "34 samples were missing"),
        ("DropsAsDeclared", "", "34 samples were missing"),  # on one rank nothing may be dropped
        ("SwapsChannels", "", "pixels differ"),
        ("Brightens", "transform=none", "differ from the source's by 3.0/255"),
        ("SpoilsOneImage", "transform=none", "Sample 7's pixels differ"),
        ("ShiftsLabels", "", "has label"),
        ("ShiftsBoxes", "dataset=random_boxes dataset.samples=21", "has boxes"),
        ("IgnoresTheFilter", "filter=paper", "outside the filter"),
        ("IgnoresRanks", "ranks=2 workers=0", "202 samples were repeated"),
        ("DeliversBytes", "", "must be float32"),
        ("NeverReshuffles", "", "same order"),
        ("AlwaysShuffles", "shuffle=false", "not consecutive"),
        ("SkipsAugmentation", "", "no 8-pixel cutout"),
        ("SkipsAugmentation", "transform=imagenet", "the same in both epochs"),
        ("SeedsWorkersAlike", "", "share a seed"),
        ("SeedsOwnOperatorsAlike", "", "share a seed"),
    ],
)
def test_verify_finds_the_fault(trials, adapter, keys, complaint):
    (row,) = trials(f"loader.adapter={BROKEN}:{adapter} {keys}", "verify")
    assert row["status"] == "invalid"
    assert complaint in row["message"]


@pytest.mark.parametrize(
    ("adapter", "keys", "counts"),
    [
        ("RepeatsPerWorker", "", (202, 0)),
        ("LosesAShard", "", (0, 34)),
        ("IgnoresTheFilter", "filter=paper", (0, 0)),
        ("DeliversBytes", "", (0, 0)),
    ],
)
def test_a_timed_run_of_wrong_data_has_no_speed(trials, adapter, keys, counts):
    (row,) = trials(f"loader.adapter={BROKEN}:{adapter} {keys}")
    assert (row["status"], row["duplicates"], row["missing"]) == ("invalid", *counts)
    assert "samples_per_s" not in row


def test_what_ranks_drop_by_design_is_counted(trials):
    (row,) = trials(f"loader.adapter={BROKEN}:DropsAsDeclared ranks=2 workers=0", "verify")
    assert (row["status"], row["missing"], row["dropped"]) == ("ok", 0, 34)
