/* For LD_PRELOAD: fails the allocation at the $FAILING_SITE-th site, counted from 1, and then says so on standard
 * error. A site is the first or the second allocation with a call stack: a loop's second turn has something to clean
 * up. With $FAILING_FROM, counting starts once a file of that name exists. */
#include <errno.h>
#include <execinfo.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t each);
void *__libc_realloc(void *memory, size_t bytes);

enum { FRAMES = 6, SLOTS = 1 << 16 };

static _Atomic uint64_t seen[SLOTS];
static atomic_long visits[SLOTS], sites_left;
static const char *signal_file;

__attribute__((constructor)) static void start(void) {
    void *frame;
    backtrace(&frame, 1); /* its first call loads a library */
    signal_file = getenv("FAILING_FROM");
    const char *site = getenv("FAILING_SITE");
    sites_left = site ? strtol(site, NULL, 10) : 0;
}

static bool is_new_site(void) {
    void *frames[FRAMES];
    uint64_t hash = 1;
    for (int i = backtrace(frames, FRAMES); i--;) hash = (hash ^ (uintptr_t)frames[i]) * 0x9E3779B97F4A7C15U | 1;
    /* Each stack keeps a slot of its own. Addresses differ from run to run, so collisions would too. */
    for (size_t slot = hash >> 48;; slot = (slot + 1) % SLOTS) {
        uint64_t owner = 0;
        if (atomic_compare_exchange_strong(&seen[slot], &owner, hash) || owner == hash) return visits[slot]++ < 2;
    }
}

static bool fails(void) {
    static const char report[] = "an allocation was failed\n";
    const int reason = errno;
    const bool now = sites_left > 0 && (!signal_file || !access(signal_file, F_OK)) && is_new_site() && !--sites_left;
    if (now && write(STDERR_FILENO, report, sizeof report - 1) < 0) abort();
    errno = now ? ENOMEM : reason;
    return now;
}

#pragma GCC visibility push(default)
void *malloc(size_t size) { return fails() ? NULL : __libc_malloc(size); }
void *calloc(size_t nmemb, size_t size) { return fails() ? NULL : __libc_calloc(nmemb, size); }
void *realloc(void *ptr, size_t size) { return fails() ? NULL : __libc_realloc(ptr, size); }
#pragma GCC visibility pop
