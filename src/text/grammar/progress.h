/* How far a rule has been read. Each kind of rule gives the members its own meaning, and all start at 0. */
#pragma once

#include <stdint.h>

#define NO_LIMIT UINT32_MAX

typedef struct {
    uint64_t bits;
    uint32_t step, count;
} progress;
