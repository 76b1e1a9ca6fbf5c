"""What the race of `--try` has found, and what `--apply` has made of it, as a `Profile` stores them."""

from collections.abc import Callable
from dataclasses import asdict, replace

from loaderbench.formatting import byte_size, percent
from loaderbench.profile.analysis import line_text
from loaderbench.profile.analysis.answer import NEW_RANDOM_STREAM
from loaderbench.profile.analysis.job import AllRanks, LoaderOnRank
from loaderbench.profile.analysis.source import relative
from loaderbench.profile.fields import NOTABLE, Advice, AppliedAdvice, Attempt, LoaderProfile, Profile, RaceSummary
from loaderbench.profile.fixes.offer import Offer
from loaderbench.profile.fixes.plan import FILES, SAMPLES, TRANSFORMS, Fixes
from loaderbench.profile.recorder.channel import DataLoaderArgs
from loaderbench.profile.session import applying
from loaderbench.profile.session.collector import Session
from loaderbench.profile.session.race import LoaderSettings, RaceResult, Winner
from loaderbench.profile.spelling import spelled

_CHEAPER = {
    "uint8": "convert to floats once for each batch",
    "one_thread": "give each worker one thread",
    "allocator": "have workers reuse their memory",
    "fast_decoder": "decode JPEGs with simplejpeg",
}


def with_race(
    profile: Profile, result: RaceResult, ranks: AllRanks, memory_mb: float | None, masked: Callable[[str], str]
) -> Profile:
    """The profile with the race's advice and its verdict.

    Args:
        profile: Of the steps before the race.
        result: The race's.
        ranks: The training loader's.
        memory_mb: The most that a fix may keep, if the user has said so.
        masked: Hides the command's arguments in an error of the script's.
    """
    raced, offer = ranks[0], result.offer
    baseline = LoaderSettings(**raced.facts.settings or {})
    offered = [_advice(winner, offer, raced, memory_mb) for winner in result.winners]
    advice = offered if offered and not offered[0].changes_data else []
    tried = []
    for settings, gain in result.tried.items():
        change = _described(settings.changes_from(baseline), settings.fixes, offer, raced)
        if isinstance(gain, str):  # an error, which is the script's own unless the samples differed
            tried.append(Attempt(change, None, relative(gain) if settings in result.wrong else masked(gain)))
        elif settings != baseline:
            tried.append(Attempt(change, gain, None))
    race = RaceSummary(
        step_ms=1000 * result.step_s,
        most_gain=max(1.0, result.most_gain.high or result.most_gain.value, *(each.gain for each in offered)),
        loading_share=max(0.0, 1 - 1 / result.most_gain.value),
        includes_epoch_starts=result.knows_epoch,
        tried=tried,
        cut_short=result.cut_short,
        batches_per_s=result.batch_s and 1 / result.batch_s,
        declined=[*offer.declined, *([] if any(each.kept_share for each in offered) else _too_large(offer))],
    )
    # The race overrules the first steps, since it has also seen epochs start, and workers take cores from the step.
    is_loader = offered or result.most_gain.verdict == "faster"
    bottleneck = "loader" if is_loader else "model" if result.most_gain.value < 1 + NOTABLE else profile.bottleneck
    return replace(profile, bottleneck=bottleneck, advice=advice, set_apart=[] if advice else offered, race=race)


def _too_large(offer: Offer) -> list[str]:
    keep = min(offer.keeps, key=offer.keeps.__getitem__, default=None)
    if keep is None or (share := offer.share_that_fits(keep)) == 1:
        return []
    return [f"Keeping the samples would take {byte_size(offer.keeps[keep])}, of which only {percent(share)} fits."]


