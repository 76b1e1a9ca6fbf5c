"""Transformers' Trainer, with a dataset that tokenises as it goes. It prints the samples/s from the second epoch on."""

import random
import tempfile
import time
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

DOCUMENTS, EPOCHS = 512, 4


class Documents(torch.utils.data.Dataset):
    def __init__(self) -> None:
        draw = random.Random(0)
        words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 9))) for _ in range(20_000)]
        self.texts = [" ".join(draw.choices(words, k=1500)) for _ in range(DOCUMENTS)]
        (learnt := ByteLevelBPETokenizer()).train_from_iterator(self.texts[:20], 500, show_progress=False)
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids = torch.tensor(self.tokenizer(self.texts[index], truncation=True, max_length=32)["input_ids"])
        return {"input_ids": ids, "labels": ids}


class Stopwatch(TrainerCallback):
    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        ENDS.append(time.monotonic())


ENDS: list[float] = []
model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_positions=32, n_embd=16, n_layer=1, n_head=1))
quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, use_cpu=True, num_train_epochs=EPOCHS, **quiet)
    Trainer(model, arguments, train_dataset=Documents(), callbacks=[Stopwatch()]).train()
print(DOCUMENTS * (EPOCHS - 1) / (ENDS[-1] - ENDS[0]))
