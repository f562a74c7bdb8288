/* The layout of the paged KV cache: how a page holds one KV head.
 *
 * As floats it is keys [PAGE_TOKENS / PANEL, head_dim, PANEL] and then values [head_dim / PANEL, PAGE_TOKENS, PANEL].
 * Both are panels, so attention's two matmuls use the float GEMM kernel and read memory in order. Quantized, it is
 * codes in that same order, and then float16 [keys or values, scales or biases, groups, PAGE_TOKENS]. Two 4-bit codes
 * in a byte are of one token, so threads that write different tokens share no byte. */
#pragma once

#include "base/size.h"
#include "runtime/backend/cpu/cpu.h"

/* Where dimension `dim` of a page's token lies, in values from the start of its head. */
static inline size_t key_index(size_t head_dim, size_t token, size_t dim) {
    return (token / PANEL * head_dim + dim) * PANEL + token % PANEL;
}

static inline size_t value_index(size_t head_dim, size_t token, size_t dim) {
    return PAGE_TOKENS * head_dim + (dim / PANEL * PAGE_TOKENS + token) * PANEL + dim % PANEL;
}

static inline size_t head_floats(size_t head_dim) { return PAGE_TOKENS * (head_dim + round_up(head_dim, PANEL)); }

void kv_cache_store(const cpu_backend *cpu, const attention_shape *a, const span *s, size_t position, size_t kv_head,
                    const float *key, const float *value);

typedef struct {
    const unsigned char *data;
    dtype type;
} float_head;

/* The head in the page that holds `position`, as it is stored. */
unsigned char *head_in_page(const cpu_backend *cpu, const attention_shape *a, const span *s, size_t position,
                            size_t kv_head);
/* That head as floats. A quantized head is dequantized into `scratch` [head_floats], which stays in the core's
 * cache. */
float_head head_as_floats(const cpu_backend *cpu, const attention_shape *a, const span *s, size_t position,
                          size_t kv_head, float *scratch);
