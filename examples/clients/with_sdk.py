"""Runs a job through the Python SDK. It uses the saved login, or GPUQ_JOIN."""

from pathlib import Path

from gpuq_sdk import Client

Path("words.txt").write_text("one two three\n")

with Client() as client:
    count = ["sh", "-c", "wc -w < input/dataset | tee output/count"]
    job = client.submit(count, name="count", dataset="words.txt")
    for part in client.logs(job, follow=True):
        print(part.data.decode(errors="replace"), end="")
    print(client.wait(job).state)
    client.fetch(job, "results", force=True)
