"""Logs two stages to both trackers, and skips a stage that it has finished."""

import os
import sys
import time
from pathlib import Path

import mlflow
import wandb

mlflow.set_tracking_uri(sys.argv[1])
for stage in ("first", "second"):
    if Path(f"{stage}.done").exists():
        continue
    run = wandb.init(project="tests", name=stage)
    with mlflow.start_run(run_name=stage):
        mlflow.log_param("pid", os.getpid())
        mlflow.log_params({"started": time.time()})
        mlflow.log_metric("attempt", int(os.environ["GPUQ_ATTEMPT"]))
        print(f"{stage} is {run.id}")
        if stage == "second" and os.environ["GPUQ_ATTEMPT"] == "1":
            Path("progress.json").write_text("1")
            time.sleep(600)
    run.finish()
    Path(f"{stage}.done").write_text("yes")
