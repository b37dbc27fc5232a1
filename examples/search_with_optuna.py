"""Lets Optuna choose each run's learning rate, and gpuq run the trials.

Usage: python search_with_optuna.py TRIALS -- COMMAND
{lr} in the command is filled in, and the command prints lines like `loss 0.31`.
"""

import sys

import optuna

from gpuq_sdk import Client


def main(trials: int, command: list[str]) -> None:
    def objective(trial: optuna.Trial) -> float:
        rate = trial.suggest_float("lr", 1e-4, 1, log=True)
        (job,) = client.submit_many(
            command, workdir=".", params={"lr": [rate]}, metrics={"loss": r"loss (\S+)"}
        )
        job = client.wait(job)
        # Optuna counts a trial whose value is NaN as failed, and goes on.
        return job.metrics["loss"] if job.state == "COMPLETED" else float("nan")

    study = optuna.create_study(direction="minimize")
    with Client() as client:
        study.optimize(objective, n_trials=trials, n_jobs=2)
    print(f"best: lr={study.best_params['lr']} loss={study.best_value}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[3:])
