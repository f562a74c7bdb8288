#include "runtime/sample/shuffle.h"

#include <stdlib.h>

#include "base/size.h"

uint32_t mulberry32(uint32_t *state) {
    const uint32_t s = *state += 0x6D2B79F5;
    uint32_t t = (s ^ (s >> 15)) * (s | 1);
    t ^= t + (t ^ (t >> 7)) * (t | 61);
    return t ^ (t >> 14);
}

void shuffle(size_t count, uint32_t seed, size_t *order) {
    for (size_t i = 0; i < count; i++) order[i] = i;
    for (size_t left = count; left > 1; left--) {
        const size_t other = (size_t)((uint64_t)mulberry32(&seed) * left >> 32), last = order[left - 1];
        order[left - 1] = order[other];
        order[other] = last;
    }
}

static int rising(const void *left, const void *right) {
    const size_t a = *(const size_t *)left, b = *(const size_t *)right;
    return (a > b) - (a < b);
}

size_t pick(size_t total, size_t n, uint32_t seed, size_t *chosen) {
    shuffle(total, seed, chosen);
    n = size_min(n, total);
    qsort(chosen, n, sizeof *chosen, rising);
    return n;
}
