/* Measures what this machine could do at best, to hold the CPU backend's figures against. Prints one JSON object.
 *
 *     cpu_ceilings [THREADS]
 *
 * Memory is read in huge pages, in the best of several numbers of streams, with and without prefetching. Arithmetic is
 * AVX2's, on registers alone, with a multiply-add counted as two operations. Each figure is the best of many runs of
 * about a millisecond, but for the sustained bandwidth. That is the mean over 5 GB, as a token of a large model reads,
 * and on a machine that shares its memory with others it is well below the best moment's. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/size.h"
#include "base/thread_pool.h"
#include "runtime/backend/cpu/memory.h"

enum { RUNS = 40, READ_BYTES = 1 << 27, LINE = 64, MOST_STREAMS = 6, REPEATS = 500000 };
enum { LEAST_MEMORY_BYTES = 1 << 30, CACHES_OF_MEMORY = 16 };
enum { NEAR_BYTES = 1024, FAR_BYTES = 4096 };

typedef struct {
    const unsigned char *memory;
    size_t bytes, threads, streams, run;
    bool prefetches;
    double best_mean; /* of any call of best_per_second so far */
} experiment;

static double best_per_second(thread_pool *team, parallel_task *task, experiment *e, double work) {
    const double first_ms = clock_ms();
    double best = 0;
    for (e->run = 0; e->run < RUNS; e->run++) {
        const double start_ms = clock_ms();
        parallel_for(team, e->threads, task, e);
        const double rate = work / (clock_ms() - start_ms) * 1e3;
        if (rate > best) best = rate;
    }
    e->best_mean = fmax(e->best_mean, RUNS * work / (clock_ms() - first_ms) * 1e3);
    return best;
}

/* One byte brings in its whole line. Runs take turns among parts of the memory, so that none is still in a cache. */
static void read_share(void *context, size_t index, size_t worker) {
    (void)worker;
    const experiment *e = context;
    const size_t share = READ_BYTES / e->threads, length = share / e->streams / LINE * LINE - LINE;
    const volatile unsigned char *from = e->memory + e->run * READ_BYTES % e->bytes + index * share;
    for (size_t i = 0; i < length; i += LINE)
        for (size_t stream = 0; stream < e->streams; stream++) {
            const volatile unsigned char *line = from + stream * length + i;
            (void)*line;
            if (!e->prefetches) continue;
            __builtin_prefetch((const void *)(line + NEAR_BYTES));
            __builtin_prefetch((const void *)(line + FAR_BYTES), 0, 2);
        }
}

static double best_bandwidth(thread_pool *team, experiment *e) {
    double best = 0;
    for (e->streams = 1; e->streams <= MOST_STREAMS; e->streams++)
        best = fmax(best, best_per_second(team, read_share, e, READ_BYTES * 1e-9));
    return best;
}

#ifdef __x86_64__
/* Ten independent chains of `step`, in which \r is a chain's register. */
#define ARITHMETIC(name, step)                                                                                         \
    static void name(void *context, size_t index, size_t worker) {                                                     \
        (void)context, (void)index, (void)worker;                                                                      \
        __asm__ volatile("vzeroall");                                                                                  \
        for (size_t i = 0; i < REPEATS; i++) __asm__ volatile(".irp r,0,1,2,3,4,5,6,7,8,9\n" step "\n.endr");          \
        __asm__ volatile("vzeroupper");                                                                                \
    }
ARITHMETIC(multiply_floats, "vfmadd231ps %ymm14, %ymm15, %ymm\\r")
ARITHMETIC(multiply_shorts, "vpmaddwd %ymm14, %ymm15, %ymm13; vpaddd %ymm13, %ymm\\r, %ymm\\r")
ARITHMETIC(multiply_bytes, "vpmaddubsw %ymm14, %ymm15, %ymm13; vpaddw %ymm13, %ymm\\r, %ymm\\r")

static void print_arithmetic(thread_pool *team, experiment *e) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    const double per_lane = 2e-9 * 10 * REPEATS * (double)e->threads;
    printf(", \"avx2_float32_gops\": %.0f", best_per_second(team, multiply_floats, e, 8 * per_lane));
    printf(", \"avx2_int16_gops\": %.0f", best_per_second(team, multiply_shorts, e, 16 * per_lane));
    printf(", \"avx2_int8_gops\": %.0f", best_per_second(team, multiply_bytes, e, 32 * per_lane));
}
#else
static void print_arithmetic(thread_pool *team, experiment *e) { (void)team, (void)e; }
#endif

int main(int argc, char **argv) {
    gesso_error err = {.message = "out of memory"};
    thread_pool *team = NULL;
    /* A cache keeps a share of even a longer cycle of reads, and a server's last level has hundreds of megabytes. */
    const long cache_bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
    const size_t wanted = size_max(LEAST_MEMORY_BYTES, cache_bytes > 0 ? CACHES_OF_MEMORY * (size_t)cache_bytes : 0);
    const size_t bytes = size_min(div_up(wanted, READ_BYTES), RUNS) * READ_BYTES;
    unsigned char *memory = block_new(bytes + FAR_BYTES);
    if (!memory || thread_pool_new(argc > 1 ? strtoul(argv[1], NULL, 10) : 0, &team, &err) != GESSO_OK) {
        fprintf(stderr, "%s\n", err.message);
        block_free(memory);
        return EXIT_FAILURE;
    }
    memset(memory, 1, bytes);
    experiment e = {.memory = memory, .bytes = bytes, .threads = thread_pool_size(team)};
    const double plain = best_bandwidth(team, &e);
    e.prefetches = true;
    printf("{\"threads\": %zu, \"read_gb_per_s\": %.1f, \"without_prefetching\": %.1f", e.threads,
           fmax(plain, best_bandwidth(team, &e)), plain);
    printf(", \"sustained_gb_per_s\": %.1f", e.best_mean);
    print_arithmetic(team, &e);
    puts("}");
    thread_pool_free(team);
    block_free(memory);
    return EXIT_SUCCESS;
}
