"""DataLoader settings in the user's own terms: as the option, or the library's argument, that feeds each of them."""

from typing import NamedTuple

from loaderbench.profile.recorder.channel import DataLoaderArgs, LoaderFacts
from loaderbench.profile.recorder.setting_sources import SettingSource


class Spelling(NamedTuple):
    change: str  # such as: --workers 2 (-j 2), persistent_workers=True
    instruction: str  # with where to make it, as a sentence without its full stop: At train.py:9, set num_workers=2


def spelled(settings: DataLoaderArgs, facts: LoaderFacts) -> Spelling:
    """How the user makes a change.

    Args:
        settings: The new values, by DataLoader's names.
        facts: Those of the loader.
    """
    by_place: dict[str, list[str]] = {}
    for setting, value in settings.items():
        where, words = _one(setting, value, _source(setting, facts), facts)
        by_place.setdefault(where, []).append(words)
    instruction = "; ".join(f"{where} {', '.join(words)}" for where, words in by_place.items())
    change = ", ".join(each for words in by_place.values() for each in words)
    return Spelling(change, instruction[:1].upper() + instruction[1:])


def can_set(setting: str, facts: LoaderFacts) -> bool:
    """False if a library makes the loader, and offers no way to change this setting."""
    return _source(setting, facts).name is not None


def _source(setting: str, facts: LoaderFacts) -> SettingSource:
    known = facts.sources.get(setting)
    return SettingSource(*known) if known else SettingSource(setting, place=facts.created_at)


def _one(setting: str, value: object, source: SettingSource, facts: LoaderFacts) -> tuple[str, str]:
    """Where to make one change, and its words."""
    if source.name is None:
        return f"at {facts.created_at}, set", f"{setting}={value} ({source.owner} does not let you set it)"
    if source.place or source.owner:
        return f"at {source.place}, set" if source.place else f"in {source.owner}, set", f"{source.name}={value}"
    if source.flag is None:
        words = f"{source.name} {value}" + f" ({source.short} {value})" * bool(source.short)
    else:
        words = source.name if value == source.flag else source.opposite or f"no {source.name}"
    return "on the command line, pass", words