def _advice(winner: Winner, offer: Offer, raced: LoaderOnRank, memory_mb: float | None) -> Advice:
    changes, gain, fixes = winner
    change, is_pipeline = _described(changes, fixes, offer, raced), fixes != Fixes()
    return Advice(
        change,
        raced.facts.created_at,
        gain.value,
        gain.low,
        gain.high,
        kind="pipeline" if is_pipeline else "setting",
        changes_data=bool(fixes.reduced_size),
        pixel_difference=offer.pixel_difference if fixes.reduced_size else 0.0,
        memory_mb=min(offer.room, offer.keeps[fixes.keep]) / 1e6 if fixes.keep else None,
        kept_share=offer.share_that_fits(fixes.keep) if fixes.keep else None,
        instruction=change[:1].upper() + change[1:] if is_pipeline else spelled(changes, raced.facts).instruction,
        from_second_epoch=bool(fixes.keep or changes.get("persistent_workers")),
        effects=_effects(changes, fixes, offer),
        plan=asdict(offer.plan(changes, fixes, memory_mb)) if offer.dataset else None,
    )


def _described(changes: DataLoaderArgs, fixes: Fixes, offer: Offer, raced: LoaderOnRank) -> str:
    """Such as: keep each photograph after Resize (data.py:14), and set num_workers=2."""
    parts = [_kept(fixes, offer, raced.loader)] if fixes.keep else []
    parts += [f"decode JPEGs at a reduced size, down to {fixes.reduced_size} px"] * bool(fixes.reduced_size)
    parts += [words for name, words in _CHEAPER.items() if getattr(fixes, name)]
    if changes:
        parts.append("set " * bool(parts) + spelled(changes, raced.facts).change)
    return ", and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _kept(fixes: Fixes, offer: Offer, loader: LoaderProfile) -> str:
    noun = {"PIL": "picture", "cv2": "picture", "soundfile": "recording", "numpy": "array"}.get(
        loader.facts.decoder or ""
    )
    what = {
        SAMPLES: "each sample once it is made",
        TRANSFORMS: f"each {noun or 'sample'} after {offer.last_kept if fixes.kept_steps else 'decoding'}",
        FILES: f"each {noun or 'file'} after decoding",
    }[fixes.keep or ""]
    of_step = [line for line in loader.lines if fixes.kept_steps and line.stage == offer.last_kept]
    place = next((f" ({line_text.place(line)})" for line in [*of_step, *loader.lines] if line.stage != "collate"), "")
    return f"keep {what}{place}"


def _effects(changes: DataLoaderArgs, fixes: Fixes, offer: Offer) -> list[str]:
    said = []
    if fixes != Fixes() and not fixes.reduced_size:
        is_reseeded = offer.is_random and ("num_workers" in changes or "persistent_workers" in changes)
        same = "samples" if is_reseeded or "in_order" in changes else "batches"
        stays = ", and augmentation stays random" * offer.is_random
        said.append(f"The {same} are the same{stays}{', though a seed gives other numbers' * is_reseeded}.")
    if fixes.keep:
        size, share = offer.keeps[fixes.keep], offer.share_that_fits(fixes.keep)
        part = f"Only {percent(share)} of its {byte_size(size)} fits in the {byte_size(offer.room)} that it may take"
        said.append(f"It takes {byte_size(size)} of memory." if share == 1 else f"{part}, and the gain is for that.")
    if "persistent_workers" in changes and fixes == Fixes():
        said.append(NEW_RANDOM_STREAM)
    if "in_order" in changes:
        said.append("With in_order=False, batches come as they are ready, so no two runs have the same order.")
    return said


def with_applied(profile: Profile, session: Session, ranks: AllRanks) -> Profile:
    """The profile with the gain of the advice that was applied, over the script's speed in the earlier race."""
    assert session.chosen
    before, advice = session.chosen.profile, session.chosen.advice
    loader, _, recording = ranks[0]
    speed = recording.later_batches / recording.later_s if recording.later_s else None
    if not (speed or advice.from_second_epoch) and loader.batches_per_s:
        speed = loader.batches_per_s / (1 - (loader.pause_share or 0))
    gain = None
    if speed and before.race and before.race.batches_per_s:
        now, then = (each.samples and each.samples / each.batches for each in (loader, before.training[0]))
        # The mean size of a batch varies a little with how many were the short last one of an epoch.
        larger = now / then if now and then and not 0.8 < now / then < 1.25 else 1
        gain = speed * larger / before.race.batches_per_s
    return replace(profile, applied=AppliedAdvice(advice.change, advice.gain, gain, applying.messages(session.folder)))
