"""The step that takes each batch: none, an emulated accelerator, training or validation."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from loaderbench import user_code
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.work import IMAGENET
from loaderbench.datasets.modality import find_modality
from loaderbench.datasets.objective import Objective
from loaderbench.datasets.schema import Work
from loaderbench.errors import Unsupported, UsageError
from loaderbench.loaders.adapter import Spec
from loaderbench.ranks.communicator import Communicator
from loaderbench.results.columns import Metrics
from loaderbench.settings import Choice
from loaderbench.timing.loop import Step


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSpec(Spec):
    """What a model's factory is told. For a user's own loader the data is unknown, and these are ImageNet's."""

    num_classes: int = 1000
    work: Work = IMAGENET

    @property
    def task(self) -> str:
        return self.work.schema.task

    @property
    def image_size(self) -> Size:
        size: Size | None = getattr(self.work, "size", None)
        if size is None:
            raise UsageError(f"There is no spec.image_size for {self.work.schema.modality} data.")
        return size

    @property
    def objective(self) -> Objective:
        return find_modality(self.work.schema.modality).objective(self.work.schema)


@dataclass
class Consumer:
    """`step` takes a batch that is on the device. None is no step at all."""

    step: Step | None = None
    metrics: Metrics = field(default_factory=Metrics)
    predictions: Mapping[str, Any] | None = None
    loss_sum: torch.Tensor | float = 0.0  # kept on the device, so that no step waits to look at it
    device: Any = None  # what stands for `torch.cuda` in timing the step, if that runs on an emulated device

    def wrap_up(self, comm: Communicator) -> None:
        """The work at an epoch's end."""

    def check(self) -> None:
        """After the last step. NaNs take other paths than numbers do: a detector, for one, finds nothing in them."""
        if not math.isfinite(self.loss_sum):
            raise UsageError(
                f"The model's loss became {float(self.loss_sum)}, so its steps were not those of a real job: "
                "check the network and the batches' values, or on a GPU try model.autocast=false."
            )


def emulated(step_ms: float, overlap: bool) -> Consumer:
    """An accelerator that needs a set time for each step, and none of the host's CPU."""
    if overlap:
        device = EmulatedDevice(step_ms / 1000)
        return Consumer(device.step, device=device)
    return Consumer(lambda batch: time.sleep(step_ms / 1000))


class EmulatedDevice:
    """Runs one step while the host fetches the next batch. It has what `DeviceTimer` uses of `torch.cuda`."""

    def __init__(self, step_s: float) -> None:
        self._step_s, self._busy_until = step_s, 0.0

    def step(self, batch: Any) -> None:
        begins = self.free_at()
        self.synchronize()
        self._busy_until = begins + self._step_s  # it was queued, so a sleep that overruns leaves no gap

    def free_at(self) -> float:
        return max(self._busy_until, time.monotonic())

    def synchronize(self) -> None:
        time.sleep(max(0.0, self._busy_until - time.monotonic()))

    def Event(self, enable_timing: bool) -> "_Event":
        return _Event(self)


class _Event:
    def __init__(self, device: EmulatedDevice) -> None:
        self._device, self.at = device, 0.0

    def record(self) -> None:
        self.at = self._device.free_at()

    def elapsed_time(self, later: "_Event") -> float:
        return 1000 * (later.at - self.at)


class TrainingStep(Consumer):
    """Forward, backward and the optimiser."""

    def __init__(self, network: nn.Module, average: AveragedModel | None, spec: ModelSpec, autocast: bool) -> None:
        super().__init__(self._step)
        self.network, self.average, self.objective, self.autocast = network.train(), average, spec.objective, autocast
        self.device_type = torch.device(spec.device).type
        self.parallel = DistributedDataParallel(network) if spec.world_size > 1 else network
        self.scaler = torch.amp.GradScaler(self.device_type, enabled=autocast)
        # Fused, or the scaler would wait for the device at every step to look for overflow.
        fused = autocast or self.device_type == "cuda" or None
        self.optimiser = self.objective.optimiser(network, fused)

    def _step(self, batch: Any) -> None:
        with torch.autocast(self.device_type, enabled=self.autocast):
            loss = self.objective.loss(self.parallel, batch)
        self.loss_sum += loss.detach().float()
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        if self.average is not None:
            self.average.update_parameters(self.network)


