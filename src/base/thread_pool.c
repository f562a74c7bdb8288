/* A run ends when its tasks are done, not when every thread has checked in. So a worker that sleeps, or whose core
 * another program has taken, delays nothing unless it holds a task: the others do its share. */
#include "base/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/machine.h"
#include "base/mapping.h"
#include "base/size.h"

enum { CACHE_LINE = 64, MOST_THREADS = 1024, SPINS_PER_CLOCK = 32, READ_AHEAD_STEP = 4 * CACHE_LINE };

/* The gaps within a forward pass are microseconds, and waking a thread takes tens of them. */
static const double YIELD_AFTER_MS = 0.05, SLEEP_AFTER_MS = 0.5;

/* Where threads wait for a condition that others change with atomic operations. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_size_t sleepers;
} waiting_room;

typedef struct {
    alignas(CACHE_LINE) thread_pool *team;
    pthread_t thread;
    read_ahead ahead; /* what is left of it */
} worker;

struct thread_pool {
    /* The run. A thread reads it only while it holds a task, and so while it cannot change. */
    alignas(CACHE_LINE) atomic_size_t unclaimed;
    parallel_task *task;
    void *context;
    size_t count;
    atomic_bool closing;

    alignas(CACHE_LINE) atomic_size_t unfinished;
    alignas(CACHE_LINE) waiting_room idle, caller;
    size_t threads;
    worker *workers; /* [threads]; the first stands for the caller */
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool has_work(thread_pool *team) { return atomic_load(&team->unclaimed) || atomic_load(&team->closing); }
static bool is_finished(thread_pool *team) { return !atomic_load(&team->unfinished); }

/* A step is short, so that the thread is soon back for a task. */
static void read_some(read_ahead *a) {
    const size_t bytes = size_min(a->bytes, READ_AHEAD_STEP);
    for (size_t stream = 0; stream < a->streams; stream++)
        for (size_t line = 0; line < bytes; line += CACHE_LINE) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
            __builtin_prefetch((const void *)(a->address + stream * a->stride + line), 0, 2);
    a->address += bytes;
    a->bytes -= bytes;
}

static void wait_until(worker *self, waiting_room *room, bool (*ready)(thread_pool *)) {
    thread_pool *team = self->team;
    while (self->ahead.bytes && !ready(team)) read_some(&self->ahead);
    if (ready(team)) return;
    const double start_ms = clock_ms();
    double waited_ms = 0;
    while (waited_ms < SLEEP_AFTER_MS) {
        if (waited_ms > YIELD_AFTER_MS) sched_yield();
        for (int spin = 0; spin < SPINS_PER_CLOCK; spin++) {
            if (ready(team)) return;
            relax();
        }
        waited_ms = clock_ms() - start_ms;
    }
    pthread_mutex_lock(&room->lock);
    atomic_fetch_add(&room->sleepers, 1);
    while (!ready(team)) pthread_cond_wait(&room->changed, &room->lock);
    atomic_fetch_sub(&room->sleepers, 1);
    pthread_mutex_unlock(&room->lock);
}

/* All accesses are sequentially consistent: either a sleeper sees the change, or this sees the sleeper. */
static void wake(waiting_room *room) {
    if (!atomic_load(&room->sleepers)) return;
    pthread_mutex_lock(&room->lock);
    pthread_mutex_unlock(&room->lock);
    pthread_cond_broadcast(&room->changed);
}

static void take_tasks(thread_pool *team, size_t number) {
    size_t left = atomic_load(&team->unclaimed);
    while (left) {
        if (!atomic_compare_exchange_weak(&team->unclaimed, &left, left - 1)) continue;
        team->task(team->context, team->count - left, number);
        if (atomic_fetch_sub(&team->unfinished, 1) == 1) wake(&team->caller);
        left = atomic_load(&team->unclaimed);
    }
}

static void *serve(void *argument) {
    worker *self = argument;
    thread_pool *team = self->team;
    while (!atomic_load(&team->closing)) {
        take_tasks(team, (size_t)(self - team->workers));
        wait_until(self, &team->idle, has_work);
    }
    return NULL;
}

/* Returns 0 or an error number. Signals are for the program's own threads, so the workers block them. */
static int start_workers(thread_pool *team, size_t threads) {
    sigset_t before;
    signals_block_for_worker(&before);
    memset(team->workers, 0, threads * sizeof *team->workers);
    team->workers->team = team;
    int failure = 0;
    while (!failure && team->threads < threads) {
        worker *next = &team->workers[team->threads];
        next->team = team;
        failure = pthread_create(&next->thread, NULL, serve, next);
        if (!failure) team->threads++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

gesso_status thread_pool_new(size_t threads, thread_pool **out, gesso_error *err) {
    *out = NULL;
    if (threads > MOST_THREADS)
        return error_set(err, GESSO_INVALID, "%zu threads are too many; the most is %d", threads, MOST_THREADS);
    if (!threads) threads = machine_cores();
    thread_pool *team = aligned_alloc(alignof(thread_pool), sizeof *team);
    if (!team) return error_no_memory(err);
    *team = (thread_pool){.idle = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
                          .caller = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
                          .threads = 1,
                          .workers = aligned_alloc(alignof(worker), threads * sizeof(worker))};
    if (!team->workers || start_workers(team, threads) != 0) {
        thread_pool_free(team);
        return error_set(err, GESSO_NO_MEMORY, "cannot start %zu threads; try fewer", threads);
    }
    *out = team;
    return GESSO_OK;
}

void thread_pool_free(thread_pool *team) {
    if (!team) return;
    atomic_store(&team->closing, true);
    wake(&team->idle);
    for (size_t i = 1; i < team->threads; i++) pthread_join(team->workers[i].thread, NULL);
    free(team->workers);
    free(team);
}

size_t thread_pool_size(const thread_pool *team) { return team->threads; }

void thread_pool_read_ahead(thread_pool *team, size_t number, read_ahead what) { team->workers[number].ahead = what; }

void parallel_for(thread_pool *team, size_t count, parallel_task *task, void *context) {
    if (count <= 1 || team->threads == 1) {
        for (size_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    team->task = task;
    team->context = context;
    team->count = count;
    atomic_store_explicit(&team->unfinished, count, memory_order_relaxed);
    atomic_store(&team->unclaimed, count);
    wake(&team->idle);
    take_tasks(team, 0);
    wait_until(team->workers, &team->caller, is_finished);
}
