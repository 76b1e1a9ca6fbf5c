import pytest


@pytest.fixture
def no_gallery(monkeypatch):
    """The other figures take most of a report's time."""
    monkeypatch.setattr("loaderbench.report.page.choose_charts", lambda *_: ({}, False))
