"""A Trainer whose best checkpoint is its first, and whose script goes on after it has trained."""

import os
import sys
import time

import torch
import transformers

config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (80, 16))]
arguments = transformers.TrainingArguments(
    "runs",
    max_steps=int(sys.argv[-1]),
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    load_best_model_at_end=True,
    metric_for_best_model="step",
    greater_is_better=False,
    use_cpu=True,
    disable_tqdm=True,
    report_to=[],
)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config),
    arguments,
    train_dataset=rows,
    eval_dataset=rows[:2],
    compute_metrics=lambda predictions: {"step": trainer.state.global_step},
)
trainer.train()
print(f"ended at step {trainer.state.global_step}")
if os.environ["GPUQ_RESUMED"] == "0":
    time.sleep(600)
