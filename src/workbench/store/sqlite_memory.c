#include "workbench/store/sqlite_memory.h"

#include <pthread.h>
#include <sqlite3.h>

#include "base/account.h"

static sqlite3_mem_methods plain;

/* Only the peak is charged, so what a failed statement frees is there for its unwinding. */
static _Thread_local struct {
    unsigned depth;
    ptrdiff_t room; /* paid for, and not in use */
    size_t charged;
} use;

/* A negative count gives bytes back. */
static bool take(ptrdiff_t bytes) {
    if (!use.depth) return true;
    const ptrdiff_t lacking = bytes > 0 && bytes > use.room ? bytes - use.room : 0;
    if (lacking && !account_charge((size_t)lacking)) return false;
    use.charged += (size_t)lacking;
    use.room += lacking - bytes;
    return true;
}

/* A block may be larger than was asked for, and all of it is given back when it is freed. */
static void *with_slack(void *memory, int bytes) {
    if (memory) use.room -= plain.xSize(memory) - bytes;
    return memory;
}

static void *allocate(int bytes) { return take(bytes) ? with_slack(plain.xMalloc(bytes), bytes) : NULL; }

static void *reallocate(void *old, int bytes) {
    return take(bytes - plain.xSize(old)) ? with_slack(plain.xRealloc(old, bytes), bytes) : NULL;
}

static void release(void *memory) {
    take(-plain.xSize(memory));
    plain.xFree(memory);
}

static void wrap_allocator(void) {
    sqlite3_config(SQLITE_CONFIG_GETMALLOC, &plain);
    sqlite3_mem_methods counted = plain;
    counted.xMalloc = allocate;
    counted.xRealloc = reallocate;
    counted.xFree = release;
    sqlite3_config(SQLITE_CONFIG_MALLOC, &counted);
    /* Its statistics take a lock of the whole process around each allocation, and a charge takes the ledger's. */
    sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
}

void sqlite_memory_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, wrap_allocator);
}

void sqlite_memory_begin(size_t prepaid) {
    if (!use.depth++) use.room = (ptrdiff_t)prepaid;
}

void sqlite_memory_end(void) {
    if (--use.depth) return;
    account_credit(use.charged);
    use.charged = 0;
}
