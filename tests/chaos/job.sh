# A checkpointing job that writes down what it sees.
# Arguments: the history folder, its steps, and the step in whose save its first attempts die.
# The length of a.pt and b.pt is 100 plus its attempt's number, so that a record in etcd shows who
# wrote them. table.pt never changes, and is large enough for the node's cache to keep.
history=$1 steps=$2 fatal_step=$3
((GPUQ_ATTEMPT > 2)) && fatal_step=0
table() { yes "the table of job $GPUQ_JOB_ID" | head -c 2000000; }
say() { echo "$EPOCHREALTIME $GPUQ_JOB_ID $GPUQ_ATTEMPT $GPUQ_WORKER $*" >> "$history/jobs"; }

if read -r last < "$history/$GPUQ_WORKER.pid" && [ -e "/proc/$last/cwd" ]; then
    grep -qz "GPUQ_WORKER=$GPUQ_WORKER" "/proc/$last/environ" && say overlap "$last"
fi 2> /dev/null
echo $$ > "$history/$GPUQ_WORKER.pid"

step=0
if [ "$GPUQ_RESUMED" = 1 ]; then
    read -r step _ < output/a.pt
    say resumed $(cat output/a.pt output/b.pt) $(cat output/a.pt output/b.pt | wc -c)
    table | cmp -s - output/table.pt || say altered
else
    say fresh
fi
exec 9> "$GPUQ_SAVE_LOCK"
while ((step++ < steps)); do
    flock 9
    ((step > 1)) || table > output/table.pt
    for file in a b; do
        printf "%-$((99 + GPUQ_ATTEMPT))s\n" "$step $GPUQ_JOB_ID $GPUQ_ATTEMPT" > "output/$file.pt"
        sleep 0.02
        if ((step == fatal_step)); then
            say died
            ((GPUQ_JOB_ID % 2)) && kill -9 $$
            exit 1
        fi
    done
    flock -u 9
    echo "step $step"
    sleep 0.7
done
say finished
