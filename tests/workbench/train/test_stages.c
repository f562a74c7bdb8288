/* Training must refuse a program that its graphs would compute differently from serving. */
#include "runtime/model/steps.h"
#include "support/check.h"
#include "workbench/train/stages.h"

enum { HIDDEN = 64, LAYERS = 2 };

typedef enum { SOUND, CLAMPS, READS_THE_EMBEDDING, LACKS_ATTENTION, FLAWS } flaw;

static gesso_status check_with(flaw f) {
    static const vector norm;
    static const matrix square = {.rows = HIDDEN, .cols = HIDDEN};
    const attention_shape heads = {.heads = 1, .kv_heads = 1, .head_dim = HIDDEN};
    model m = {.family = "test", .head = &square, .text.layer_count = LAYERS};
    builder b = {.program = &m.text, .layer = NO_LAYER, .fault = &(first_error){0}};
    value embedding = add_step(&b, (program_step){STEP_EMBED, .type = VALUE_RESIDUAL, .width = HIDDEN}), x = embedding;
    for (b.layer = 0; b.layer < LAYERS; b.layer++) {
        value y = matmul(&b, &square, rms_norm_by(&b, &norm, f == READS_THE_EMBEDDING ? embedding : x));
        if (f != LACKS_ATTENTION || !b.layer) y = attend(&b, heads, y, NULL);
        if (f == CLAMPS) y = add_step(&b, (program_step){STEP_CLIP, {y}, .width = HIDDEN});
        x = add(&b, x, y);
    }
    b.layer = NO_LAYER;
    rms_norm_by(&b, &norm, x);
    const gesso_status status = stages_check(&m, NULL);
    program_free(&m.text);
    return status;
}

static void test_only_the_sound_program_is_taken(void **state) {
    (void)state;
    for (flaw f = SOUND; f < FLAWS; f++)
        CHECK(check_with(f) == (f == SOUND ? GESSO_OK : GESSO_UNSUPPORTED), "case %d is misjudged", f);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_only_the_sound_program_is_taken)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
