#include "base/account.h"

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/size.h"

enum {
    GRANT_BYTES = 32 << 10,  /* the least that a thread takes from the ledger at a time, so that it seldom locks */
    WATCH_BYTES = 256 << 10, /* of charges between two looks at the client */
    BUSY_TIDY_BYTES = 16 << 20,
    IDLE_TIDY_BYTES = 1 << 20,
    WAIT_MS = 30000,
    WATCH_MS = 100,
};

struct ledger {
    size_t bound;
    pthread_mutex_t lock;
    pthread_cond_t returned;
    size_t used, peak;
    size_t stalled; /* of `used`, what waiting requests have */
    size_t kept;    /* of `stalled`, what long work keeps even if its wait fails, since it then tries again */
    size_t freed;   /* since the last trim, so malloc may still keep it resident */
};

struct account {
    ledger *ledger;
    account_terms terms;
    atomic_size_t references;
    _Atomic denial denial;
    size_t held; /* under the ledger's lock: the grant and all holdings */

    /* Only the request's thread touches these. `grant` is reserved in the ledger, and `balance` of it is in use. */
    size_t balance, grant, unwatched_bytes;
};

static _Thread_local account *current;
static _Thread_local unsigned locks_held;

/* ---- The ledger ---- */

static size_t most_for_one(const ledger *l) { return l->bound / 4 * 3; }

/* How full a request of this size may make the ledger. Large ones leave room for the usual ones, and those for the
 * smallest, so no crowd of large requests shuts a chat out. A large one may go as far as a usual one if it is
 * `pressed`. */
static size_t fill_limit(const ledger *l, size_t request_bytes, bool pressed) {
    if (request_bytes > l->bound / 64 && !pressed) return most_for_one(l);
    return request_bytes > l->bound / 512 ? l->bound / 8 * 7 : l->bound;
}

ledger *ledger_new(size_t bound) {
    ledger *l = malloc(sizeof *l);
    if (l) *l = (ledger){.bound = bound, .lock = PTHREAD_MUTEX_INITIALIZER, .returned = PTHREAD_COND_INITIALIZER};
    return l;
}

void ledger_free(ledger *l) { free(l); }

ledger_stats ledger_statistics(ledger *l) {
    pthread_mutex_lock(&l->lock);
    const ledger_stats stats = {l->bound, most_for_one(l), l->used, l->peak};
    pthread_mutex_unlock(&l->lock);
    return stats;
}

/* The caller holds the lock. This releases it first, since malloc_trim is slow. */
static void unlock_and_trim(ledger *l, bool needed) {
    if (needed) l->freed = 0;
    pthread_mutex_unlock(&l->lock);
    if (needed) malloc_trim(0);
}

void ledger_tidy(ledger *l) {
    pthread_mutex_lock(&l->lock);
    unlock_and_trim(l, l->freed >= (l->used ? BUSY_TIDY_BYTES : IDLE_TIDY_BYTES));
}

/* The caller holds the lock. To rule out deadlock, a request waits only if it would fit once every request that is not
 * waiting has ended. */
static denial wait_for_room(account *a, size_t bytes, size_t limit) {
    ledger *l = a->ledger;
    const size_t outer = a->terms.outer_held, held = outer + a->held;
    if (outer && l->kept + held + bytes > limit) return DENIED_DEADLOCK;
    if (a != current || locks_held || l->stalled + held + bytes > limit) return DENIED_FOR_NOW;
    denial outcome = DENIED_NOTHING;
    l->stalled += held;
    l->kept += outer;
    for (const double deadline_ms = clock_ms() + WAIT_MS; !outcome && l->used + bytes > limit;) {
        const struct timespec until = clock_after_ms(WATCH_MS);
        pthread_cond_clockwait(&l->returned, &l->lock, CLOCK_MONOTONIC, &until);
        if (!a->terms.is_wanted(a->terms.context)) outcome = DENIED_UNWANTED;
        if (clock_ms() > deadline_ms) outcome = DENIED_FOR_NOW;
    }
    l->stalled -= held;
    l->kept -= outer;
    return outcome;
}

static bool deny(account *a, denial why) {
    denial none = DENIED_NOTHING;
    atomic_compare_exchange_strong(&a->denial, &none, why);
    return false;
}

/* What an account may still take. The caller holds the lock. */
static size_t allowance(const account *a) {
    const size_t most = most_for_one(a->ledger);
    return most - size_min(a->terms.outer_held + a->held, most);
}

/* Under a lock it cannot wait. Nor may work wait for the request that streams its events, which ends only after it: a
 * prompt would be tried for ever, and work that is too large would be told to try again. */
static bool is_pressed(const account *a) {
    const ledger *l = a->ledger;
    return locks_held || a->terms.outer_held || l->used - a->held <= l->bound / 32;
}

static bool take(account *a, size_t bytes) {
    ledger *l = a->ledger;
    pthread_mutex_lock(&l->lock);
    denial outcome = bytes > allowance(a) ? DENIED_TOO_LARGE : DENIED_NOTHING;
    const size_t limit = fill_limit(l, a->held + bytes, is_pressed(a));
    if (!outcome && l->used + bytes > limit) outcome = wait_for_room(a, bytes, limit);
    if (!outcome) {
        a->held += bytes;
        l->used += bytes;
        l->peak = size_max(l->peak, l->used);
    }
    unlock_and_trim(l, l->freed > l->bound - l->used);
    return !outcome || deny(a, outcome);
}

