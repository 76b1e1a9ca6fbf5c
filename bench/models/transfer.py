"""What happens to a batch between the loader and the model. It is timed with the step, with a model or without."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from loaderbench.settings import Config
from loaderbench.timing.loop import Step

BatchTransform = Callable[[Any], Any]


def on_device(
    step: Step | None, device: torch.device, config: Config, finish: BatchTransform | None = None
) -> Step | None:
    """The same step after the copy to the device, the work that was left to it, and the change of layout."""
    copy = copier(device, bool(config.device_prefetch)) if device.type != "cpu" else None
    layout = _channels_last if config.model.knobs.get("channels_last") else None
    stages: list[BatchTransform] = [stage for stage in (copy, finish, layout, step) if stage]
    if len(stages) < 2:
        return next(iter(stages), None)

    def whole_step(batch: Any) -> None:
        for stage in stages:
            batch = stage(batch)

    return whole_step


def copier(device: torch.device, on_side_stream: bool) -> BatchTransform:
    copy = partial(tree_map_only, torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True))
    if not on_side_stream:
        return copy
    backend = torch.get_device_module(device)
    side = backend.Stream()

    def copy_beside_the_last_step(batch: Any) -> Any:
        with backend.stream(side):
            batch = copy(batch)
        main = backend.current_stream()
        main.wait_stream(side)
        # Or its memory could go to the next copy while the step still reads it.
        tree_map_only(torch.Tensor, lambda tensor: tensor.record_stream(main), batch)
        return batch

    return copy_beside_the_last_step


def _channels_last(batch: Any) -> Any:
    def converted(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    return tree_map_only(torch.Tensor, converted, batch)
