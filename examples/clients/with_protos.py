"""Runs a job with nothing of gpuq but its contracts, as a client in any language would.

pip install grpcio-tools
python -m grpc_tools.protoc -I PROTOS --python_out=. --grpc_python_out=. PROTOS/gpuq/v1/*.proto
gpuqctl token create --role user --name service --json > login.json
PYTHONPATH=. python with_protos.py
"""

import json
import uuid
from pathlib import Path

import grpc
from gpuq.v1 import job_pb2
from gpuq.v1 import job_service_pb2 as api
from gpuq.v1.job_service_pb2_grpc import JobServiceStub

login = json.loads(Path("login.json").read_text())
credentials = grpc.composite_channel_credentials(
    grpc.ssl_channel_credentials(login["ca"].encode()),
    grpc.access_token_call_credentials(login["token"]),
)

with grpc.secure_channel(login["addresses"][0], credentials) as channel:
    jobs = JobServiceStub(channel)
    spec = job_pb2.JobSpec(
        script={"name": "count.sh", "content": b"wc -w < input/dataset | tee output/count"},
        inputs=[{"name": "dataset"}],
    )
    # With a request id, the call can be repeated after UNAVAILABLE and still makes one job.
    (job,) = jobs.SubmitJob(api.SubmitJobRequest(spec=spec, request_id=uuid.uuid4().hex)).jobs
    parts = [b"one two ", b"three\n"]
    jobs.SendInput(api.SendInputRequest(job_id=job.id, name="dataset", data=p) for p in parts)

    for part in jobs.ReadLog(api.ReadLogRequest(job_id=job.id, follow=True)):
        print(part.data.decode(errors="replace"), end="")
    print(job_pb2.JobState.Name(jobs.GetJob(api.GetJobRequest(job_id=job.id)).job.state))

    Path("results").mkdir(exist_ok=True)
    with Path("results/count").open("wb") as file:
        for part in jobs.ReceiveOutput(api.ReceiveOutputRequest(job_id=job.id, path="count")):
            file.write(part.data)
