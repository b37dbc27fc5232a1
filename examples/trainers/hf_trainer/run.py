"""A Hugging Face Trainer script, which takes the Trainer's own arguments."""

import time

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class Narrate(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        print(f"starting at step {state.global_step}")

    def on_step_end(self, args, state, control, **kwargs):
        time.sleep(0.1)  # Stands in for a real model's step.


(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
tokens = torch.randint(100, (256, 16), generator=torch.Generator().manual_seed(0))
trainer = Trainer(
    model=GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2)),
    args=arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
    callbacks=[Narrate()],
)
trainer.train()
trainer.save_model()
trainer.save_state()
