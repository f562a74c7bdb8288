#include "runtime/sample/random.h"

random_key random_seed(uint64_t seed) { return (random_key){(uint32_t)(seed >> 32), (uint32_t)seed}; }

random_key random_next(random_key *stream) {
    const random_key state = *stream;
    *stream = (random_key){random_word_at(state, 0, 4), random_word_at(state, 1, 4)};
    return (random_key){random_word_at(state, 2, 4), random_word_at(state, 3, 4)};
}

random_key random_step_key(uint64_t seed, size_t step) {
    return random_seed(seed ^ ((uint64_t)step + 1) * 0x9E3779B97F4A7C15U);
}

void random_integers(random_key key, size_t high, size_t count, int32_t *out) {
    for (uint32_t i = 0; i < count; i++)
        out[i] = (int32_t)(random_uniform(random_word_at(key, i, (uint32_t)count)) * (float)high);
}
