/* Measures the CPU's memory bandwidth, which bounds decode speed and which no system file reports. */
#pragma once

#include <stddef.h>

enum { BANDWIDTH_PROBE_BYTES = 256 << 20 }; /* more than most caches hold */

/* Bytes a second, or 0 if there is no room to measure. It takes 256 MiB for a moment. 0 threads is every core. */
double bandwidth_measure(size_t threads);
