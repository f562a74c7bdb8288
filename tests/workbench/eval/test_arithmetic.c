/* The shuffle's published outputs, the divergence against its formula, and KL's slices. */
#include <math.h>
#include <stdlib.h>

#include "runtime/sample/shuffle.h"
#include "support/check.h"
#include "workbench/eval/kl.h"

static gesso_error err;

static void test_shuffle(void **state) {
    (void)state;
    uint32_t seed = 123;
    assert_int_equal(mulberry32(&seed), 3381219976);
    assert_int_equal(mulberry32(&seed), 766838775);
    assert_int_equal(mulberry32(&seed), 2127363934);
    size_t order[8];
    shuffle(8, 123, order);
    assert_memory_equal(order, ((size_t[]){0, 3, 5, 4, 7, 2, 1, 6}), sizeof order);
    assert_int_equal(pick(8, 6, 123, order), 6);
    assert_memory_equal(order, ((size_t[]){0, 2, 3, 4, 5, 7}), 6 * sizeof *order);
    assert_int_equal(pick(3, 8, 123, order), 3);
}

static void test_divergence(void **state) {
    (void)state;
    /* p = (1/2, 1/2, 0) and q = (1/8, 3/8, 1/2), each shifted by a constant. */
    const float p[] = {900, 900, -INFINITY}, q[] = {-2, logf(3) - 2, logf(4) - 2};
    assert_true(fabs(kl_divergence(p, q, 3) - (log(4) + log(4.0 / 3)) / 2) < 1e-6);
    assert_true(kl_divergence(p, p, 3) == 0);
    assert_true(kl_divergence(q, q, 3) == 0);
}

static gesso_model *open_tiny(gesso_precision precision) {
    gesso_model *model = NULL;
    CHECK_OK(gesso_model_open(&GESSO_MODEL_OPTIONS(.path = "tests/models/tiny-gemma4", .device = "cpu", .threads = 1,
                                                   .precision = precision, .prefix_cache_bytes = 1 << 26),
                              &model, &err));
    return model;
}

/* The second prompt crosses three slices and the model's window of 128. */
static void test_slices_do_not_change_the_result(void **state) {
    (void)state;
    int32_t ids[200];
    for (size_t i = 0; i < COUNT(ids); i++) ids[i] = (int32_t)(300 + i * i % 1000);
    const passages prompts = {.tokens.ids = ids, .ends = (size_t[]){10, 190, 191, 200}, .count = 4};
    gesso_model *exact = open_tiny(GESSO_PRECISION_EXACT), *fast = open_tiny(GESSO_PRECISION_FAST);
    kl_options options = {.reference = exact, .candidate = fast, .prompts = &prompts, .threads = 1};
    measurement whole = {0}, sliced = {0};
    CHECK_OK(kl_measure(&options, &whole, &err));
    options.slice_bytes = 80 * gesso_model_describe(exact)->vocabulary * sizeof(float);
    CHECK_OK(kl_measure(&options, &sliced, &err));

    const char *key = NULL;
    const json_t *score = NULL;
    assert_int_equal(json_object_size(whole.scores), 4);
    json_object_foreach (whole.scores, key, score) {
        const double want = json_number_value(score), got = json_number_value(json_member(sliced.scores, key));
        CHECK(want > 0 && fabs(got - want) <= 1e-2 * want, "got %g, want %g", got, want);
    }
    measurement_free(&whole);
    measurement_free(&sliced);
    gesso_model_close(exact);
    gesso_model_close(fast);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shuffle),
        cmocka_unit_test(test_divergence),
        cmocka_unit_test(test_slices_do_not_change_the_result),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
