/* Allocating, counting and copying GPU memory. CUDA's current device is per thread, so every function sets it. */
#include <stdlib.h>

#include "base/buffer.h"
#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

/* Left free for what CUDA takes later: cuBLASLt's kernels, CUDA graphs, and rounding of allocations. */
static const size_t HEADROOM_BYTES = (size_t)768 << 20;

size_t gpu_free_bytes(backend *be) {
    size_t available = 0, total = 0;
    cudaSetDevice(gpu_of(be)->device);
    cudaMemGetInfo(&available, &total);
    return available > HEADROOM_BYTES ? available - HEADROOM_BYTES : 0;
}

/* CUDA reports only what all programs together use, so this process's share is counted here. */
size_t gpu_peak_bytes(backend *be) { return CONTEXT_BYTES + atomic_load(&gpu_of(be)->ledger->peak_bytes); }

static bool enter(memory_ledger *l, allocation entry) {
    if (!ARRAY_RESERVE(l->entries, l->capacity, l->count + 1)) return false;
    l->entries[l->count++] = entry;
    l->held_bytes += entry.bytes;
    atomic_store(&l->peak_bytes, size_max(atomic_load(&l->peak_bytes), l->held_bytes));
    return true;
}

void *gpu_allocate(backend *be, size_t bytes) {
    const gpu *c = gpu_of(be);
    void *memory = NULL;
    cudaSetDevice(c->device);
    const size_t granule = bytes < 1 << 20 ? 512 : 2 << 20;
    if (cudaMalloc(&memory, size_max(bytes, 1)) == cudaSuccess &&
        cudaMemsetAsync(memory, 0, bytes, c->queue.stream) == cudaSuccess &&
        enter(c->ledger, (allocation){memory, round_up(bytes, granule)}))
        return memory;
    cudaGetLastError();
    cudaFree(memory);
    return NULL;
}

void gpu_release(backend *be, void *memory) {
    memory_ledger *l = gpu_of(be)->ledger;
    for (size_t i = l->count; memory && i--;) {
        if (l->entries[i].memory != memory) continue;
        l->held_bytes -= l->entries[i].bytes;
        l->entries[i] = l->entries[--l->count];
        break;
    }
    cudaSetDevice(gpu_of(be)->device);
    cudaFree(memory);
}

gesso_status gpu_copy(backend *be, void *to, const void *from, size_t bytes, gesso_error *err) {
    const gpu *c = gpu_of(be);
    cudaSetDevice(c->device);
    TRY(gpu_status(c, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, c->queue.stream), "copying", err));
    return gpu_status(c, cudaStreamSynchronize(c->queue.stream), "copying", err);
}
