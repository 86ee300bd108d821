#!/bin/sh
# Check the asv suite and run each row once, in the current environment. Nothing is kept.
set -eu
cd "$(dirname "$0")/.."

# asv describes the machine in the home folder, which a check has no business changing.
HOME=$(mktemp -d)
export HOME
trap 'rm -rf "$HOME"' EXIT

asv machine --yes >/dev/null
asv check --python=same
if ! asv run --python=same --quick --dry-run --show-stderr >"$HOME/log" 2>&1; then
    cat "$HOME/log"
    exit 1
fi
echo "asv: every row ran or was skipped"
