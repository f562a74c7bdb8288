#include <stdlib.h>
#include <string.h>

#include "runtime/backend/cpu/gemv_shares.h"
#include "runtime/backend/cpu/kernels.h"
#include "support/check.h"

enum { THREADS = 5, PANEL_BYTES = 1000 };

static int make_shares(void **state) {
    *state = aligned_alloc(alignof(gemv_shares), gemv_shares_bytes(THREADS));
    if (*state) memset(*state, 0, gemv_shares_bytes(THREADS));
    return !*state;
}

static int free_shares(void **state) {
    free(*state);
    return 0;
}

static void test_the_shares_cover_each_set_once(void **state) {
    gemv_shares *s = *state;
    for (size_t sets = 0; sets < 40; sets++) {
        gemv_shares_divide(s, sets, THREADS);
        size_t claimed = 0;
        for (size_t owner = 0, set = 0; owner < THREADS; owner++)
            while (gemv_shares_claim(s, owner, &set)) assert_int_equal(set, claimed++);
        assert_int_equal(claimed, sets);
    }
}

/* What the third thread is told to prefetch during a GEMV of these weights. */
static read_ahead during(gemv_shares *s, gemv_weights w) {
    gemv_shares_note(s, w);
    gemv_shares_divide(s, w.sets, THREADS);
    return gemv_shares_upcoming(s, 2);
}

static void test_a_thread_prefetches_what_it_will_claim(void **state) {
    gemv_shares *s = *state;
    const gemv_weights first = {1 << 20, PANEL_BYTES, 10}, second = {2 << 20, PANEL_BYTES, 15};
    assert_int_equal(during(s, first).bytes, 0);
    assert_int_equal(during(s, second).bytes, 0);

    gemv_shares_begin_pass(s);
    const read_ahead ahead = during(s, first);
    assert_int_equal(during(s, second).bytes, 0);
    size_t set = 0;
    assert_true(gemv_shares_claim(s, 2, &set));
    assert_int_equal(ahead.address, second.address + set * PANEL_BYTES);
    assert_int_equal(ahead.bytes, second.sets / THREADS * PANEL_BYTES);
    assert_int_equal(ahead.stride, second.sets * PANEL_BYTES);
    assert_int_equal(ahead.streams, STREAMS);

    gemv_shares_begin_pass(s);
    CHECK(!during(s, second).bytes, "a pass in another order has nothing to go by");
}

static void test_a_long_pass_is_remembered_in_part(void **state) {
    gemv_shares *s = *state;
    for (size_t pass = 0; pass < 2; pass++) {
        gemv_shares_begin_pass(s);
        for (size_t i = 1; i <= REMEMBERED_MATMULS + 10; i++)
            assert_int_equal(during(s, (gemv_weights){i << 20, PANEL_BYTES, 10}).bytes > 0,
                             pass && i < REMEMBERED_MATMULS);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_the_shares_cover_each_set_once, make_shares, free_shares),
        cmocka_unit_test_setup_teardown(test_a_thread_prefetches_what_it_will_claim, make_shares, free_shares),
        cmocka_unit_test_setup_teardown(test_a_long_pass_is_remembered_in_part, make_shares, free_shares),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
