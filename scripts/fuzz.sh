#!/usr/bin/env bash
# Usage: fuzz.sh BUILD SECONDS [TARGET...]
# Runs each libFuzzer target for that long, one on each core. Corpora, logs and findings stay in BUILD/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."
export build=$1 seconds=$2
shift 2
[ $# -gt 0 ] || set -- tests/fuzz/seeds/*

fuzz() {
    local name=${1##*/}
    local work=$build/fuzz/$name
    local longest=4096
    [ "$name" != gguf ] || longest=16384 # its seeds are whole models
    mkdir -p "$work/corpus"
    if "$build/tests/fuzz_$name" "$work/corpus" "tests/fuzz/seeds/$name" -max_total_time="$seconds" -max_len="$longest" \
        -timeout=60 -len_control=0 -artifact_prefix="$work/" >"$work/log" 2>&1; then
        echo "$name: $(tail -n 1 "$work/log")"
    else
        echo "$name FAILED: see $work/log" && false
    fi
}
export -f fuzz
printf '%s\0' "$@" | xargs -0 -n 1 -P "$(nproc)" bash -c 'fuzz "$0"'
