/* The cores and the memory that this process may use, on a bare machine or in a container. */
#pragma once

#include <stddef.h>

/* What the process's control groups allow, in either version of them. SIZE_MAX stands for no limit. */
typedef struct {
    size_t cores; /* the CPU quota, rounded up */
    size_t free_bytes;
} container_limits;

/* `root` is put before /proc and /sys: "" for this machine's own. */
container_limits container_limits_read(const char *root);

/* The smaller of the CPU affinity and the container's quota; at least 1. */
size_t machine_cores(void);
/* What can be taken without swapping or passing the container's limit. Cached files count as free. */
size_t machine_free_bytes(void);
/* The largest resident set so far. */
size_t machine_peak_bytes(void);
