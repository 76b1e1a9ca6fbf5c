"""The page's slow lines, facts and timeline."""

import re
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader

from loaderbench.profile.analysis.page import _gaps, write_page
from loaderbench.profile.fields import Advice, LoadingFacts, RaceSummary, SlowLine, TimelineSpan
from profiling import Slow, profile_of


@pytest.fixture
def profile(clock, monkeypatch):
    profile = profile_of(DataLoader(Slow(12, 0.03)), 0.01)
    monkeypatch.undo()  # the processes that draw the charts need a clock that runs
    return profile


def test_slow_lines_stand_in_their_source_as_text_with_the_facts(profile, tmp_path):
    source = ["def load(self):", "    if a <b> c: read('</code><img>')", "    return"]
    line = SlowLine("<i>.py", 31, "load", source[1].strip(), "zlib.<u>", 0.9, "cpu", None, source, 30)
    slight, in_step = replace(line, line=77, share=0.001), replace(line, line=5, share=0.4, kind="waiting", context=[])
    facts = LoadingFacts(decoded_bytes=1.8e6, used_bytes=66e3, decoder="numpy", batch_bytes=2e6, float64_share=1.0)
    loader = replace(profile.loaders[0], lines=[line, slight], facts=facts)
    write_page(replace(profile, loaders=[loader], step_lines=[in_step]), tmp_path)
    page = (tmp_path / "profile.html").read_text()
    assert re.findall(r'<div( class="slow")?><span>(\d+)', page) == [
        (' class="slow"', "5"),
        ("", "30"),
        (' class="slow"', "31"),
        ("", "32"),
    ]
    assert "<code>    if a &lt;b&gt; c: read(&#39;&lt;/code&gt;&lt;img&gt;&#39;)</code>" in page
    assert not re.search("<[iu]>|<img>", page)
    assert "<li>Each sample inflates 1.8 MB to use 66.0 kB.</li>" in page
    assert "<li>A batch holds 2.0 MB, 100% of it as float64.</li>" in page


def test_a_loop_without_a_loader_has_a_page_for_its_lines(profile, tmp_path):
    line = SlowLine("train.py", 9, "get_batch", "time.sleep(0.02)", "time.sleep", 0.5, "waiting")
    write_page(replace(profile, loaders=[], findings=[], step_lines=[line]), tmp_path)
    assert "<span>9</span><code>time.sleep(0.02)</code>" in (tmp_path / "profile.html").read_text()


def test_advice_is_numbered_as_apply_counts_it_and_what_changes_data_stands_apart(profile, tmp_path):
    kept = Advice("Keep <b>", "a.py:1", 3, 2, 4, "pipeline", effects=["It takes 1 GB."], plan={"keep": 1})
    kept = replace(kept, pixel_difference=0.0)
    reduced = replace(kept, change="Decode less", changes_data=True, pixel_difference=1.26)
    race = RaceSummary(10, 4, 0.7, True, [], None, declined=["The samples are random."])
    write_page(replace(profile, advice=[kept], set_apart=[reduced], race=race), tmp_path)
    in_order = ["1. Keep &lt;b&gt;", "It takes 1 GB.", ":1 --", "data may change", "2. Decode", "1.3 of 255", "random."]
    assert re.search(".*".join(in_order), page := (tmp_path / "profile.html").read_text(), re.DOTALL)
    assert page.count("Pixels differ") == 1


def test_the_timeline_marks_the_intervals_that_no_loader_fills(profile):
    def loader(*seconds):
        timeline = [TimelineSpan(second, second + 1, 0.5, 0.5) for second in seconds]
        return replace(profile.loaders[0], batches=len(seconds), timeline=timeline)

    training, validation = loader(0, 1, 2, 3, 10, 11, 12, 13), loader(4, 5, 6)
    assert (_gaps([training]), _gaps([training, validation])) == ([(4, 10)], [(7, 10)])
