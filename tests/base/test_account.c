#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/folder.h"
#include "support/check.h"
#include "support/scratch.h"
#include "workbench/chats/chats.h"

enum { MIB = 1 << 20, BOUND = 64 * MIB }; /* one request may have 48 MiB */

typedef struct work {
    size_t bytes;
    struct work *inner;
} work;

/* So that a charge which would wait is denied instead. */
static bool is_wanted(void *context) {
    (void)context;
    return false;
}

static gesso_status charge(void *context, gesso_error *err);

static gesso_status run(ledger *l, work *w, gesso_error *err) {
    return account_run(l, (account_terms){.is_wanted = is_wanted}, "the work", charge, w, err);
}

static gesso_status charge(void *context, gesso_error *err) {
    const work *w = context;
    if (!account_charge(w->bytes)) return error_no_memory(err);
    return w->inner ? run(account_ledger(account_current()), w->inner, err) : GESSO_OK;
}

static void test_nested_work_shares_what_one_request_may_have(void **state) {
    (void)state;
    gesso_error err;
    ledger *l = ledger_new(BOUND);
    CHECK_OK(run(l, &(work){46 * MIB, &(work){.bytes = 2 * MIB}}, &err));
    CHECK_FAILS(run(l, &(work){48 * MIB, &(work){.bytes = 1}}, &err), GESSO_INVALID, "more than the 48 MiB");
    assert_int_equal(ledger_statistics(l).used, 0);
    ledger_free(l);
}

/* The follower stands for the request that streams the work's events, and ends only after it. */
static void test_work_does_not_wait_for_its_follower(void **state) {
    (void)state;
    gesso_error err;
    ledger *l = ledger_new(BOUND);
    account *follower = account_open(l, (account_terms){0});
    account_enter(follower);
    assert_true(account_charge(MIB));
    account_enter(NULL);
    CHECK_OK(run(l, &(work){46 * MIB, &(work){.bytes = 2 * MIB}}, &err));
    CHECK_OK(run(l, &(work){.bytes = 48 * MIB}, &err));
    account_close(follower);
    ledger_free(l);
}

/* ---- Waits ---- */

/* Work on a second thread, which is known to be waiting for memory once it has been asked whether it is wanted. */
typedef struct {
    ledger *ledger;
    size_t outer_held;
    counted_work *work;
    void *context;
    sem_t asked;
    pthread_t thread;
    gesso_status status;
} waiter;

static bool note_wait(void *context) { return sem_post(&((waiter *)context)->asked) == 0; }

static void *run_waiter(void *context) {
    waiter *w = context;
    const account_terms terms = {.is_wanted = note_wait, .context = w, .outer_held = w->outer_held};
    w->status = account_run(w->ledger, terms, "the waiter", w->work, w->context, NULL);
    sem_post(&w->asked); /* in case it never waited */
    return NULL;
}

static void start_waiter(waiter *w) {
    sem_init(&w->asked, 0, 0);
    assert_int_equal(pthread_create(&w->thread, NULL, run_waiter, w), 0);
    sem_wait(&w->asked);
}

static account *hold(ledger *l, size_t bytes) {
    account *a = account_open(l, (account_terms){.is_wanted = is_wanted});
    account_enter(a);
    assert_true(account_charge(bytes));
    account_enter(NULL);
    return a;
}

/* Each holds 24 MiB and needs 12 more for a prompt, but prompts may fill the ledger only to 56. */
static void test_one_of_two_works_that_wait_for_each_other_ends(void **state) {
    (void)state;
    gesso_error err;
    ledger *l = ledger_new(BOUND);
    account *first = hold(l, 24 * MIB), *second = hold(l, 24 * MIB);
    work prompt = {.bytes = 12 * MIB};
    waiter w = {.ledger = l, .outer_held = 24 * MIB, .work = charge, .context = &prompt};
    start_waiter(&w);
    account_enter(second);
    CHECK_FAILS(run(l, &prompt, &err), GESSO_INVALID, "other long work has the memory");
    account_enter(NULL);
    account_close(second);
    pthread_join(w.thread, NULL);
    assert_int_equal(w.status, GESSO_OK);
    account_close(first);
    ledger_free(l);
}

typedef struct {
    store *store;
    chat_change change;
} saving;

static gesso_status save(void *context, gesso_error *err) {
    const saving *s = context;
    return chats_change(s->store, s->change, err);
}

static json_t *message_of(size_t bytes) {
    char *text = memset(malloc(bytes), 'a', bytes);
    json_t *message = json_pack("{ss ss%}", "role", "assistant", "content", text, bytes);
    free(text);
    return message;
}

