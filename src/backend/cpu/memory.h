/* Large zeroed blocks that become resident only as they are touched. Any thread may call these. */
#pragma once

#include <stddef.h>

/* 256-byte aligned; NULL when there is no room. */
void *block_new(size_t bytes);
void block_free(void *block); /* accepts NULL */
