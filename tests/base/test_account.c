#include <string.h>

#include "base/account.h"
#include "base/folder.h"
#include "support/check.h"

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
static void test_nested_work_does_not_wait_for_its_follower(void **state) {
    (void)state;
    gesso_error err;
    ledger *l = ledger_new(BOUND);
    account *follower = account_open(l, (account_terms){0});
    account_enter(follower);
    assert_true(account_charge(MIB));
    account_enter(NULL);
    CHECK_OK(run(l, &(work){46 * MIB, &(work){.bytes = 2 * MIB}}, &err));
    account_close(follower);
    ledger_free(l);
}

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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_nested_work_shares_what_one_request_may_have),
        cmocka_unit_test(test_nested_work_does_not_wait_for_its_follower),
        cmocka_unit_test(test_a_folders_names_are_charged_while_they_are_held),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
