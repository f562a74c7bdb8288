#include "runtime/sample/mt19937.h"

enum { MIDDLE_WORD = 397 };

static uint32_t spread(uint32_t word) { return word ^ word >> 30; }

/* The seeding walks round the words, but for the first, which copies the last at each lap. */
static size_t step_on(uint32_t *words, size_t at) {
    if (++at < MT19937_WORDS) return at;
    words[0] = words[MT19937_WORDS - 1];
    return 1;
}

void mt19937_seed(mt19937 *t, uint64_t seed) {
    const uint32_t key[] = {(uint32_t)seed, (uint32_t)(seed >> 32)}, key_words = key[1] ? 2 : 1;
    uint32_t *w = t->words;
    w[0] = 19650218;
    for (uint32_t i = 1; i < MT19937_WORDS; i++) w[i] = 1812433253U * spread(w[i - 1]) + i;
    size_t at = 1;
    for (uint32_t i = 0; i < MT19937_WORDS; i++, at = step_on(w, at))
        w[at] = (w[at] ^ spread(w[at - 1]) * 1664525U) + key[i % key_words] + i % key_words;
    for (uint32_t i = 1; i < MT19937_WORDS; i++, at = step_on(w, at))
        w[at] = (w[at] ^ spread(w[at - 1]) * 1566083941U) - (uint32_t)at;
    w[0] = 0x80000000U;
    t->next = 0;
}

static uint32_t next_word(mt19937 *t) {
    uint32_t *w = t->words;
    const size_t at = t->next;
    t->next = (at + 1) % MT19937_WORDS;
    const uint32_t joined = (w[at] & 0x80000000U) | (w[t->next] & 0x7FFFFFFFU);
    uint32_t y = w[at] = w[(at + MIDDLE_WORD) % MT19937_WORDS] ^ joined >> 1 ^ (joined & 1 ? 0x9908B0DFU : 0);
    y ^= y >> 11;
    y ^= y << 7 & 0x9D2C5680U;
    y ^= y << 15 & 0xEFC60000U;
    return y ^ y >> 18;
}

uint32_t mt19937_below(mt19937 *t, uint32_t bound) {
    for (;;) {
        const uint32_t drawn = next_word(t) >> __builtin_clz(bound);
        if (drawn < bound) return drawn;
    }
}
