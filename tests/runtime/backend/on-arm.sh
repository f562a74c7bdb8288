#!/bin/sh
# Usage: tests/runtime/backend/on-arm.sh [BUILD]
# Cross-compiles the CPU backend for 64-bit Arm and runs its kernel tests under qemu-user.
# On Debian it needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
set -eu
cd "$(dirname "$0")/../../.."
build=${1:-build/arm}
mkdir -p "$build"

compile() {
    aarch64-linux-gnu-gcc -std=c11 -O2 -Wall -Wextra -Wpedantic -Wshadow -Werror -D_GNU_SOURCE \
        -ffunction-sections -Iinclude -Isrc -Itests "$@"
}
emulate() { qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "$@"; }

compile -r -o "$build/backend.o" src/runtime/backend/*.c src/runtime/backend/cpu/*.c src/runtime/backend/cpu/*/*.c \
    src/base/account.c src/base/buffer.c src/base/error.c src/base/file.c src/base/machine.c src/base/mapping.c \
    src/base/thread_pool.c src/runtime/checkpoint/affine.c src/runtime/checkpoint/tensor.c \
    src/runtime/checkpoint/gguf_blocks.c src/runtime/checkpoint/gptq.c src/runtime/checkpoint/weight.c \
    tests/support/reference.c tests/support/rig.c
for source in tests/runtime/backend/test_*.c; do
    # The cmocka programs run no CPU kernel, and a bare cross compiler lacks their library.
    ! grep -q cmocka "$source" || continue
    name=$(basename "$source" .c)
    # Dropping unused functions drops their calls into libraries that a bare cross compiler lacks.
    compile -Wl,--gc-sections -o "$build/$name" "$source" "$build/backend.o" -lm
    printf '%-17s' "$name"
    emulate cortex-a76 "$build/$name" neon
done
# This older core has no dot products, so the same program must fall back to the portable kernels.
emulate cortex-a53 "$build/test_linear" cpu "rows=67"
