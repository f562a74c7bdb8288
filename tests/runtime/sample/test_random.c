/* The random stream against vectors that MLX made. */
#include <math.h>

#include "base/float16.h"
#include "runtime/sample/random.h"
#include "support/check.h"

static json_int_t entry(const json_t *rows, size_t row, size_t index) {
    return json_integer_value(json_array_get(json_array_get(rows, row), index));
}

static void check_integers(uint64_t seed, const json_t *recorded) {
    const json_t *draws = json_member(recorded, "draws");
    const size_t length = json_array_size(json_array_get(draws, 0));
    random_key stream = random_seed(seed);
    int32_t got[16];
    CHECK(length <= COUNT(got), "a longer draw than expected");
    for (size_t draw = 0; draw < json_array_size(draws); draw++) {
        random_integers(random_next(&stream), (size_t)json_integer_value(json_member(recorded, "high")), length, got);
        for (size_t i = 0; i < length; i++) assert_int_equal(got[i], entry(draws, draw, i));
    }
}

static void check_uniform(uint64_t seed, const json_t *draws) {
    random_key stream = random_seed(seed);
    for (size_t draw = 0; draw < json_array_size(draws); draw++) {
        const random_key key = random_next(&stream);
        const uint32_t count = (uint32_t)json_array_size(json_array_get(draws, draw));
        for (uint32_t i = 0; i < count; i++)
            assert_int_equal(f32_to_bits(random_uniform(random_word_at(key, i, count))), entry(draws, draw, i));
    }
}

static void check_categorical(uint64_t seed, const json_t *logits, const json_t *draws) {
    const uint32_t rows = (uint32_t)json_array_size(logits),
                   width = (uint32_t)json_array_size(json_array_get(logits, 0));
    random_key stream = random_seed(seed);
    for (size_t draw = 0; draw < json_array_size(draws); draw++) {
        const random_key key = random_next(&stream);
        for (uint32_t row = 0; row < rows; row++) {
            float best = -INFINITY;
            uint32_t pick = 0;
            for (uint32_t v = 0; v < width; v++) {
                const float score = (float)json_number_value(json_array_get(json_array_get(logits, row), v)) +
                                    random_gumbel(random_word_at(key, row * width + v, rows * width));
                if (score > best) pick = v;
                best = fmaxf(best, score);
            }
            assert_int_equal(pick, entry(draws, draw, row));
        }
    }
}

static void test_draws_match_mlx(void **state) {
    (void)state;
    json_t *file = read_json("tests/models/expected/random.json");
    size_t index = 0, inner = 0;
    const json_t *recorded = NULL, *integers = NULL;
    json_array_foreach (json_member(file, "cases"), index, recorded) {
        const uint64_t seed = (uint64_t)json_integer_value(json_member(recorded, "seed"));
        json_array_foreach (json_member(recorded, "randint"), inner, integers) check_integers(seed, integers);
        check_uniform(seed, json_member(recorded, "uniform_bits"));
        check_categorical(seed, json_member(file, "logits"), json_member(recorded, "categorical"));
    }
    CHECK(index >= 3 && inner >= 9, "the vectors are missing");
    json_decref(file);
}

static void test_step_key(void **state) {
    (void)state;
    const random_key key = random_step_key(42, 0); /* 42 xor 0x9E3779B97F4A7C15 */
    assert_int_equal(key.first, 0x9E3779B9);
    assert_int_equal(key.second, 0x7F4A7C3F);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_draws_match_mlx), cmocka_unit_test(test_step_key)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
