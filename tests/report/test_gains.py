from loaderbench.report.overview import Overview
from loaderbench.report.terminal import ranking_text
from loaderbench.results.load import Results, filled
from reports import publish
from simulated import around, in_rounds, save, trials

SMALL = {"dataset.short_side": 256, "normalize": "device"}
OF_THE_COPY = {"dataset_fingerprint": "another"}


def rows():
    return [
        *in_rounds(*around(100)),
        *in_rounds(*around(120), normalize="device"),
        *in_rounds(*around(260), cells=OF_THE_COPY, **SMALL),
        *in_rounds(*around(160), reduced_decode=True),
        *in_rounds(*around(150), loader="webdataset"),
        *in_rounds(*around(900), loader="spdl", reduced_decode=True),
        *trials(1, cells=OF_THE_COPY | {"command": "verify", "pixel_difference": 1.73}, **SMALL),
    ]


def test_gains_are_against_the_same_loader_and_stay_out_of_the_ranking():
    overview = Overview.of(Results([], list(map(filled, rows()))))
    assert [entry.label for entry in overview.rankings[0].entries] == [
        "webdataset (2 workers, batch 64)",
        "pytorch (2 workers, batch 64, normalize=device)",
    ]
    assert [(recipe, gain[:5], price) for _, recipe, _, gain, price in overview.gains[1:]] == [
        ("stock", "", ""),
        ("normalize=device", "1.20×", ""),
        ("reduced_decode=true", "1.60×", "not verified"),
        ("dataset.short_side=256 normalize=device", "2.60×", "1.7/255"),
    ]
    text = ranking_text(overview)
    assert "pixel difference up to 1.7/255" in " ".join(text.split())
    assert "spdl" in text.partition("Other workloads")[2]  # it has no stock twin, and must not vanish


def test_other_data_is_no_twin():
    found = [*in_rounds(*around(100)), *in_rounds(*around(300), cells=OF_THE_COPY, reduced_decode=True)]
    assert Overview.of(Results([], list(map(filled, found)))).gains == []


def test_both_pages_have_the_gains(tmp_path, monkeypatch):
    monkeypatch.setattr("loaderbench.report.page.choose_charts", lambda *_: ({}, False))
    save(tmp_path, rows())
    publish([tmp_path], tmp_path)
    assert all(
        "1.7/255" in (tmp_path / name).read_text().partition("optimisations gain")[2]
        for name in ("report.html", "report.md")
    )
