#!/usr/bin/env bash
# Runs a job through gRPC and the server's reflection. Needs ADDRESS, such as 127.0.0.1:7440,
# TOKEN, and the cluster's CA certificate in ca.crt.
set -euo pipefail
call() { grpcurl -cacert ca.crt -H "authorization: Bearer $TOKEN" -d "$2" "$ADDRESS" "gpuq.v1.JobService/$1"; }
field() { sed -n "s/^ *\"$1\": \"\([^\"]*\)\".*/\1/p"; }

id=$(call SubmitJob '{"spec": {
    "command": ["sh", "-c", "wc -w < input/dataset | tee output/count"],
    "inputs": [{"name": "dataset"}]
}}' | field id)

# In JSON, bytes are base64.
words=$(echo 'one two three' | base64)
call SendInput "{\"job_id\": $id, \"name\": \"dataset\", \"data\": \"$words\"}" > /dev/null
call ReadLog "{\"job_id\": $id, \"follow\": true}" | field data | base64 -d
call WatchJob "{\"job_id\": $id}" | field state | tail -n 1
mkdir -p results
call ReceiveOutput "{\"job_id\": $id, \"path\": \"count\"}" | field data | base64 -d > results/count
