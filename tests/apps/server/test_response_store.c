/* What the store forgets, and when. */
#include "apps/server/response_store.h"
#include "support/check.h"

static bool holds(response_store *s, const char *id, const json_t *value) {
    json_t *found = NULL;
    response_store_get(s, id, &found);
    const bool same = json_equal(found, value);
    json_decref(found);
    return same;
}

static void test_the_least_recently_used_goes_first(void **state) {
    (void)state;
    static const char nuls[200] = {0}; /* 1200 bytes as JSON */
    json_t *value = json_pack("[s#]", nuls, (int)sizeof nuls);
    response_store *s = response_store_new(3000, 3600000);
    assert_true(response_store_put(s, "a", value) && response_store_put(s, "b", value) && holds(s, "a", value));
    assert_true(response_store_put(s, "c", value));
    assert_true(holds(s, "a", value) && !holds(s, "b", value) && holds(s, "c", value));
    assert_true(response_store_delete(s, "a") && !response_store_delete(s, "a") && response_store_delete(s, "c"));
    assert_int_equal(response_store_statistics(s).bytes, 0);
    response_store_free(s);
    json_decref(value);
}

static void test_entries_expire(void **state) {
    (void)state;
    json_t *value = json_object();
    response_store *s = response_store_new(3000, 0);
    assert_true(response_store_put(s, "a", value) && !holds(s, "a", value));
    assert_int_equal(response_store_statistics(s).entries, 0);
    response_store_free(s);
    json_decref(value);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_the_least_recently_used_goes_first),
                                       cmocka_unit_test(test_entries_expire)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
