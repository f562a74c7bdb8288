/* vectors.json, from a request's fields through the sampler to the CPU's head. Each vector names its source. */
#include "apps/server/protocols/sampling_fields.h"
#include "runtime/backend/cpu/logprobs.h"
#include "runtime/backend/cpu/sample.h"
#include "runtime/sample/random.h"
#include "runtime/sample/sampler.h"
#include "support/check.h"

enum { VOCABULARY = 12, HISTORY_MAX = 32 };

static json_t *vectors;
static const row_kernels *kernels;

#define FOR_EACH_VECTOR(group, v)                                                                                      \
    CHECK(json_array_size(json_member(vectors, group)), "no vectors of %s", group);                                    \
    for (size_t at = 0; ((v) = json_array_get(json_member(vectors, group), at)); at++)

static double number_at(const json_t *example, const char *key, size_t index) {
    const json_t *value = json_array_get(json_member(example, key), index);
    return json_is_null(value) ? -INFINITY : json_number_value(value);
}

static void compare(const json_t *example, const char *key, const float got[VOCABULARY], double tolerance) {
    for (size_t v = 0; v < VOCABULARY; v++) {
        const double want = number_at(example, key, v);
        CHECK(got[v] == want || fabs(got[v] - want) <= tolerance, "%s: %s[%zu] is %.7g, not %.7g",
              json_string_value(json_member(example, "name")), key, v, got[v], want);
    }
}

static sampler *sampler_for(const json_t *example) {
    const json_t *fields = json_member(example, "params");
    gesso_request_options options = {.seed = (uint64_t)json_integer_value(json_member(fields, "seed"))};
    settings_defaults(&sampling_settings, &options);
    options.temperature = 1;
    options.presence_context_size = options.frequency_context_size = 20; /* as the vectors assume */
    refusal refused = {0};
    setting_memory lists = {0};
    sampling_fields_read(&refused, fields, &options, &lists);
    CHECK(!refused.status, "%s", refused.cause.message);
    sampler *s;
    gesso_error err;
    CHECK_OK(sampler_new(&options, VOCABULARY, &s, &err));
    setting_memory_free(&lists);
    return s;
}

static void read_input(const json_t *example, float z[VOCABULARY]) {
    const char *name = json_string_value(json_member(example, "input"));
    for (size_t v = 0; v < VOCABULARY; v++) z[v] = (float)number_at(json_member(vectors, "inputs"), name, v);
}

static void test_processors(void **state) {
    (void)state;
    const json_t *example;
    FOR_EACH_VECTOR("processors", example) {
        int32_t history[HISTORY_MAX], ids[VOCABULARY];
        const size_t count = json_array_size(json_member(example, "history"));
        for (size_t i = 0; i < count; i++) history[i] = (int32_t)number_at(example, "history", i);
        for (int32_t v = 0; v < VOCABULARY; v++) ids[v] = v;
        sampler *s = sampler_for(example);
        sampler_step(s, ids, VOCABULARY, 0); /* an earlier step must leave no trace */
        const sampling how = sampler_step(s, history, count, 1);
        float z[VOCABULARY], logprobs[VOCABULARY];
        read_input(example, z);
        edit_logits(&how, z, VOCABULARY);
        compare(example, "logits", z, 1e-4);
        answer_logprobs(kernels, &(logprob_query){VOCABULARY, ids, .of_ids = logprobs}, 0, z, VOCABULARY);
        compare(example, "logprobs", logprobs, 1e-4);
        sampler_free(s);
    }
}

static void check_scores(const json_t *example) {
    sampler *s = sampler_for(example);
    const sampling how = sampler_step(s, NULL, 0, 0);
    float z[VOCABULARY], scores[VOCABULARY], shares[VOCABULARY];
    read_input(example, z);
    candidate list[VOCABULARY];
    ranking r = {kernels, z, VOCABULARY, kernels->largest(z, VOCABULARY), .list = list};
    const size_t count = score_tokens(&r, &how, z, kernels->exponentiate(z, VOCABULARY, r.top, false));
    double mass = 0;
    for (size_t v = 0; v < VOCABULARY; v++) scores[v] = -INFINITY;
    for (size_t i = 0; i < count; i++) mass += exp((double)(scores[list[i].id] = list[i].value));
    for (size_t v = 0; v < VOCABULARY; v++) shares[v] = (float)(exp((double)scores[v]) / mass);
    compare(example, "scores", scores, 1e-4);
    compare(example, "probs", shares, 1e-5);
    sampler_free(s);
}

