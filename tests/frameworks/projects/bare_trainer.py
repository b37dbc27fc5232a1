"""A Trainer that never saves, with dropout and shuffling."""

import hashlib

import pace
import torch
import transformers


class Narrate(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print(f"step {state.global_step} done")
        pace.step(state.global_step, state.max_steps)


transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2)
model = transformers.GPT2LMHeadModel(config)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (200, 16))]
arguments = transformers.TrainingArguments(
    "runs", num_train_epochs=6, save_strategy="no", use_cpu=True, disable_tqdm=True, report_to=[]
)
transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Narrate()]).train()
weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
print("weights", hashlib.sha256(weights).hexdigest())
