/* Counts the host memory that a server's requests take, before they take it, against one bound.
 *
 * A ledger has the bound, and each request has an account in it. The thread that works on a request enters its account.
 * From then on buffers, arrays, JSON, templates and images are charged to it as they grow, and a charge that is denied
 * looks like a failed allocation, which all code handles. On a thread with no account every call here succeeds and does
 * nothing, so the command and the library are not counted.
 *
 * A denial is final: all later charges fail too, so that the request unwinds quickly. That is also how the work for a
 * client that has left is stopped. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct ledger ledger;
typedef struct account account;

/* ---- Ledgers. Any thread may call these ---- */

ledger *ledger_new(size_t bound); /* NULL if memory runs out */
void ledger_free(ledger *l);      /* accepts NULL; no account or holding may be open */

typedef struct {
    size_t bound, most_for_one;
    size_t used, peak;
} ledger_stats;

ledger_stats ledger_statistics(ledger *l);
/* Hands the memory that requests have freed back to the system, if there is much of it. */
void ledger_tidy(ledger *l);

/* ---- Accounts. These are for the thread that works on the request ---- */

enum { SALT_BYTES = 32 };

/* How an account is charged. The request's thread may change these between calls. */
typedef struct {
    bool (*is_wanted)(void *context); /* whether anyone still waits for the request */
    void *context;
    bool interruptible; /* call is_wanted as the work goes on, and not only during a wait for memory */
    bool exempt;        /* what the thread takes now belongs to the model, and outlives the request */
    size_t outer_held;  /* by the requests or work that this is part of, which free nothing until it ends */
    bool salted;
    uint8_t salt[SALT_BYTES]; /* requests share cached prefixes only if they have the same one, or none */
} account_terms;

typedef enum {
    DENIED_NOTHING,
    DENIED_TOO_LARGE, /* it needs more than one request may ever have */
    DENIED_FOR_NOW,   /* other requests have the memory */
    DENIED_DEADLOCK,  /* it is part of long work, and other long work holds the memory and waits for more too */
    DENIED_UNWANTED,
} denial;

account *account_open(ledger *l, account_terms terms); /* NULL if memory runs out */
void account_close(account *a);                        /* accepts NULL; its holdings stay open */
account_terms *account_terms_of(account *a);
denial account_denial(const account *a); /* accepts NULL */

/* Makes `a`, which may be NULL, this thread's account. Returns the one before. */
account *account_enter(account *a);
account *account_current(void);
ledger *account_ledger(const account *a); /* NULL for NULL */

/* Does work that has a thread of its own, such as a job or a download, in a new account that closes after it. A denial
 * replaces the work's outcome with an error that calls the work `what`: GESSO_BUSY if it is worth another try,
 * and else GESSO_INVALID. Calls may nest. With no ledger the work is not counted. */
typedef gesso_status counted_work(void *context, gesso_error *err);
gesso_status account_run(ledger *l, account_terms terms, const char *what, counted_work *work, void *context,
                         gesso_error *err);

/* ---- This thread's account ---- */

/* What a libcurl handle is charged: an allowance for its buffers, connections and TLS, which cannot be counted. */
enum { CURL_HANDLE_BYTES = 1 << 20 };

/* Charges an allocation that is about to be made. It may wait for other requests to end and free their memory. */
bool account_charge(size_t bytes);
void account_credit(size_t bytes);
/* Waits until this much is set aside for the charges to come, or most of what one request may have. Requests that would
 * crowd each other out if they grew side by side then take turns. */
bool account_expect(size_t bytes);
/* Denies the request at once if it could never have this much more. */
bool account_could_hold(size_t bytes);
/* Returns to the ledger what has been credited or set aside, so that other requests can have it. */
void account_settle(void);
/* Memory that goes to free() is not credited. After work that leaves nothing behind, rewind to the balance before it.
 */
size_t account_balance(void);
void account_rewind(size_t balance);
/* For long work that allocates little. False once the request has been denied. */
bool account_goes_on(void);
/* These go around the use of a lock, and may nest. Between them a charge never waits, since the requests that would
 * free memory may need that lock to end. */
void account_begin_locked(void);
void account_end_locked(void);

/* ---- Holdings: charges for objects that other threads grow or free. One thread at a time may use each ---- */

typedef struct {
    account *owner; /* or NULL */
    size_t bytes;
} holding;

/* Opens an empty holding in this thread's account. */
holding holding_open(void);
/* Grows the holding to at least `total` bytes. Only the account's own thread ever waits for memory. */
bool holding_grow(holding *h, size_t total);
void holding_close(holding *h);
