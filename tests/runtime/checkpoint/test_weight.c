/* Reading and making affine weights, against vectors that MLX made. */
#include <math.h>

#include "base/float16.h"
#include "runtime/checkpoint/affine.h"
#include "runtime/checkpoint/weight.h"
#include "support/check.h"

enum { ROWS = 3, COLS = 128 };

static double entry(const json_t *recorded, const char *table, size_t width, size_t index) {
    return json_number_value(
        json_array_get(json_array_get(json_member(recorded, table), index / width), index % width));
}

static void check_case(const json_t *recorded) {
    const size_t bits = (size_t)json_integer_value(json_member(recorded, "bits")), words = COLS * bits / 32;
    const size_t group = (size_t)json_integer_value(json_member(recorded, "group_size")), groups = COLS / group;
    uint32_t packed[ROWS * COLS / 4];
    float scales[ROWS * COLS / 32], biases[ROWS * COLS / 32];
    for (size_t i = 0; i < ROWS * words; i++) packed[i] = (uint32_t)entry(recorded, "packed", words, i);
    for (size_t i = 0; i < ROWS * groups; i++) {
        scales[i] = (float)entry(recorded, "scales", groups, i);
        biases[i] = (float)entry(recorded, "biases", groups, i);
    }
    weight w = {.format = WEIGHT_AFFINE,
                .rows = ROWS,
                .cols = COLS,
                .bits = bits,
                .bias = BIAS_STORED,
                .values = {.type = DTYPE_U32, .data = (const unsigned char *)packed},
                .scales =
                    grid_of_groups((tensor){.type = DTYPE_F32, .data = (const unsigned char *)scales}, COLS, group),
                .biases = {.type = DTYPE_F32, .data = (const unsigned char *)biases}};
    const weight_stack stack = weight_stack_of(&w, 1);
    for (size_t row = 0; row < ROWS; row++) {
        float values[COLS], row_scales[COLS / 32], row_biases[COLS / 32];
        uint8_t codes[COLS];
        weight_stack_read_floats(&stack, row, values);
        weight_stack_read_codes(&stack, row, codes, row_scales, row_biases);
        for (size_t col = 0; col < COLS; col++) {
            assert_int_equal(codes[col], (int)entry(recorded, "codes", COLS, row * COLS + col));
            CHECK(fabs(values[col] - entry(recorded, "dequantized", COLS, row * COLS + col)) <= 1e-7,
                  "%zu bits in groups of %zu: row %zu, column %zu is %g", bits, group, row, col, values[col]);
        }
    }
}

static void check_quantizing(const json_t *file, const json_t *recorded) {
    const size_t bits = (size_t)json_integer_value(json_member(recorded, "bits"));
    const size_t group = (size_t)json_integer_value(json_member(recorded, "group_size"));
    for (size_t first = 0; first < (size_t)ROWS * COLS; first += group) {
        float values[COLS];
        uint8_t codes[COLS];
        uint32_t packed[COLS / 4];
        for (size_t i = 0; i < group; i++) values[i] = (float)entry(file, "weights", COLS, first + i);
        affine_quantize(values, group, bits, codes);
        affine_pack(codes, group, bits, (uint8_t *)packed);
        for (size_t i = 0; i < group * bits / 32; i++)
            assert_int_equal(packed[i], (uint32_t)entry(recorded, "packed", COLS * bits / 32, first * bits / 32 + i));
    }
}

static void test_affine_matches_mlx(void **state) {
    (void)state;
    json_t *file = read_json("tests/models/expected/quantization.json");
    size_t index = 0;
    const json_t *recorded = NULL;
    json_array_foreach (json_member(file, "cases"), index, recorded) {
        check_case(recorded);
        check_quantizing(file, recorded);
    }
    CHECK(index >= 18, "the vectors are missing");
    json_decref(file);
}

static void test_every_half_precision_value(void **state) {
    (void)state;
    for (uint32_t bits = 0; bits < 0x7C00; bits++) {
        const int exponent = (int)(bits >> 10);
        const float want = exponent ? ldexpf((float)(1024 + bits % 1024), exponent - 25) : ldexpf((float)bits, -24);
        CHECK(f16_to_f32((f16)bits) == want && f16_to_f32((f16)(bits | 0x8000)) == -want, "%04x", bits);
    }
    CHECK(isinf(f16_to_f32(0x7C00)) && isnan(f16_to_f32(0x7C01)), "infinity and NaN");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_affine_matches_mlx),
                                       cmocka_unit_test(test_every_half_precision_value)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
