#!/bin/sh
# Benchmark a range of commits in the current environment: nothing is built or downloaded.
# Usage: asv_bench/history.sh RANGE [options of asv run], as in HEAD~3..HEAD --bench Focal
set -eu
cd "$(dirname "$0")/.."
range=${1:?give a range of commits, such as HEAD~3..HEAD}
shift

commits=$(git rev-list --reverse --first-parent "$range")
trees=$(mktemp -d)
trap 'rm -rf "$trees"' EXIT

status=0
for commit in $commits; do
    mkdir "$trees/$commit"
    git archive "$commit" cupyloss kernels_src | tar -x -C "$trees/$commit"
    # asv hides PYTHONPATH from the benchmarks, and gives them this in its place.
    ASV_PYTHONPATH="$trees/$commit${PYTHONPATH:+:$PYTHONPATH}" \
        asv run --python=same --set-commit-hash "$commit" "$@" || status=$?
done
exit $status
