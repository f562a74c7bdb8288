/* Experts that stay in host memory. After a layer's router, the GPU posts its choices to a mailbox, and waits. A host
 * thread answers for each expert: it is resident, or it is to be streamed over the link, or the CPU will compute it
 * meanwhile (runtime/backend/expert_cache.h). So a pass is still one CUDA graph, which can be queued ahead.
 *
 * That thread never calls CUDA: another thread may hold the driver's lock while it waits for the GPU. */
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/machine.h"
#include "base/mapping.h"
#include "base/size.h"
#include "runtime/backend/adapters.h"
#include "runtime/backend/cuda/cpu_experts.h"
#include "runtime/backend/cuda/gpu.h"
#include "runtime/backend/expert_cache.h"

enum { PROBE_BYTES = 32 << 20, PROBES = 4, HUGE_PAGE_BYTES = 2 << 20 };

/* Pinned host memory. */
typedef struct {
    char *host, *device; /* its address for each */
    size_t bytes;
} pinned_memory;

struct host_matrix {
    pinned_memory memory;
    size_t expert_bytes;
    expert_cache cache; /* the layer's is gate_up's */
};

struct host_experts {
    expert_schedule *schedule;
    expert_mailbox *mailbox;
    device_bf16 *x, *y;
    cpu_experts *cpu;
    double link_rate; /* in bytes a second, as is the next */
    /* The CPU's, where each row counts its expert's bytes. Single tokens are bound by memory, and canvases by
     * arithmetic, so each has its own. */
    double cpu_rates[2];
    atomic_size_t uses[EXPERT_PATHS];

    pthread_t thread;
    bool thread_started;
    sem_t wake;
    atomic_bool closing;
};

static host_matrix *on_host(const matrix *m) { return ((const gpu_matrix *)m->packed)->host; }

/* ---- Pinned memory, and the link ---- */

