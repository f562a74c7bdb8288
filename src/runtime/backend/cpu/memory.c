#include "runtime/backend/cpu/memory.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/size.h"

enum { ALIGNMENT = 256, CACHE_LINE = 64, HUGE_PAGE = 2 << 20, SLAB_BYTES = 64 << 20 };

/* calloc maps large blocks afresh without touching them, which aligned_alloc and memset would. The address to free is
 * kept just before the block. */
void *block_new(size_t bytes) {
    size_t padded;
    unsigned char *memory = size_add(bytes, ALIGNMENT, &padded) ? calloc(1, padded) : NULL;
    if (!memory) return NULL;
    unsigned char *block = memory + (ALIGNMENT - (uintptr_t)memory % ALIGNMENT);
    memcpy(block - sizeof memory, (const void *)&memory, sizeof memory);
    /* Decoding reads every weight once a token, and with small pages would miss the TLB every 4 KB. */
    const size_t skip = round_up((uintptr_t)block, HUGE_PAGE) - (uintptr_t)block;
    if (bytes >= skip + HUGE_PAGE) madvise(block + skip, (bytes - skip) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return block;
}

void block_free(void *block) {
    if (!block) return;
    void *memory;
    memcpy((void *)&memory, (unsigned char *)block - sizeof memory, sizeof memory);
    free(memory);
}

/* The header of one of an arena's blocks. Each allocation follows a cache line that points back to the header. */
typedef struct slab {
    size_t bytes, used;
    size_t holders; /* a reference count: the allocations, and the arena while this is its current slab */
} slab;

static void slab_drop(slab *s) {
    if (s && !--s->holders) block_free(s);
}

void *arena_take(arena *a, size_t bytes) {
    if (bytes > SIZE_MAX / 2) return NULL;
    const size_t needed = CACHE_LINE + round_up(bytes, CACHE_LINE);
    slab *s = a->current;
    if (!s || s->bytes - s->used < needed) {
        const bool alone = needed > SLAB_BYTES / 4; /* so that little of a shared slab goes unused */
        const size_t size = alone ? CACHE_LINE + needed : SLAB_BYTES;
        s = block_new(size);
        if (!s) return NULL;
        *s = (slab){.bytes = size, .used = CACHE_LINE, .holders = !alone};
        if (!alone) {
            slab_drop(a->current);
            a->current = s;
        }
    }
    unsigned char *line = (unsigned char *)s + s->used;
    *(slab **)line = s;
    s->used += needed;
    s->holders++;
    return line + CACHE_LINE;
}

void arena_give_back(void *memory) {
    if (memory) slab_drop(*(slab **)((unsigned char *)memory - CACHE_LINE));
}

void arena_close(arena *a) {
    slab_drop(a->current);
    a->current = NULL;
}
