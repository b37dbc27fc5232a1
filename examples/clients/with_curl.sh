#!/usr/bin/env bash
# Runs a job through HTTP. Needs URL, such as http://127.0.0.1:7442, and TOKEN.
# For an https URL, also set CURL_CA_BUNDLE to the cluster's CA certificate.
set -euo pipefail
call() { curl --silent --show-error --fail-with-body -H "Authorization: Bearer $TOKEN" "$@"; }
trap 'cat job.json >&2' ERR  # The body of an error says what to do.

echo 'wc -w < input/dataset | tee output/count' > count.sh
echo 'one two three' > words.txt

job=$URL$(call "$URL/jobs" -F script=@count.sh -F 'options={"dataset": true}' \
    --output job.json --write-out '%header{location}')
call "$job/upload" -T words.txt --output job.json
call "$job/logs?follow"
call "$job" | grep -o '"state": "[A-Z_]*"'
mkdir -p results
call "$job/artifact" | tar -xz -C results
