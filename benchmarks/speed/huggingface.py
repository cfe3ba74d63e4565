"""The constraints in Hugging Face's Trainer, on a GPT-2 of two blocks and width 256."""

import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.speed.cases import WORDS
from benchmarks.speed.constraints import added
from benchmarks.speed.harness import Contenders, Row
from lipreg import LipschitzProjection
from lipreg.huggingface import adapt

STEPS = 30


def train(*callbacks: Any) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, n_embd=256, n_layer=2, n_head=4))
    texts: Any = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(WORDS, (16 * STEPS, 64))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=16,
            max_steps=STEPS,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            use_cpu=torch.get_default_device().type == "cpu",
        )
        trainer = Trainer(model, arguments, train_dataset=texts, callbacks=[adapt(each) for each in callbacks])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def contenders() -> Contenders:
    return {"plain": train, "relative l2": lambda: train(LipschitzProjection(1.0, 2, relative=True))}


def rows() -> Iterator[Row]:
    yield Row("Hugging Face's Trainer", f"GPT-2 of width 256, {STEPS} steps", contenders, (added("relative l2"),), 2)