static void test_filters_and_curves(void **state) {
    (void)state;
    const json_t *example;
    FOR_EACH_VECTOR("filters", example) check_scores(example);
    FOR_EACH_VECTOR("shaped", example) check_scores(example);
}

static void test_keys(void **state) {
    (void)state;
    const json_t *example;
    FOR_EACH_VECTOR("keys", example) {
        const random_key key = random_step_key((uint64_t)json_integer_value(json_member(example, "seed")),
                                               (size_t)json_integer_value(json_member(example, "step")));
        CHECK(key.first == number_at(example, "key", 0) && key.second == number_at(example, "key", 1), "a wrong key");
        const uint32_t count = (uint32_t)json_array_size(json_member(example, "words"));
        for (uint32_t i = 0; i < count; i++) {
            const uint32_t word = random_word_at(key, i, count);
            CHECK(word == number_at(example, "words", i), "word %u is %u", i, word);
            CHECK(random_uniform(word) == (float)number_at(example, "uniform", i), "uniform %u is wrong", i);
        }
        random_key coin = key;
        const random_key token = random_next(&coin);
        const uint32_t split[] = {coin.first, coin.second, token.first, token.second};
        for (size_t i = 0; i < COUNT(split); i++)
            CHECK(split[i] ==
                      json_integer_value(json_array_get(json_array_get(json_member(example, "split"), i / 2), i % 2)),
                  "word %zu of the split is wrong", i);
    }
}

static row_choice draw(const json_t *example, sampler *s, size_t step, const uint32_t *allowed) {
    span one = {.outputs = 1, .sampling = sampler_step(s, NULL, 0, step)};
    one.sampling.allowed = allowed;
    float z[VOCABULARY];
    candidate list[VOCABULARY];
    read_input(example, z);
    edit_logits(&one.sampling, z, VOCABULARY);
    return choose_token(kernels, &one, 0, z, VOCABULARY, list);
}

static void test_draws(void **state) {
    (void)state;
    const json_t *example;
    FOR_EACH_VECTOR("draws", example) {
        sampler *s = sampler_for(example);
        for (size_t step = 0; step < json_array_size(json_member(example, "tokens")); step++) {
            const int32_t pick = draw(example, s, step, NULL).pick;
            CHECK(pick == number_at(example, "tokens", step), "%s: step %zu draws %d",
                  json_string_value(json_member(example, "name")), step, pick);
        }
        sampler_free(s);
    }
}

/* Only the two least likely tokens are left, which a curve with a floor would weigh no higher than the masked ones. */
static void check_mask(const json_t *example) {
    sampler *s = sampler_for(example);
    for (size_t step = 0; step < 200; step++) {
        const row_choice choice = draw(example, s, step, &(uint32_t){1 << 8 | 1 << 10});
        CHECK(choice.best == 8 && (choice.pick == 8 || choice.pick == 10), "%s draws the masked token %d",
              json_string_value(json_member(example, "name")), choice.pick);
    }
    CHECK(isnan(draw(example, s, 0, &(uint32_t){0}).entropy), "a row with no live token gives a choice");
    sampler_free(s);
}

static void test_a_masked_token_is_never_drawn(void **state) {
    (void)state;
    const json_t *example;
    FOR_EACH_VECTOR("filters", example) check_mask(example);
    FOR_EACH_VECTOR("shaped", example) check_mask(example);
    FOR_EACH_VECTOR("draws", example) check_mask(example);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_processors),
        cmocka_unit_test(test_filters_and_curves),
        cmocka_unit_test(test_keys),
        cmocka_unit_test(test_draws),
        cmocka_unit_test(test_a_masked_token_is_never_drawn),
    };
    const kernel_set *set;
    if (kernel_set_find(NULL, &set, NULL) != GESSO_OK) return 1;
    kernels = set->rows;
    vectors = read_json("tests/runtime/sample/vectors.json");
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    json_decref(vectors);
    return failures;
}
