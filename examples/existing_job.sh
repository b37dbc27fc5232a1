#!/usr/bin/env bash
# A job that has always written to results/. Its next attempt finds those files, and skips what is done.
set -euo pipefail
mkdir -p results

for shard in 1 2 3 4; do
    [ -e "results/$shard.done" ] && continue
    # The lock keeps a checkpoint from falling between the two files.
    flock "$GPUQ_SAVE_LOCK" sh -c "seq $shard 4 1000 > results/$shard.txt; touch results/$shard.done"
    echo "finished shard $shard"
    sleep 1
done