class ValidationStep(Consumer):
    """Inference on every rank, with results that do not depend on how the samples were sharded."""

    def __init__(self, network: nn.Module, spec: ModelSpec, autocast: bool) -> None:
        super().__init__(self._step)
        self.network, self.objective, self.autocast = network.eval(), spec.objective, autocast
        self.device_type = torch.device(spec.device).type
        self.rows: list[dict[str, torch.Tensor]] = []
        if spec.world_size > 1:
            # Batch-norm statistics differ between ranks after training, and DDP syncs no averaged copy at all.
            for tensor in (*network.parameters(), *network.buffers()):
                dist.broadcast(tensor.detach(), src=0)

    def _step(self, batch: Any) -> None:
        with torch.inference_mode(), torch.autocast(self.device_type, enabled=self.autocast):
            row = self.objective.predict(self.network, batch)
            if "loss" in row:
                self.loss_sum += row["loss"].sum()
        if isinstance(batch, Mapping) and isinstance(batch.get("id"), torch.Tensor):
            row["id"] = batch["id"].clone()
        self.rows.append(row)

    def wrap_up(self, comm: Communicator) -> None:
        rows, self.rows = self.rows, []
        own = {name: torch.cat([row[name] for row in rows]).cpu().numpy() for name in (rows[0] if rows else ())}
        parts = [part for part in comm.all_gather(own) if part]
        if not parts:
            return
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(joined["id"], kind="stable") if "id" in joined else slice(None)
        self.predictions = {name: column[order] for name, column in joined.items()}
        if "loss" in joined:
            self.metrics["loss"] = float(joined["loss"].mean(dtype=np.float64))  # by sample, not by rank or batch


def build_consumer(model: Choice, spec: ModelSpec, cores: int) -> Consumer:
    """`cores` is this rank's share of the host, which a model on the CPU may use."""
    if model.name == "none":
        return Consumer()
    if model.name == "emulated":
        is_slow = spec.rank >= spec.world_size - round(model.knobs["stragglers"] * spec.world_size)
        step_ms = model.knobs["step_ms"] * (model.knobs["slowdown"] if is_slow else 1)
        return emulated(step_ms, bool(model.knobs.get("overlap")))
    if model.knobs.get("cudnn_benchmark"):
        torch.backends.cudnn.benchmark = True
    torch.manual_seed(spec.seed)
    torch.set_num_threads(cores if spec.device == "cpu" else 1)
    make = user_code.load(model.knobs["factory"]) if model.name == "custom" else spec.objective.network
    made = make(spec)
    if not callable(made):
        raise UsageError(f"model.factory must return a torch module or a step function, not {type(made).__name__}.")
    consumer = _stepping(made.to(spec.device), model, spec) if isinstance(made, nn.Module) else Consumer(made)
    consumer.metrics["model_threads"] = torch.get_num_threads()
    return consumer


def _stepping(network: nn.Module, model: Choice, spec: ModelSpec) -> Consumer:
    if model.knobs.get("channels_last"):
        if any(weights.ndim == 5 for weights in network.parameters()):
            raise Unsupported("model.channels_last=true is for 2D convolutions, and this network has 3D ones.")
        network.to(memory_format=torch.channels_last)
    autocast = model.knobs["autocast"] and spec.device != "cpu"
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn()) if model.knobs["ema"] else None
    if spec.phase == "eval":
        return ValidationStep(network if average is None else average, spec, autocast)
    return TrainingStep(network, average, spec, autocast)
