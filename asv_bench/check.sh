#!/bin/sh
# Check the asv suite and run each operator once, in the current environment. Nothing is kept.
set -eu
cd "$(dirname "$0")/.."

# asv describes the machine in the home folder, which a check has no business changing.
HOME=$(mktemp -d)
export HOME
trap 'rm -rf "$HOME"' EXIT

asv machine --yes >/dev/null
asv check --python=same
# Each row costs a process. So this takes every operator once on the CPU, and a few rows of the rest.
rows="cpu.Operators.*'small', 'both'|cpu.Memory.*'linear_|cpu.(Layouts|Getitem).*'f16'|timeraw"
rows="$rows|gpu.*Operators.*'mse_loss'|track_first_call"
if ! asv run --python=same --quick --dry-run --show-stderr --bench "$rows" >"$HOME/log" 2>&1; then
    cat "$HOME/log"
    exit 1
fi
echo "asv: every operator ran"
