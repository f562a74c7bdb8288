/* Shuffles and samples the rows of data sets. It uses mulberry32 and Fisher-Yates, so that any tool can choose the same
 * rows.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint32_t mulberry32(uint32_t *state);
/* Fills `order` with a permutation of 0 to count - 1. */
void shuffle(size_t count, uint32_t seed, size_t *order);
/* Puts min(n, total) of the numbers below `total`, rising, at the start of `chosen` [total]. Returns how many. */
size_t pick(size_t total, size_t n, uint32_t seed, size_t *chosen);
