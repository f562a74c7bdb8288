/* Measures the CPU's memory bandwidth, which bounds decode speed and which no system file reports. */
#include <math.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/machine.h"
#include "base/thread_pool.h"

/* The probe is read in several streams at once, as the kernels read weights. */
enum { TASK_BYTES = 2 << 20, STREAMS = 4, CACHE_LINE = 64, SMALL_PAGE = 4096, RUNS = 3 };

/* Untouched pages would all be the kernel's one page of zeros. */
static void touch_share(void *memory, size_t index, size_t worker) {
    (void)worker;
    for (size_t i = 0; i < TASK_BYTES; i += SMALL_PAGE) ((char *)memory)[index * TASK_BYTES + i] = 1;
}

/* One byte brings in its whole line. */
static void read_share(void *memory, size_t index, size_t worker) {
    (void)worker;
    const size_t length = TASK_BYTES / STREAMS;
    const volatile char *from = (char *)memory + index * TASK_BYTES;
    for (size_t i = 0; i < length; i += CACHE_LINE)
        for (size_t stream = 0; stream < STREAMS; stream++) (void)from[stream * length + i];
}

double bandwidth_measure(size_t threads) {
    thread_pool *team = NULL;
    if (machine_free_bytes() / 4 < BANDWIDTH_PROBE_BYTES || thread_pool_new(threads, &team, NULL) != GESSO_OK) return 0;
    double best = 0;
    void *memory = mmap(NULL, BANDWIDTH_PROBE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED) {
        madvise(memory, BANDWIDTH_PROBE_BYTES, MADV_HUGEPAGE);
        parallel_for(team, BANDWIDTH_PROBE_BYTES / TASK_BYTES, touch_share, memory);
        for (int run = 0; run < RUNS; run++) {
            const double start_ms = clock_ms();
            parallel_for(team, BANDWIDTH_PROBE_BYTES / TASK_BYTES, read_share, memory);
            best = fmax(best, BANDWIDTH_PROBE_BYTES / (clock_ms() - start_ms) * 1e3);
        }
        munmap(memory, BANDWIDTH_PROBE_BYTES);
    }
    thread_pool_free(team);
    return best;
}