/* Huge pages, which cudaMallocHost does not ask for, spare both the CPU and the IOMMU their TLB misses. */
static cudaError_t pin(pinned_memory *p, size_t bytes) {
    p->bytes = round_up(bytes, HUGE_PAGE_BYTES);
    void *memory = mmap(NULL, p->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return cudaErrorMemoryAllocation;
    p->host = memory;
    madvise(memory, p->bytes, MADV_HUGEPAGE);
    madvise(memory, p->bytes, MADV_DONTFORK); /* a fork would copy pinned pages at once */
    const cudaError_t result = cudaHostRegister(memory, p->bytes, cudaHostRegisterMapped);
    return result != cudaSuccess ? result : cudaHostGetDevicePointer((void **)&p->device, memory, 0);
}

static void unpin(const pinned_memory *p) {
    if (p->device) cudaHostUnregister(p->host);
    if (p->host) munmap(p->host, p->bytes);
}

double gpu_link_rate(backend *be) {
    cuda_queue q = gpu_of(be)->queue;
    pinned_memory from = {0};
    char *to = gpu_allocate(be, PROBE_BYTES);
    double best_ms = INFINITY;
    queue_note(&q, pin(&from, PROBE_BYTES));
    for (size_t i = 0; to && q.fault == cudaSuccess && i < PROBES; i++) {
        const double start_ms = clock_ms();
        launch_stream_bytes(&q, to, from.device, PROBE_BYTES);
        queue_note(&q, cudaStreamSynchronize(q.stream));
        best_ms = fmin(best_ms, clock_ms() - start_ms);
    }
    unpin(&from);
    gpu_release(be, to);
    cudaGetLastError();
    return q.fault == cudaSuccess ? PROBE_BYTES * 1e3 / best_ms : 0;
}

/* ---- The host's thread ---- */

static expert_weights weights_on_host(const matrix *m, size_t expert, size_t host_slot) {
    const host_matrix *w = on_host(m);
    return (expert_weights){w->memory.host + host_slot * w->expert_bytes,
                            m->bias ? m->bias->host + expert * m->rows : NULL};
}

static void compute_on_cpu(host_experts *h, const expert_cache *cache, const expert_order *orders) {
    const expert_mailbox *box = h->mailbox;
    expert_task tasks[EXPERTS_MAX];
    int pairs[CPU_PAIRS_MAX], *next[EXPERTS_MAX], *unused = pairs;
    size_t count = 0;
    for (size_t e = 0; e < cache->experts; e++) {
        next[e] = orders[e].path == EXPERT_ON_CPU ? unused : NULL;
        if (!next[e]) continue;
        const size_t slot = orders[e].from - cache->resident;
        tasks[count++] = (expert_task){weights_on_host(box->gate_up, e, slot), weights_on_host(box->down, e, slot),
                                       unused, (size_t)box->rows[e]};
        unused += box->rows[e];
    }
    for (int pair = 0; pair < box->cpu_rows * box->per_row; pair++)
        if (next[box->chosen[pair]]) *next[box->chosen[pair]]++ = pair;
    cpu_experts_run(h->cpu, &(cpu_experts_job){on_gpu(box->gate_up), on_gpu(box->down), tasks, count,
                                               (size_t)box->per_row, h->x, box->weights, h->y});
}

/* The CPU's rate is measured as it works, so it follows the machine's load. One stall moves it little. While the CPU
 * is passed over its rate creeps up, so that it gets another try. */
static void answer(host_experts *h, uint32_t turn) {
    expert_mailbox *box = h->mailbox;
    expert_cache *cache = &on_host(box->gate_up)->cache;
    const double bytes = (double)(on_host(box->gate_up)->expert_bytes + on_host(box->down)->expert_bytes);
    const bool cpu_may_help = box->cpu_rows > 0;
    double *cpu_rate = &h->cpu_rates[(size_t)box->cpu_rows * box->per_row > cache->experts];
    expert_order orders[EXPERTS_MAX];
    expert_cache_order(cache, box->rows, (expert_costs){1 / h->link_rate, cpu_may_help ? 1 / *cpu_rate : INFINITY},
                       orders);
    size_t uses[EXPERT_PATHS] = {0}, cpu_rows = 0;
    for (size_t e = 0; e < cache->experts; e++) {
        uses[orders[e].path] += box->rows[e] > 0;
        cpu_rows += orders[e].path == EXPERT_ON_CPU ? (size_t)box->rows[e] : 0;
    }
    /* From here on the GPU may overwrite the request, unless it has to wait for the CPU. */
    for (size_t e = 0, experts = cache->experts; e < experts; e++) {
        const order_word order = {{orders[e].path, orders[e].from, orders[e].to, turn % 256}};
        __atomic_store_n(&box->orders[e].word, order.word, __ATOMIC_RELEASE);
    }
    for (size_t path = 0; path < EXPERT_PATHS; path++) atomic_fetch_add(&h->uses[path], uses[path]);
    if (!cpu_rows && cpu_may_help && uses[EXPERT_STREAMED]) *cpu_rate *= 1.001;
    if (!cpu_rows) return;
    const double start_ms = clock_ms();
    compute_on_cpu(h, cache, orders);
    __atomic_store_n(&box->computed_turn, turn, __ATOMIC_RELEASE);
    const double expected_ms = 1e3 * bytes * (double)cpu_rows / *cpu_rate;
    *cpu_rate /= 1 + (fmin((clock_ms() - start_ms) / expected_ms, 3) - 1) / 16;
}

/* Polls while passes run. Between them it sleeps, but only for a part of the time that it has been idle: a long prefill
 * has long gaps, and the GPU cannot wake it. */
static void *serve_gpu(void *context) {
    enum { POLL_MS = 20, SLEEP_MS_MAX = 1000 };
    host_experts *h = context;
    double busy_ms = clock_ms();
    for (uint32_t turn = 1; !atomic_load(&h->closing);) {
        if (__atomic_load_n(&h->mailbox->turn, __ATOMIC_ACQUIRE) == turn) {
            answer(h, turn++);
            busy_ms = clock_ms();
        }
        const double idle_ms = clock_ms() - busy_ms;
        if (idle_ms > 0.2) sched_yield();
        if (idle_ms < POLL_MS) continue;
        const struct timespec until = clock_after_ms((long)fmin(idle_ms / 16, SLEEP_MS_MAX));
        if (sem_clockwait(&h->wake, CLOCK_MONOTONIC, &until) != 0) continue;
        while (sem_trywait(&h->wake) == 0) continue;
        busy_ms = clock_ms();
    }
    return NULL;
}

/* ---- Opening and closing ---- */

gesso_status host_experts_open(gpu *c, gesso_error *err) {
    host_experts *h = c->host_experts = calloc(1, sizeof *h);
    if (!h) return error_no_memory(err);
    sem_init(&h->wake, 0, 0);
    const size_t row_bytes = c->limits.hidden * sizeof(device_bf16);
    TRY(gpu_status(c, cudaMallocHost((void **)&h->mailbox, sizeof *h->mailbox), "pinning memory", err));
    TRY(gpu_status(c, cudaMallocHost((void **)&h->x, CPU_ROWS_MAX * row_bytes), "pinning memory", err));
    TRY(gpu_status(c, cudaMallocHost((void **)&h->y, CPU_PAIRS_MAX * row_bytes), "pinning memory", err));
    *h->mailbox = (expert_mailbox){0};
    if (!(h->schedule = gpu_allocate(&c->base, sizeof *h->schedule)) || !(h->link_rate = gpu_link_rate(&c->base)))
        return error_set(err, GESSO_NO_MEMORY, "%s cannot stream experts from host memory", c->base.name);
    h->cpu_rates[0] = h->cpu_rates[1] = 2 * h->link_rate;
    /* The engine's thread keeps one core busy while it waits for the GPU. */
    const size_t spare_cores = size_max(machine_cores() - 1, 1);
    TRY(cpu_experts_new(&c->limits, c->threads ? size_min(c->threads, spare_cores) : spare_cores, &h->cpu, err));
    sigset_t before;
    signals_block_for_worker(&before);
    h->thread_started = pthread_create(&h->thread, NULL, serve_gpu, h) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return h->thread_started ? GESSO_OK : error_set(err, GESSO_NO_MEMORY, "cannot start the experts' thread");
}

void host_experts_close(gpu *c) {
    host_experts *h = c->host_experts;
    if (!h) return;
    cudaStreamSynchronize(c->queue.stream); /* a pass that was queued ahead still needs its answers */
    atomic_store(&h->closing, true);
    sem_post(&h->wake);
    if (h->thread_started) pthread_join(h->thread, NULL);
    sem_destroy(&h->wake);
    cpu_experts_free(h->cpu);
    gpu_release(&c->base, h->schedule);
    cudaFreeHost(h->mailbox);
    cudaFreeHost(h->x);
    cudaFreeHost(h->y);
    free(h);
}

/* ---- Loading ---- */

gesso_status host_matrix_begin(gpu *c, gpu_matrix *m, size_t expert_bytes, gesso_error *err) {
    const size_t experts = (size_t)m->w.count, resident = experts - c->limits.host_experts;
    host_matrix *w = m->host = calloc(1, sizeof *w);
    if (!w) return error_no_memory(err);
    w->expert_bytes = expert_bytes;
    expert_cache_init(&w->cache, experts, resident);
    TRY(gpu_status(c, pin(&w->memory, (experts - resident) * expert_bytes), "pinning host memory for experts", err));

    char *addresses[EXPERTS_MAX], **table = c->host_experts->schedule->addresses[!m->w.gate];
    for (size_t e = 0; e < experts; e++)
        addresses[e] =
            e < resident ? m->w.data + e * expert_bytes : c->scratch.streamed + (e - resident) * expert_bytes;
    m->w.experts = table;
    queue_note(&c->queue, cudaMemsetAsync(c->scratch.streamed, 0, c->limits.host_layer_bytes, c->queue.stream));
    return gpu_copy(&c->base, (void *)table, (const void *)addresses, experts * sizeof *addresses, err);
}

gesso_status host_matrix_end(gpu *c, const gpu_matrix *m, gesso_error *err) {
    return gpu_copy(&c->base, m->host->memory.host, c->scratch.streamed, c->limits.host_experts * m->host->expert_bytes,
                    err);
}

void host_matrix_free(host_matrix *w) {
    if (w) unpin(&w->memory);
    free(w);
}

/* ---- Running ---- */

void host_experts_wake(gpu *c) {
    if (c->host_experts) sem_post(&c->host_experts->wake);
}

void host_experts_count(gpu *c) {
    for (size_t path = 0; c->host_experts && path < EXPERT_PATHS; path++)
        c->base.expert_uses[path] = atomic_load(&c->host_experts->uses[path]);
}

static expert_memory memory_of(const matrix *m, char *streamed) {
    return (expert_memory){on_gpu(m)->data, on_host(m)->memory.device, streamed, on_host(m)->expert_bytes};
}

/* The CPU rounds otherwise than the GPU, and its share depends on timing, so deterministic mode only streams. */
static bool cpu_may_help(const gpu *c, const moe_op *op) {
    return !c->deterministic && op->rows <= CPU_ROWS_MAX && op->rows * op->per_row <= CPU_PAIRS_MAX &&
           cpu_experts_take(on_gpu(op->gate_up)) && cpu_experts_take(on_gpu(op->down)) &&
           !batch_adapts(c->work, op->gate_up) && !batch_adapts(c->work, op->down);
}

static expert_link_job link_job(const gpu *c, const moe_op *op, routing route) {
    const host_experts *h = c->host_experts;
    const size_t gate_up_bytes = c->limits.host_experts * on_host(op->gate_up)->expert_bytes;
    return (expert_link_job){.gate_up = op->gate_up,
                             .down = op->down,
                             .memory = {memory_of(op->gate_up, c->scratch.streamed),
                                        memory_of(op->down, c->scratch.streamed + gate_up_bytes)},
                             .resident = route.experts - (int)c->limits.host_experts,
                             .route = route,
                             .rows = (int)op->rows,
                             .hidden = (int)op->down->rows,
                             .cpu_may_help = cpu_may_help(c, op),
                             .x = op->x,
                             .y = op->y,
                             .schedule = h->schedule,
                             .mailbox = h->mailbox,
                             .host_x = h->x,
                             .host_y = h->y};
}

void host_experts_fetch(gpu *c, const moe_op *op, routing route) {
    if (!c->host_experts) return;
    const expert_link_job job = link_job(c, op, route);
    launch_ask_for_experts(&c->queue, &job);
    launch_stream_experts(&c->queue, &job);
}

void host_experts_collect(gpu *c, const moe_op *op, routing route) {
    if (!c->host_experts) return;
    const expert_link_job job = link_job(c, op, route);
    if (job.cpu_may_help) launch_collect_experts(&c->queue, &job);
}