static void give_back(account *a, size_t bytes) {
    ledger *l = a->ledger;
    if (!bytes) return;
    pthread_mutex_lock(&l->lock);
    a->held -= bytes;
    l->used -= bytes;
    l->freed += bytes;
    pthread_cond_broadcast(&l->returned);
    pthread_mutex_unlock(&l->lock);
}

static size_t headroom(account *a) {
    ledger *l = a->ledger;
    pthread_mutex_lock(&l->lock);
    const size_t bytes = allowance(a);
    pthread_mutex_unlock(&l->lock);
    return bytes;
}

/* ---- Accounts ---- */

account *account_open(ledger *l, account_terms terms) {
    account *a = malloc(sizeof *a);
    if (a) *a = (account){.ledger = l, .terms = terms, .references = 1};
    return a;
}

static void release(account *a) {
    if (atomic_fetch_sub(&a->references, 1) == 1) free(a);
}

void account_close(account *a) {
    if (!a) return;
    give_back(a, a->grant);
    release(a);
}

account_terms *account_terms_of(account *a) { return &a->terms; }

denial account_denial(const account *a) { return a ? a->denial : DENIED_NOTHING; }

account *account_enter(account *a) {
    account *before = current;
    current = a;
    return before;
}

account *account_current(void) { return current; }

ledger *account_ledger(const account *a) { return a ? a->ledger : NULL; }

static gesso_status explain(denial why, const ledger *l, const char *what, gesso_error *err) {
    if (why == DENIED_TOO_LARGE)
        return error_set(err, GESSO_INVALID,
                         "%s needs more than the %zu MiB of memory that a request may take; raise --request-memory",
                         what, most_for_one(l) >> 20);
    if (why == DENIED_DEADLOCK)
        return error_set(err, GESSO_INVALID,
                         "other long work has the memory that %s needs; let that end, or raise --request-memory", what);
    if (why == DENIED_UNWANTED) return error_set(err, GESSO_BUSY, "%s was stopped while it waited for memory", what);
    return error_set(err, GESSO_BUSY,
                     "other requests have the memory that %s needs; try again, or raise --request-memory", what);
}

gesso_status account_run(ledger *l, account_terms terms, const char *what, counted_work *work, void *context,
                         gesso_error *err) {
    if (!l) return work(context, err);
    account *own = account_open(l, terms);
    if (!own) return error_no_memory(err);
    account_settle();
    account *outer = account_enter(own);
    if (outer) own->terms.outer_held = outer->terms.outer_held + outer->grant;
    const gesso_status status = work(context, err);
    account_enter(outer);
    const denial why = own->denial;
    account_close(own);
    return why ? explain(why, l, what, err) : status;
}

/* ---- This thread's account ---- */

static account *charged(void) { return current && !current->terms.exempt ? current : NULL; }

bool account_goes_on(void) {
    account *a = charged();
    if (!a) return true;
    a->unwatched_bytes = 0;
    if (a->terms.interruptible && !a->terms.is_wanted(a->terms.context)) return deny(a, DENIED_UNWANTED);
    return !a->denial;
}

static bool extend_grant(account *a, size_t bytes) {
    if (!take(a, bytes)) return false;
    a->grant += bytes;
    return true;
}

bool account_charge(size_t bytes) {
    account *a = charged();
    if (!a) return true;
    if (a->denial || ((a->unwatched_bytes += bytes) >= WATCH_BYTES && !account_goes_on())) return false;
    const size_t spare = a->grant - a->balance;
    if (bytes > spare && !extend_grant(a, size_max(bytes - spare, GRANT_BYTES))) return false;
    a->balance += bytes;
    return true;
}

void account_credit(size_t bytes) {
    account *a = charged();
    if (a) a->balance -= size_min(bytes, a->balance);
}

/* `bytes` is only an estimate, so the reservation leaves room for what other waiting requests hold, or it would be
 * refused for their sake. */
bool account_expect(size_t bytes) {
    account *a = charged();
    if (!a || bytes <= a->grant - a->balance) return true;
    return !a->denial && extend_grant(a, size_min(bytes - (a->grant - a->balance), headroom(a) / 8 * 7));
}

bool account_could_hold(size_t bytes) {
    account *a = charged();
    return !a || bytes <= a->grant - a->balance + headroom(a) || deny(a, DENIED_TOO_LARGE);
}

void account_settle(void) {
    account *a = charged();
    if (!a || a->grant - a->balance <= 2 * (size_t)GRANT_BYTES) return;
    give_back(a, a->grant - a->balance - GRANT_BYTES);
    a->grant = a->balance + GRANT_BYTES;
}

size_t account_balance(void) { return current ? current->balance : 0; }

void account_rewind(size_t balance) {
    if (current) current->balance = size_min(current->balance, balance);
}

void account_begin_locked(void) { locks_held++; }

void account_end_locked(void) { locks_held--; }

/* ---- Holdings ---- */

holding holding_open(void) {
    account *a = charged();
    if (a) atomic_fetch_add(&a->references, 1);
    return (holding){a, 0};
}

bool holding_grow(holding *h, size_t total) {
    if (!h->owner || total <= h->bytes) return true;
    if (h->owner == current) account_settle();
    if (h->owner->denial || !take(h->owner, total - h->bytes)) return false;
    h->bytes = total;
    return true;
}

void holding_close(holding *h) {
    if (!h->owner) return;
    give_back(h->owner, h->bytes);
    release(h->owner);
    *h = (holding){0};
}
