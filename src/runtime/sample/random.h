/* The counter-based RNG keys that a request's draws use, split as in MLX and JAX. */
#pragma once

#include <stddef.h>

#include "runtime/sample/threefry.h"

/* The state of a freshly seeded stream. */
random_key random_seed(uint64_t seed);
/* Splits off the key for the stream's next draw, whatever that draw's size or kind. */
random_key random_next(random_key *stream);
/* The key of an autoregressive step, which depends on nothing but the seed and the step's number. */
random_key random_step_key(uint64_t seed, size_t step);
/* `count` integers, uniform in [0, high). */
void random_integers(random_key key, size_t high, size_t count, int32_t *out);
