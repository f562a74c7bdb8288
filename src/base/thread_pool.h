/* A thread pool for parallel-for loops, as in OpenMP. One thread at a time may call parallel_for. */
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef struct thread_pool thread_pool;

/* `worker` is below thread_pool_size, and no two tasks run at once with the same one. */
typedef void parallel_task(void *context, size_t index, size_t worker);

/* `threads` counts the caller of parallel_for; 0 takes the cores that this process may use. */
gesso_status thread_pool_new(size_t threads, thread_pool **out, gesso_error *err);
void thread_pool_free(thread_pool *team);
size_t thread_pool_size(const thread_pool *team);
/* Runs tasks 0 to count - 1 and returns when all are done. */
void parallel_for(thread_pool *team, size_t count, parallel_task *task, void *context);

/* Some runs of memory, `stride` bytes apart. They need not be mapped. */
typedef struct {
    uintptr_t address;
    size_t bytes, streams, stride;
} read_ahead;

/* Has a task's own worker prefetch these into its L2 cache whenever it would wait, in place of any earlier ones. */
void thread_pool_read_ahead(thread_pool *team, size_t number, read_ahead what);
