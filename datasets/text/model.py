"""A small causal transformer with random weights, and the loss of predicting each next token."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from loaderbench.datasets.objective import Objective

if TYPE_CHECKING:
    from loaderbench.models.steps import ModelSpec

WIDTH, HEADS, LAYERS = 128, 4, 2
MOST_OUTPUTS = 1024  # one for each of 50,000 tokens would cost 16 times the rest, and gigabytes a batch


class Transformer(nn.Module):
    """From token ids to logits. Padding lies on the right, where the causal mask hides it."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, nn.GELU("tanh"), batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, min(vocab_size, MOST_OUTPUTS)))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        length, device = input_ids.shape[1], input_ids.device
        angles = torch.arange(length, device=device)[:, None] * torch.logspace(0, -4, WIDTH // 2, device=device)
        hidden = self.embedding(input_ids) + torch.cat([angles.sin(), angles.cos()], 1)
        mask = nn.Transformer.generate_square_subsequent_mask(length, device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


class LanguageModeling(Objective):
    """For a network from ids to logits. Where it has fewer outputs than there are tokens, they wrap around."""

    def network(self, spec: "ModelSpec") -> nn.Module:
        return Transformer(spec.num_classes)

    def loss(self, network: nn.Module, batch: Any) -> torch.Tensor:
        lengths: torch.Tensor = batch["length"]
        return _losses(network, batch).sum() / (lengths - 1).sum().clamp(min=1)

    def predict(self, network: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return {"loss": _losses(network, batch).sum(1) / (batch["length"] - 1).clamp(min=1)}


def _losses(network: nn.Module, batch: Any) -> torch.Tensor:
    """One for each position, and 0 where no token follows."""
    tokens, lengths = batch["input_ids"], torch.as_tensor(batch["length"])
    output = network(tokens)
    logits = getattr(output, "logits", output).float()
    targets = tokens.roll(-1, 1) % logits.shape[-1]
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(tokens)
    return losses * (torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None] - 1)
