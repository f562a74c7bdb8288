#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/thread_pool.h"
#include "support/check.h"

enum { MOST_TASKS = 100, THREADS = 5 };

typedef struct {
    size_t runs[MOST_TASKS]; /* not atomic: parallel_for must order them */
    atomic_int busy[THREADS];
    atomic_int faults;
} ledger;

static void record(void *context, size_t index, size_t worker) {
    ledger *l = context;
    if (index >= MOST_TASKS || worker >= THREADS || l->busy[worker]++) {
        l->faults++;
        return;
    }
    l->runs[index]++;
    l->busy[worker]--;
}

static void test_every_task_runs_once(void **state) {
    (void)state;
    for (size_t threads = 1; threads <= THREADS; threads += 2) {
        gesso_error err;
        thread_pool *team;
        CHECK_OK(thread_pool_new(threads, &team, &err));
        assert_int_equal(thread_pool_size(team), threads);
        for (size_t round = 0; round < 20000; round++) {
            ledger l = {0};
            const size_t count = round % (MOST_TASKS + 1);
            parallel_for(team, count, record, &l);
            assert_int_equal(l.faults, 0);
            for (size_t i = 0; i < MOST_TASKS; i++) assert_int_equal(l.runs[i], i < count);
        }
        thread_pool_free(team);
    }
}

typedef struct {
    atomic_int arrived, finished;
} meeting;

/* Gives up after ten seconds. The workers linger, so that the caller falls asleep waiting for them. */
static void meet(void *context, size_t index, size_t worker) {
    (void)index;
    meeting *m = context;
    m->arrived++;
    for (int waits = 0; m->arrived < THREADS && waits < 10000; waits++) usleep(1000);
    if (worker) usleep(5000);
    if (m->arrived == THREADS) m->finished++;
}

static void test_sleepers_wake(void **state) {
    (void)state;
    gesso_error err;
    thread_pool *team;
    CHECK_OK(thread_pool_new(THREADS, &team, &err));
    for (int round = 0; round < 10; round++) {
        meeting m = {0};
        usleep(round * 500);
        parallel_for(team, THREADS, meet, &m);
        assert_int_equal(m.finished, THREADS);
    }
    thread_pool_free(team);
}

static void test_default_follows_affinity(void **state) {
    (void)state;
    cpu_set_t before, one;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    gesso_error err;
    thread_pool *team;
    CHECK_OK(thread_pool_new(0, &team, &err));
    assert_int_equal(sched_setaffinity(0, sizeof before, &before), 0);
    assert_int_equal(thread_pool_size(team), 1);
    thread_pool_free(team);
}

static void test_too_many_threads(void **state) {
    (void)state;
    gesso_error err;
    thread_pool *team;
    CHECK_FAILS(thread_pool_new(SIZE_MAX, &team, &err), GESSO_INVALID, "too many");
    assert_null(team);
    thread_pool_free(team);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_task_runs_once),
        cmocka_unit_test(test_sleepers_wake),
        cmocka_unit_test(test_default_follows_affinity),
        cmocka_unit_test(test_too_many_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
