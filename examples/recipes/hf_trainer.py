"""Hugging Face Trainer: point output_dir at output/, and resume from the last checkpoint, if any."""

import os
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

STEPS = int(os.environ.get("STEPS", 200))


class Narrate(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        print(f"starting at step {state.global_step}")

    def on_step_end(self, args, state, control, **kwargs):
        time.sleep(0.05)  # Stands in for a real model's step.


tokens = torch.randint(100, (256, 16), generator=torch.Generator().manual_seed(0))
trainer = Trainer(
    model=GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2)),
    args=TrainingArguments("output", max_steps=STEPS, save_steps=25, save_total_limit=2),
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
    callbacks=[Narrate()],
)
# Not resume_from_checkpoint=True, which raises on a first run.
trainer.train(resume_from_checkpoint=get_last_checkpoint("output"))
trainer.save_model("output/final")
