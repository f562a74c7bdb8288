/* A thread pool for parallel-for loops, as in OpenMP. One thread at a time may call pool_run. */
#pragma once

#include "base/error.h"

typedef struct pool pool;

/* `worker` is below pool_threads, and no two tasks run at once with the same one. */
typedef void pool_task(void *context, size_t index, size_t worker);

/* `threads` counts the caller of pool_run; 0 takes the cores that this process may use. */
gesso_status pool_new(size_t threads, pool **out, gesso_error *err);
void pool_free(pool *team);
size_t pool_threads(const pool *team);
/* Runs tasks 0 to count - 1 and returns when all are done. */
void pool_run(pool *team, size_t count, pool_task *task, void *context);
