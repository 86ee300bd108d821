#!/bin/sh
# Check the asv suite and run its cases once, in the current environment. Nothing is kept.
set -eu
cd "$(dirname "$0")/.."

# asv describes the machine in the home folder, which a check has no business changing.
HOME=$(mktemp -d)
export HOME
trap 'rm -rf "$HOME"' EXIT

asv machine --yes >/dev/null
asv check --python=same
# Each figure costs a process, and one of a case's figures shows that the case runs.
if ! asv run --python=same --quick --dry-run --show-stderr \
    --bench 'time_call|timeraw|cpu.Getitem|track_gpu_time|track_first_call' >"$HOME/log" 2>&1; then
    cat "$HOME/log"
    exit 1
fi
echo "asv: every case ran or was skipped"
