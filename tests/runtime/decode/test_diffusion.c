/* The diffusion decoder's rules, on scripted results. */
#include <math.h>

#include "runtime/decode/decoder.h"
#include "support/check.h"

enum { WIDTH = 4, VOCABULARY = 1000, END = 1 };

typedef struct {
    decoder *d;
    span spans[DECODER_SPANS_MAX];
    size_t span_count, emitted, blocks, last_steps;
} script;

static bool on_tokens(void *context, const int32_t *ids, size_t *count, const gesso_block *block) {
    (void)ids;
    script *s = context;
    s->emitted += *count;
    s->blocks++;
    s->last_steps = block->steps;
    return true;
}

static gesso_request_options settings(void) {
    static const int32_t prompt[] = {5, 6, 7};
    return (gesso_request_options){.prompt_ids = prompt,
                                   .prompt_id_count = COUNT(prompt),
                                   .diffusion_threshold = 0.9f,
                                   .entropy_bound = 0.1f,
                                   .max_denoising_steps = 8,
                                   .t_min = 0.4f,
                                   .t_max = 0.8f,
                                   .stability_threshold = 1,
                                   .min_canvas_length = 2,
                                   .max_canvas_length = WIDTH};
}

static gesso_status try_start(script *s, const gesso_request_options *options, gesso_error *err) {
    static const int32_t end = END;
    *s = (script){0};
    return decoder_new(
        &(decoder_model){GESSO_MODEL_DIFFUSION, VOCABULARY, 100, WIDTH, .end_ids = &end, .end_id_count = 1}, options,
        &(listener){s, .tokens = on_tokens}, &s->d, err);
}

static const span *plan(script *s) {
    s->span_count = s->d->ops->plan(s->d, (decoder_room){.rows = 64, .chunk_rows = 64}, s->spans);
    CHECK(s->span_count, "nothing was planned");
    return &s->spans[s->span_count - 1];
}

static void start(script *s, gesso_request_options options) {
    gesso_error err;
    CHECK_OK(try_start(s, &options, &err));
    CHECK(plan(s)->role == ROLE_CONTEXT && s->spans[0].rows == 3 && !s->spans[0].outputs,
          "the prompt comes first, alone");
    s->d->ops->absorb(s->d, &(pass_report){1, 0});
}

/* Position i's best token is first + i. */
static void step(script *s, int32_t first, const float *probabilities, const float *entropies) {
    const span *canvas = plan(s);
    for (int32_t i = 0; i < (int32_t)canvas->rows; i++)
        canvas->choices[i] =
            (row_choice){first + i, first + i, probabilities ? probabilities[i] : 1, entropies ? entropies[i] : 0};
    s->d->ops->absorb(s->d, &(pass_report){1, 0});
}

static void test_revealed_positions_keep_their_token(void **state) {
    (void)state;
    script s;
    start(&s, settings());
    step(&s, 10, (float[]){0.2f, 0.95f, 0.9f, 0.1f}, NULL);
    step(&s, 20, (float[]){0.2f, 0.1f, 0.1f, 0.3f}, NULL); /* none is confident, so the best hidden one goes */
    const span *next = plan(&s);
    CHECK(next->tokens[1] == 11 && next->tokens[2] == 12 && next->tokens[3] == 23 && next->tokens[0] != 20,
          "the canvas");
    CHECK(fabsf(next->sampling.divisor - 0.7f) < 1e-6f, "step 6 of 8 divides by %g", next->sampling.divisor);
    step(&s, 30, (float[]){0, 0, 0, 0}, NULL);
    CHECK(s.blocks == 1 && s.last_steps == 3, "the block ends when the last position is revealed");
    decoder_free(s.d);
}

static void test_entropy_bound_takes_ties_by_position(void **state) {
    (void)state;
    gesso_request_options options = settings();
    options.diffusion_sampler = GESSO_SAMPLER_ENTROPY_BOUND;
    script s;
    start(&s, options);
    step(&s, 10, NULL, (float[]){0.08f, 0.08f, 0.01f, 0.08f}); /* the sums before each: 0.01, 0.09, 0, 0.17 */
    const int32_t *canvas = plan(&s)->tokens;
    CHECK(canvas[0] == 10 && canvas[1] == 11 && canvas[2] == 12 && canvas[3] != 13, "the canvas");
    decoder_free(s.d);
}

static void test_early_stopping_needs_stability_and_confidence(void **state) {
    (void)state;
    gesso_request_options options = settings();
    options.diffusion_sampler = GESSO_SAMPLER_ENTROPY_BOUND;
    options.confidence_threshold = 0.005f;
    options.stability_threshold = 2;
    script s;
    start(&s, options);
    step(&s, 10, NULL, NULL);
    step(&s, 20, NULL, NULL);
    step(&s, 20, NULL, NULL);
    step(&s, 20, NULL, (float[]){0.03f, 0, 0, 0});
    CHECK(!s.blocks, "it stopped too soon");
    step(&s, 20, NULL, NULL);
    CHECK(s.blocks == 1 && s.last_steps == 5, "it did not stop");
    decoder_free(s.d);
}

static void test_a_commit_rides_with_the_next_step(void **state) {
    (void)state;
    gesso_request_options options = settings();
    options.max_tokens = WIDTH + 1;
    script s;
    start(&s, options);
    step(&s, 10, NULL, NULL);
    const span *canvas = plan(&s), *commit = s.spans;
    CHECK(s.span_count == 2 && commit->position == 3 && commit->rows == WIDTH && commit->tokens[0] == 10, "the commit");
    CHECK(canvas->position == 3 + WIDTH && canvas->rows == 2 && !canvas->soft_embedding_in, "the next canvas");
    step(&s, 20, NULL, NULL);
    CHECK(s.emitted == WIDTH + 1 && s.d->finished && s.d->end.finish == GESSO_FINISH_LENGTH, "the length");
    decoder_free(s.d);
}

static void test_an_empty_reply_is_tried_again_from_fresh_noise(void **state) {
    (void)state;
    gesso_request_options options = settings();
    options.empty_retries = 2;
    script s;
    start(&s, options);
    for (int32_t attempt = 0, noise = -1; attempt < 3; attempt++) {
        CHECK(!s.d->finished && plan(&s)->tokens[0] != noise, "attempt %d", attempt);
        noise = plan(&s)->tokens[0];
        step(&s, END, NULL, NULL);
    }
    CHECK(s.d->finished && s.d->end.stop_id == END && !s.emitted, "the third empty block stands");
    decoder_free(s.d);
}

static void test_bad_settings_are_named(void **state) {
    (void)state;
    gesso_error err;
    script s;
#define REFUSED(field, value)                                                                                          \
    do {                                                                                                               \
        gesso_request_options options = settings();                                                                    \
        options.field = value;                                                                                         \
        CHECK_FAILS(try_start(&s, &options, &err), GESSO_INVALID, #field);                                             \
    } while (0)
    REFUSED(t_min, 0.9f);
    REFUSED(max_canvas_length, WIDTH + 1);
    REFUSED(max_canvas_length, 0);
    REFUSED(min_canvas_length, WIDTH + 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_revealed_positions_keep_their_token),
        cmocka_unit_test(test_entropy_bound_takes_ties_by_position),
        cmocka_unit_test(test_early_stopping_needs_stability_and_confidence),
        cmocka_unit_test(test_a_commit_rides_with_the_next_step),
        cmocka_unit_test(test_an_empty_reply_is_tried_again_from_fresh_noise),
        cmocka_unit_test(test_bad_settings_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
