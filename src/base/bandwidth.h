/* How fast this machine's cores read memory, which no system file says. */
#pragma once

#include <stddef.h>

/* Bytes a second, or 0 if there is no room to measure. It takes 256 MiB for a moment. 0 threads is every core. */
double bandwidth_measure(size_t threads);
