/* The tiny models' logits against those that transformers and mlx-vlm recorded in float32. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/session.h"

/* The mean error of transformers in bfloat16 on these logits; test_families.py measures it again. */
static const double BF16_MEAN_ERROR = 0.05;

typedef struct {
    double worst, sum;
    size_t count;
} errors;

static void note(errors *e, double got, const json_t *want) {
    const double error = fabs(got - json_number_value(want));
    if (!(error <= e->worst)) e->worst = error;
    e->sum += error;
    e->count++;
}

static double log_sum_exp(const float *row, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += exp((double)row[i]);
    return log(sum);
}

/* Compares the row at the recorded ids, after subtracting `shift`. */
static void compare_row(errors *e, const float *row, double shift, const json_t *ids, const json_t *values) {
    for (size_t k = 0; k < json_array_size(ids); k++)
        note(e, row[json_integer_value(json_array_get(ids, k))] - shift, json_array_get(values, k));
}

static void compare_canvas(session *s, const json_t *recorded, errors *e) {
    const size_t width = json_array_size(json_member(recorded, "canvas")), vocabulary = s->model->vocabulary;
    int32_t *prompt = ids_from_json(json_member(recorded, "prompt_ids"));
    int32_t *canvas = ids_from_json(json_member(recorded, "canvas"));
    float *logits = calloc(width * vocabulary, sizeof *logits);
    session_feed(s, prompt, json_array_size(json_member(recorded, "prompt_ids")), 0, NULL);
    for (int conditioned = 0; conditioned <= 1; conditioned++) {
        const json_t *want = json_member(recorded, conditioned ? "self_conditioned" : "plain");
        session_denoise(s, canvas, width, conditioned, 0.8f, logits);
        for (size_t r = 0; r < width; r++) {
            const float *row = logits + r * vocabulary;
            compare_row(e, row, 0, json_array_get(json_member(want, "top_ids"), r),
                        json_array_get(json_member(want, "top_logits"), r));
            note(e, log_sum_exp(row, vocabulary), json_array_get(json_member(want, "logsumexp"), r));
        }
    }
    free(logits);
    free(canvas);
    free(prompt);
}

/* Feeds the recorded reply a token at a time. */
static void compare_reply(session *s, const json_t *recorded, errors *e) {
    const size_t vocabulary = s->model->vocabulary;
    const json_t *top_ids = json_member(recorded, "top_ids");
    int32_t *prompt = ids_from_json(json_member(recorded, "prompt_ids"));
    int32_t *reply = ids_from_json(json_member(recorded, "generated"));
    float *row = calloc(vocabulary, sizeof *row);
    session_feed(s, prompt, json_array_size(json_member(recorded, "prompt_ids")), 1, row);
    for (size_t i = 0; i < json_array_size(top_ids); i++) {
        if (i) session_feed(s, &reply[i - 1], 1, 1, row);
        compare_row(e, row, log_sum_exp(row, vocabulary), json_array_get(top_ids, i),
                    json_array_get(json_member(recorded, "top_logprobs"), i));
    }
    free(row);
    free(reply);
    free(prompt);
}

static void check_model(const setup *where, const char *name, const char *record, size_t chunk) {
    char folder[128], path[128];
    snprintf(folder, sizeof folder, "tests/models/%s", name);
    snprintf(path, sizeof path, "tests/models/expected/%s.%s.json", name, record);
    json_t *file = read_json(path);
    gesso_model_options options = setup_options(where, folder);
    options.prefill_step_size = chunk;
    const bool exact = where->precision == GESSO_PRECISION_EXACT;
    session s;
    session_open(&s, &options);
    errors e = {0}, tied = {0};
    size_t index = 0;
    const json_t *recorded = NULL;
    json_array_foreach (json_member(file, "cases"), index, recorded) {
        if (s.model->vision) session_show(&s, recorded_image(recorded, &s.model->vision->format));
        kv_cache_release(&s.place.pages, &s.pages);
        s.length = 0;
        /* One row of this image has two experts whose scores are 7e-7 apart, so rounding chooses between them, and
         * moves the logits by 0.004. test_vision.py holds it to 1e-3 of transformers with that choice made each way. */
        const bool has_tie = json_member(recorded, "image") && strcmp(name, "tiny-diffusion") == 0;
        (s.model->kind == GESSO_MODEL_DIFFUSION ? compare_canvas : compare_reply)(&s, recorded,
                                                                                  has_tie && exact ? &tied : &e);
    }
    session_close(&s);
    json_decref(file);

    const double mean = e.sum / (double)e.count;
    print_message("%s, %s, chunks of %zu: mean error %.2g, worst %.2g\n", name, where->name, chunk, mean, e.worst);
    CHECK(e.count > 1000, "only %zu logits were compared", e.count);
    if (exact) CHECK(e.worst <= 1e-3, "the worst error is over 1e-3");
    CHECK(tied.worst <= 5e-3, "the image's logits are off by %.2g", tied.worst);
    CHECK(mean <= 2 * BF16_MEAN_ERROR, "the mean error is over twice that of bfloat16");
}

static void test_recorded_logits(void **state) {
    const setup *where = *state;
    setup_require(where);
    check_model(where, "tiny-diffusion", "logits", 1024);
    check_model(where, "tiny-diffusion", "logits", 37);
    check_model(where, "tiny-diffusion-4bit", "logits", 1024);
    check_model(where, "tiny-gemma4", "generation", 100);
}

/* Two continuations of one prefill must each see what a sequence of its own would. */
static void test_forks_are_independent(void **state) {
    (void)state;
    enum { PREFIX = 150, TAIL = 5, VOCABULARY = 2048 };
    int32_t tokens[2][PREFIX + TAIL];
    for (int32_t i = 0; i < PREFIX + TAIL; i++)
        for (int side = 0; side < 2; side++) tokens[side][i] = 500 + i * 7 + (i >= PREFIX ? 100 * side : 0);
    const gesso_model_options options = setup_options(&setup_exact, "tests/models/tiny-gemma4");
    session s;
    session_open(&s, &options);
    gesso_error err;
    static float forked[2][VOCABULARY], alone[VOCABULARY];
    kv_sequence forks[2] = {0};
    session_feed(&s, tokens[0], PREFIX, 0, NULL);
    for (int side = 0; side < 2; side++) CHECK_OK(kv_cache_fork(&s.pages, PREFIX, &forks[side], &err));
    kv_cache_release(&s.place.pages, &s.pages);
    for (size_t i = PREFIX; i < PREFIX + TAIL; i++)
        for (int side = 0; side < 2; side++) {
            s.pages = forks[side];
            s.length = i;
            session_feed(&s, &tokens[side][i], 1, 1, forked[side]);
            forks[side] = s.pages;
        }
    for (int side = 0; side < 2; side++) {
        s.pages = forks[side];
        kv_cache_release(&s.place.pages, &s.pages);
        s.length = 0;
        session_feed(&s, tokens[side], PREFIX + TAIL, 1, alone);
        for (size_t v = 0; v < VOCABULARY; v++)
            CHECK(fabsf(alone[v] - forked[side][v]) <= 1e-4f, "fork %d differs at token %zu", side, v);
        kv_cache_release(&s.place.pages, &s.pages);
    }
    session_close(&s);
}

#define ON(where)                                                                                                      \
    { "recorded logits: " #where, test_recorded_logits, NULL, NULL, (void *)&setup_##where }

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {ON(exact), ON(cpu), ON(sm90), ON(sm80),
                                       cmocka_unit_test(test_forks_are_independent)};
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
