from types import SimpleNamespace

from loaderbench.trial import slices


def test_turns_are_long_but_for_a_while_after_other_programs_took_the_cores(monkeypatch):
    host = SimpleNamespace(now=0.0, share=0.0)
    monkeypatch.setattr(slices, "time", SimpleNamespace(monotonic=lambda: host.now))
    monkeypatch.setattr(slices, "OtherPrograms", lambda: SimpleNamespace(share=lambda: host.share))
    length = slices.TurnLength()

    def turn_at(now, share):
        host.now, host.share = now, share
        return length.seconds()

    length.watch()
    assert turn_at(0.1, 0.9) == 0.2  # too soon to know a share
    assert turn_at(1, 0.02) == 0.2
    assert turn_at(2, 0.33) == 0.05
    length.watch()  # the next round, in a pause of the other program's
    assert turn_at(8, 0) == 0.05
    assert turn_at(30, 0) == 0.2
