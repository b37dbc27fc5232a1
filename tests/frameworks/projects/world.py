from accelerate import Accelerator

accelerator = Accelerator()
print(f"rank {accelerator.process_index} of {accelerator.num_processes}")
accelerator.wait_for_everyone()
accelerator.end_training()
