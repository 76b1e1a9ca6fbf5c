"""Which of a loader's time is its step: not the warm-up, nor validation and saving."""

import statistics
from collections.abc import Sequence

from loaderbench.profile.recorder.channel import HostStep, Step

HEAD = 64  # steps, within which the warm-up is looked for
_EARLY, _SLOWER, _LEAST_S = 3, 4, 0.05  # the first steps that train are warm-up if they are so much slower
_PAUSE, _LEAST_PAUSE_S = 20, 0.25  # a step that is so much slower holds something else, though none was seen


def warm_up(head: Sequence[Step], first_trained: bool) -> int:
    """How many of these steps belong to the start, which a job pays once.

    A loop that fetches ahead takes several batches before its first step, and that step and the next may compile.

    Args:
        head: A loader's steps from its second on.
        first_trained: Whether the step before them trained.
    """
    trained = [index for index, step in enumerate(head) if step.trained]
    count = trained[0] + 1 if trained and not first_trained else 0
    steps = [index for index in trained or range(len(head)) if index >= count]
    if later := [head[index].step_s for index in steps[_EARLY:] if not head[index].interrupted]:
        usual_s = statistics.quantiles(later, n=10)[-1] if len(later) >= 10 else max(later)
        slow = [index for index in steps[:_EARLY] if _is_slower(head[index], usual_s) and not head[index].interrupted]
        count = max([count, *(index + 1 for index in slow)])
    return count


def one_off(head: Sequence[Step]) -> Step | None:
    """A step that is far slower than all others, as when the optimiser first runs after accumulating gradients."""
    plain = sorted((step for step in head if not step.interrupted), key=lambda step: step.step_s)
    return plain[-1] if len(plain) > 8 and _is_slower(plain[-1], plain[-2].step_s) else None


def _is_slower(step: Step, usual_s: float) -> bool:
    return step.step_s > max(_SLOWER * usual_s, usual_s + _LEAST_S)


class UsualStep:
    """The mean of the steps that nothing interrupted. Those that train are apart from those that only fetch ahead."""

    def __init__(self, head: Sequence[Step]) -> None:
        self._means: dict[bool, tuple[int, list[float]]] = {}  # by `trained`: the count, and the means of its times
        plain = sorted((step for step in head if not step.interrupted), key=lambda step: step.step_s)
        for trained in (False, True):
            if alike := [step for step in plain if step.trained == trained]:
                middle = alike[len(alike) // 2]
                self._means[trained] = 1, [middle.step_s, *middle.host]
        # Without autograd, a burst's one long step cannot be told from a pause.
        self._knows_steps = True in self._means

    def without_pause(self, step: Step, is_one_off: bool = False) -> Step:
        """The step itself, or a usual one in its place if it also held something else."""
        if step.trained not in self._means:
            return step
        count, means = self._means[step.trained]
        is_long = self._knows_steps and step.trained and step.step_s > max(_PAUSE * means[0], _LEAST_PAUSE_S)
        if step.interrupted or is_one_off or is_long:
            return step._replace(step_s=means[0], host=HostStep(*means[1:])) if step.step_s > means[0] else step
        count = min(count + 1, HEAD)  # so that it follows a step whose length drifts
        times = (step.step_s, *step.host)
        self._means[step.trained] = count, [mean + (new - mean) / count for mean, new in zip(means, times, strict=True)]
        return step
