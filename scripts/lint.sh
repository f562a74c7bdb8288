#!/usr/bin/env bash
# Usage: lint.sh format PYTHON, or lint.sh check PYTHON BUILD
# A check goes on after a failure, so that one run reports everything.
set -uo pipefail
mode=$1 python=$2
cd "$(dirname "$0")/.." || exit

sources() { git ls-files -z --cached --others --exclude-standard -- "$@"; }
deno() { (python=$(realpath --no-symlinks "$(command -v "$python")") && cd web && DENO_NO_UPDATE_CHECK=1 "$python" -m deno "$@" --quiet); }
c_and_cuda() { sources '*.c' '*.h' '*.cu' '*.cuh'; }

if [ "$mode" = format ]; then
    c_and_cuda | xargs -0 clang-format -i
    deno fmt
    "$python" -m ruff check --quiet --fix-only && "$python" -m ruff format --quiet
    exit
fi

build=$3
failed=()
c_and_cuda | xargs -0 clang-format --dry-run --Werror || failed+=(clang-format)
"$python" -m ruff check --quiet || failed+=("ruff check")
"$python" -m ruff format --quiet --diff || failed+=("ruff format")
sources '*.py' ':!tests' | xargs -0 "$python" -m mypy || failed+=(mypy)
deno fmt --check || failed+=("deno fmt")
deno lint || failed+=("deno lint")
deno check app.js || failed+=("the page's types")
"$python" scripts/check_includes.py || failed+=("the order of includes")
tidied=('*.c')
if ! grep -q src/runtime/backend/cuda/ "$build/compile_commands.json"; then
    echo "clang-tidy skips src/runtime/backend/cuda: this build has no CUDA" >&2
    tidied+=(':!src/runtime/backend/cuda')
fi
# Headers are checked through the files that include them. Its count of warnings in system headers is noise.
sources "${tidied[@]}" | xargs -0 -n 4 -P "$(nproc)" clang-tidy --quiet -p "$build" 2>&1 | sed '/ warnings\? generated\.$/d' ||
    failed+=(clang-tidy)

for check in "${failed[@]}"; do echo "lint failed: $check" >&2; done
[ ${#failed[@]} = 0 ]
