# Installs gpuq under the user's home, and starts gpuq-worker with this script's arguments.
# All of it is in functions until the last line, so a download that is cut off runs nothing.

# SETTINGS

fail() {
    echo "error: $*" >&2
    exit 1
}

# For a fault that another try would meet again. A rented machine tells its pool, which gives it up.
give_up() {
    [ -n "${GPUQ_RENTED:-}" ] || fail "$@"
    echo "error: $*" >&2
    printf 'Authorization: Bearer %s\n' "$GPUQ_JOIN" |
        from_cluster -H @- --max-time 30 -o /dev/null --data-raw "error: $*" "$url/failure"
    exit 3
}

check_machine() {
    [ "$(uname -s)" = Linux ] || give_up "a gpuq node must run Linux, and this is $(uname -s)"
    case $(uname -m) in
        x86_64) machine=x86_64 base=$base_x86_64 code=$code_x86_64 ;;
        aarch64 | arm64) machine=aarch64 base=$base_aarch64 code=$code_aarch64 ;;
        *) give_up "gpuq has builds for x86_64 and aarch64, and this machine is $(uname -m)" ;;
    esac
    found=$(getconf GNU_LIBC_VERSION 2> /dev/null) || found="another C library"
    case $found in
        "glibc 2."*) minor=${found#glibc 2.} ;;
        *) minor=0 ;;
    esac
    [ "${minor%%.*}" -ge "${glibc#2.}" ] ||
        give_up "gpuq needs glibc $glibc or later, as in Ubuntu 20.04, and this machine has $found"
    for tool in tar gzip; do
        command -v $tool > /dev/null || give_up "$tool is missing; install it, and run the line again"
    done
    [ -n "${GPUQ_JOIN:-}" ] || fail "GPUQ_JOIN is not set; paste the whole line"
}

# Takes the kind of archive and the name of its folder. The folder appears whole or not at all.
unpack() {
    [ -d "$releases/$2" ] && return
    # The header comes from stdin, so that ps does not show the token.
    status=$(printf 'Authorization: Bearer %s\n' "$GPUQ_JOIN" |
        from_cluster -H @- --speed-limit 1 --speed-time 900 -w '%{http_code}' \
            -o "$scratch/archive" "$url/$machine/$1") ||
        fail "gpuq could not be downloaded from $url into $releases; curl says why above"
    [ "$status" = 200 ] ||
        fail "the coordinator answered $status: $(sed 's/.*"message": "\(.*\)"}}/\1/' "$scratch/archive")"
    tar -xzmf "$scratch/archive" --no-same-owner -C "$scratch" ||
        fail "gpuq could not be unpacked in $releases; it needs 600 MB there"
    [ -d "$scratch/$2" ] || fail "the coordinator has just been upgraded; run the line again"
    sync -f "$scratch" 2> /dev/null
    mv -T "$scratch/$2" "$releases/$2" 2> /dev/null || [ -d "$releases/$2" ] ||
        fail "cannot write in $releases"
}

main() {
    check_machine
    export HOME="${HOME:-$(getent passwd "$(id -u)" | cut -d: -f6)}"
    home=${GPUQ_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/gpuq}
    releases=$home/releases
    scratch=$(umask 077 && mkdir -p "$releases" && mktemp -d "$releases/.unpack-XXXXXX") ||
        give_up "cannot write in $home; set GPUQ_HOME to a folder of your own"
    trap 'rm -rf "$scratch"' EXIT
    trap 'exit 130' HUP INT TERM
    [ -d "$releases/$base" ] ||
        echo "gpuq: downloading about 135 MB; the cluster's first node also waits for the build" >&2
    unpack base "$base"
    unpack code "$code"
    "$releases/$code/bin/python" -I -c '' ||
        give_up "programs in $releases do not run; set GPUQ_HOME to a folder that allows them"
    ln -sfn "releases/$code/bin" "$home/bin"
    "$releases/$code/bin/gpuq-worker" --detach "$@" 2> "$scratch/said"
    status=$?
    [ $status = 0 ] || [ -z "${GPUQ_RENTED:-}" ] || give_up "$(tail -n 20 "$scratch/said" | sed 's/^error: //')"
    cat "$scratch/said" >&2
    return $status
}

main "$@"
