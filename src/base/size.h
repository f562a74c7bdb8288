/* Arithmetic on sizes. A number from a file or a request goes through the checked forms once, where it enters. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline bool size_mul(size_t a, size_t b, size_t *product) { return !__builtin_mul_overflow(a, b, product); }
static inline bool size_add(size_t a, size_t b, size_t *sum) { return !__builtin_add_overflow(a, b, sum); }
static inline size_t size_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t size_max(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t div_up(size_t n, size_t step) { return (n + step - 1) / step; }
static inline size_t round_up(size_t n, size_t step) { return div_up(n, step) * step; }
