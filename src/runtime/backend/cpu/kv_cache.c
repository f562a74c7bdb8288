#include "runtime/backend/cpu/kv_cache.h"

#include <math.h>

#include "base/float16.h"
#include "runtime/checkpoint/affine.h"

static dtype float_type(const cpu_backend *cpu) { return cpu->exact ? DTYPE_F32 : DTYPE_F16; }

static size_t code_bytes(const attention_shape *a) { return head_floats(a->head_dim) * a->cache_bits / 8; }

/* How many scales a head's keys have in a page. The keys' biases, and the values' scales and biases, are as many. */
static size_t factor_count(const attention_shape *a) { return a->head_dim / a->cache_group * PAGE_TOKENS; }

static size_t head_bytes(const cpu_backend *cpu, const attention_shape *a, bool quantized) {
    return quantized ? code_bytes(a) + 4 * factor_count(a) * sizeof(f16)
                     : head_floats(a->head_dim) * dtype_bytes(float_type(cpu));
}

size_t cpu_page_bytes(const backend *be, const attention_shape *shape) {
    return shape->kv_heads * head_bytes((const cpu_backend *)be, shape, shape->cache_bits > 0);
}

unsigned char *head_in_page(const cpu_backend *cpu, const attention_shape *a, const span *s, size_t position,
                            size_t kv_head) {
    unsigned char *page = s->pages[a->cache_kind][position / PAGE_TOKENS];
    return page + offset_in_page(a, position) + kv_head * head_bytes(cpu, a, page_is_quantized(a, position));
}

/* ---- Writing ---- */

/* `factors` is the token's place among the scales. */
static void quantize_token(const attention_shape *a, const float *x, uint8_t *codes, f16 *factors) {
    for (size_t first = 0; first < a->head_dim; first += a->cache_group, factors += PAGE_TOKENS) {
        const affine_factors f = affine_quantize(x + first, a->cache_group, a->cache_bits, codes + first);
        float poison = 0; /* a NaN has no code, so it is carried in the scale */
        for (size_t i = 0; i < a->cache_group; i++) poison += 0 * x[first + i];
        factors[0] = f32_to_f16(f.scale + poison);
        factors[factor_count(a)] = f32_to_f16(f.bias);
    }
}

static void store_codes(const attention_shape *a, unsigned char *head, size_t token, const float *key,
                        const float *value) {
    const size_t dim = a->head_dim;
    uint8_t keys[HEAD_DIM_MAX] = {0}, values[HEAD_DIM_MAX] = {0};
    f16 *factors = (f16 *)(head + code_bytes(a)) + token;
    quantize_token(a, key, keys, factors);
    quantize_token(a, value, values, factors + 2 * factor_count(a));
    if (a->cache_bits == 8) {
        for (size_t i = 0; i < dim; i++) head[key_index(dim, token, i)] = keys[i];
        for (size_t i = 0; i < dim; i += PANEL) memcpy(head + value_index(dim, token, i), values + i, PANEL);
        return;
    }
    for (size_t i = 0; i < dim; i += 2) head[key_index(dim / 2, token, i / 2)] = (uint8_t)(keys[i] | keys[i + 1] << 4);
    for (size_t i = 0; i < dim; i += PANEL)
        for (size_t j = 0; j < PANEL / 2; j++)
            head[value_index(dim, token, i) / 2 + j] = (uint8_t)(values[i + j] | values[i + j + PANEL / 2] << 4);
}

void kv_cache_store(const cpu_backend *cpu, const attention_shape *a, const span *s, size_t position, size_t kv_head,
                    const float *key, const float *value) {
    const size_t dim = a->head_dim, token = position % PAGE_TOKENS;
    void *head = head_in_page(cpu, a, s, position, kv_head);
    if (page_is_quantized(a, position)) {
        store_codes(a, head, token, key, value);
    } else if (cpu->exact) {
        float *to = head;
        for (size_t i = 0; i < dim; i++) to[key_index(dim, token, i)] = key[i];
        for (size_t i = 0; i < dim; i++) to[value_index(dim, token, i)] = value[i];
    } else {
        const row_kernels *kernels = cpu->kernels->rows;
        uint16_t *to = head, halves[HEAD_DIM_MAX];
        kernels->narrow(key, dim, halves);
        for (size_t i = 0; i < dim; i++) to[key_index(dim, token, i)] = halves[i];
        for (size_t i = 0; i < dim; i += PANEL)
            kernels->narrow(value + i, size_min(PANEL, dim - i), to + value_index(dim, token, i));
    }
}

/* ---- Reading ---- */

float_head head_as_floats(const cpu_backend *cpu, const attention_shape *a, const span *s, size_t position,
                          size_t kv_head, float *scratch) {
    const unsigned char *head = head_in_page(cpu, a, s, position, kv_head);
    if (!page_is_quantized(a, position)) return (float_head){head, float_type(cpu)};
    const row_kernels *kernels = cpu->kernels->rows;
    const size_t dim = a->head_dim, count = factor_count(a), bits = a->cache_bits;
    const f16 *factors = (const f16 *)(head + code_bytes(a));
    for (size_t token = 0; token < PAGE_TOKENS; token += PANEL)
        for (size_t i = 0; i < dim; i += a->cache_group) {
            const size_t at = key_index(dim, token, i);
            const f16 *scales = factors + i / a->cache_group * PAGE_TOKENS + token;
            kernels->expand_keys(&(code_lines){head + at * bits / 8, bits, a->cache_group, scales, scales + count},
                                 scratch + at);
        }
    for (size_t i = 0; i < dim; i += PANEL) {
        const size_t at = value_index(dim, 0, i);
        const f16 *scales = factors + 2 * count + i / a->cache_group * PAGE_TOKENS;
        kernels->expand_values(&(code_lines){head + at * bits / 8, bits, PAGE_TOKENS, scales, scales + count},
                               scratch + at);
    }
    return (float_head){(const unsigned char *)scratch, DTYPE_F32};
}
