/* The cores and the memory that this process may use, on a bare machine or in a container. */
#pragma once

#include <stddef.h>

/* What the process's cgroups allow, in v1 or v2. SIZE_MAX stands for no limit. */
typedef struct {
    size_t cores; /* the CPU quota, rounded up */
    size_t total_bytes, free_bytes;
} container_limits;

/* `root` is put before /proc and /sys: "" for this machine's own. */
container_limits container_limits_read(const char *root);

/* The smaller of the CPU affinity and the container's quota; at least 1. */
size_t machine_cores(void);
/* The CPU's model name, or else its architecture. */
void machine_cpu_name(char *out, size_t capacity);
/* The smaller of the installed memory and the container's limit. */
size_t machine_total_bytes(void);
/* What can be taken without swapping or passing the container's limit. Cached files count as free. */
size_t machine_free_bytes(void);
/* The largest resident set so far. */
size_t machine_peak_bytes(void);

enum { BANDWIDTH_PROBE_BYTES = 256 << 20 }; /* more than most caches hold */

/* The CPU's memory bandwidth in bytes a second, or 0 if there is no room to measure. It takes 256 MiB for a moment. 0
 * threads is every core. */
double bandwidth_measure(size_t threads);
