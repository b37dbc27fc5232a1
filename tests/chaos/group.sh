# A job on two nodes, in which rank 0 saves a.pt and rank 1 saves b.pt.
# Arguments: the history folder, and its steps.
# a.pt has 100 + STEP bytes and b.pt has 1000 * STEP, so that a record in etcd shows both steps.
history=$1 steps=$2 rank=$GPUQ_NODE_RANK
say() { echo "$EPOCHREALTIME $GPUQ_JOB_ID $GPUQ_ATTEMPT $GPUQ_WORKER $*" >> "$history/jobs"; }
barrier() {
    local name=$history/barriers/$GPUQ_JOB_ID.$GPUQ_ATTEMPT.$step.$1
    : > "$name.$rank"
    until [ -e "$name.$((1 - rank))" ]; do sleep 0.03; done
}

mkdir -p "$history/barriers"
step=0
if [ "$GPUQ_RESUMED" = 1 ]; then
    read -r step _ < output/a.pt
    say rejoined $(cat output/a.pt output/b.pt)
else
    say fresh
fi
files=(a b)
exec 9> "$GPUQ_SAVE_LOCK"
while ((step++ < steps)); do
    ((rank)) || flock 9
    barrier before
    printf "%-$((rank ? 1000 * step - 1 : 99 + step))s\n" "$step $GPUQ_JOB_ID" > "output/${files[rank]}.pt"
    barrier after
    flock -u 9
    sleep 0.7
done
say finished
