#include "backend/cpu/memory.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/size.h"

enum { ALIGNMENT = 256, HUGE_PAGE = 2 << 20 };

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