/* The crowd leaves 9 MiB, of which the last 8 are for small requests. Takes the change's message. */
static void check_saved_once_a_crowd_has_left(store *chats, chat_change change, size_t bytes) {
    gesso_error err;
    json_t *row = NULL;
    ledger *l = ledger_new(BOUND);
    account *crowd[55];
    for (size_t i = 0; i < COUNT(crowd); i++) crowd[i] = hold(l, MIB);
    waiter w = {.ledger = l, .work = save, .context = &(saving){chats, change}};
    start_waiter(&w);
    for (size_t i = 0; i < COUNT(crowd); i++) account_close(crowd[i]);
    pthread_join(w.thread, NULL);
    assert_int_equal(w.status, GESSO_OK);
    CHECK_OK(
        store_query_row(chats, SQL_PLAIN("SELECT length(text) AS bytes FROM messages WHERE NOT hidden"), &row, &err));
    assert_int_equal(json_number(row, "bytes"), bytes);
    json_decref(row);
    json_decref(change.message);
    ledger_free(l);
}

/* The second message is small, but hiding the first rewrites its row. */
static void test_a_message_is_saved_once_a_crowd_has_left(void **state) {
    enum { LARGE = 2 * MIB, SMALL = 10 };
    gesso_error err;
    char path[PATH_MAX];
    store *chats = NULL;
    CHECK_OK(store_open(scratch_file(path, state, "chats.db", NULL, 0), &chats, &err));
    check_saved_once_a_crowd_has_left(chats, (chat_change){.id = "chat", .create = true, .message = message_of(LARGE)},
                                      LARGE);
    check_saved_once_a_crowd_has_left(
        chats, (chat_change){.id = "chat", .message = message_of(SMALL), .replace_from = 1, .rewritten_bytes = LARGE},
        SMALL);
    store_close(chats);
}

/* ---- What is charged ---- */

static void test_a_folders_names_are_charged_while_they_are_held(void **state) {
    (void)state;
    gesso_error err;
    ledger *l = ledger_new(BOUND);
    account *a = account_open(l, (account_terms){0});
    account_enter(a);
    name_list list = {0};
    CHECK_OK(folder_list("/", &list, &err));
    size_t bytes = list.capacity * sizeof *list.names;
    for (size_t i = 0; i < list.count; i++) bytes += strlen(list.names[i]) + 1;
    assert_true(list.count > 0);
    assert_int_equal(account_balance(), bytes);
    name_list_free(&list);
    assert_int_equal(account_balance(), 0);
    account_enter(NULL);
    account_close(a);
    ledger_free(l);
}

/* No account would otherwise see these values, which never leave SQLite. */
static gesso_status write_and_hold_too_much(store *s, void *context, gesso_error *err) {
    (void)context;
    TRY(store_execute(s, SQL_PLAIN("CREATE TABLE filler AS SELECT randomblob(4 << 20)"), NULL, err));
    assert_in_range(account_balance(), 4 * MIB, 16 * MIB);
    return store_execute(s, SQL_PLAIN("SELECT length(randomblob(50 << 20))"), NULL, err);
}

static gesso_status transact(void *s, gesso_error *err) {
    const gesso_status status = store_transaction(s, write_and_hold_too_much, NULL, err);
    assert_int_equal(account_balance(), 0);
    return status;
}

static void test_what_sqlite_holds_is_charged_and_a_denial_rolls_back(void **state) {
    gesso_error err;
    char path[PATH_MAX];
    store *s = NULL;
    CHECK_OK(store_open(scratch_file(path, state, "large.db", NULL, 0), &s, &err));
    ledger *l = ledger_new(BOUND);
    CHECK_FAILS(account_run(l, (account_terms){0}, "the work", transact, s, &err), GESSO_INVALID, "than the 48 MiB");
    CHECK_OK(store_execute(s, SQL_PLAIN("CREATE TABLE filler (x)"), NULL, &err));
    store_close(s);
    ledger_free(l);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_nested_work_shares_what_one_request_may_have),
        cmocka_unit_test(test_work_does_not_wait_for_its_follower),
        cmocka_unit_test(test_one_of_two_works_that_wait_for_each_other_ends),
        cmocka_unit_test_setup_teardown(test_a_message_is_saved_once_a_crowd_has_left, scratch_make, scratch_remove),
        cmocka_unit_test(test_a_folders_names_are_charged_while_they_are_held),
        cmocka_unit_test_setup_teardown(test_what_sqlite_holds_is_charged_and_a_denial_rolls_back, scratch_make,
                                        scratch_remove),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
