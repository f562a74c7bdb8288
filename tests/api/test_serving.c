/* The part of the public API that a server needs, against the references in tests/models/expected. */
#include <math.h>
#include <string.h>

#include "support/check.h"
#include "support/events.h"

enum { BOS = 2, TURN_END = 106, TOKENS_MAX = 64 };

static gesso_model *model;
static const json_t *fact; /* the reference's first case: a question, and its greedy reply */
static gesso_error err;

static size_t read_ids(const char *name, int32_t *ids) {
    const json_t *list = json_member(fact, name);
    for (size_t i = 0; i < json_array_size(list); i++) ids[i] = (int32_t)json_integer_value(json_array_get(list, i));
    return json_array_size(list);
}

static gesso_model *open_model(gesso_model_options options) {
    gesso_model *opened = NULL;
    if (!options.path) options.path = "tests/models/tiny-gemma4";
    options.precision = GESSO_PRECISION_EXACT;
    options.threads = 2;
    options.context = 512;
    CHECK_OK(gesso_model_open(&options, &opened, &err));
    return opened;
}

static gesso_prompt *prepare(gesso_prompt_options options) {
    gesso_prompt *p = NULL;
    CHECK_OK(gesso_prompt_new(model, &options, &p, &err));
    return p;
}

static gesso_request_options asking(const gesso_model *m, const gesso_prompt *p) {
    gesso_request_options options;
    gesso_request_defaults(m, &options, sizeof options);
    options.prepared = p;
    options.temperature = 0;
    return options;
}

static gathered finish(gesso_request *request) {
    gathered g = {0};
    while (!g.ended) gather(&g, gesso_request_next(request, -1));
    gesso_request_free(request);
    return g;
}

/* ---- Prompts ---- */

static void test_every_form_gives_the_reference_prompt(void **state) {
    (void)state;
    int32_t ids[TOKENS_MAX];
    const size_t count = read_ids("prompt_ids", ids);
    json_t *chat = json_pack("{sO sb}", "messages", json_member(fact, "messages"), "enable_thinking", false);
    char *chat_text = json_to_text(chat, 0);
    const char *text = json_text(fact, "prompt");
    const gesso_prompt_options forms[] = {
        GESSO_PROMPT_OPTIONS(.chat = chat_text),
        GESSO_PROMPT_OPTIONS(.chat_value = chat),
        GESSO_PROMPT_OPTIONS(.text = text, .special_tokens = GESSO_SPECIAL_PARSE),
        GESSO_PROMPT_OPTIONS(.text = text + strlen("<bos>")),
        GESSO_PROMPT_OPTIONS(.ids = ids, .id_count = count),
    };
    for (size_t i = 0; i < COUNT(forms); i++) {
        gesso_prompt_options options = forms[i];
        options.max_tokens = count;
        gesso_prompt *p = prepare(options);
        assert_int_equal(gesso_prompt_length(p), count);
        assert_memory_equal(gesso_prompt_ids(p), ids, count * sizeof *ids);
        gesso_prompt_free(p);
        options.max_tokens--;
        CHECK_FAILS(gesso_prompt_new(model, &options, &p, &err), GESSO_TOO_LONG, "prompt is too long");
        assert_null(p);
    }
    gesso_free(chat_text);
    json_decref(chat);
}

static void test_tokens_spell_their_text(void **state) {
    (void)state;
    static const char text[] = "a\0<turn|>\xF0\x9F\x8E\xA8";
    for (gesso_special_tokens mode = GESSO_SPECIAL_PARSE; mode <= GESSO_SPECIAL_NONE; mode++) {
        gesso_prompt *p =
            prepare(GESSO_PROMPT_OPTIONS(.text = text, .text_length = sizeof text - 1, .special_tokens = mode));
        buffer spelled = {0};
        size_t special = 0;
        for (size_t i = 0, length = 0; i < gesso_prompt_length(p); i++) {
            const char *bytes = gesso_token_bytes(model, gesso_prompt_ids(p)[i], &length);
            buffer_append(&spelled, bytes, length);
            special += gesso_token_is_special(model, gesso_prompt_ids(p)[i]);
        }
        assert_int_equal(special, mode == GESSO_SPECIAL_PARSE);
        assert_int_equal(spelled.length, sizeof text - 1);
        assert_memory_equal(spelled.data, text, sizeof text - 1);
        buffer_free(&spelled);
        gesso_prompt_free(p);
    }
    size_t length = 1;
    assert_true(!gesso_token_bytes(model, -1, &length) && !gesso_token_bytes(model, INT32_MAX, &length) && !length);
}

static void test_bad_prompts(void **state) {
    (void)state;
    gesso_prompt *p = NULL;
#define CHECK_REFUSED(kind, words, ...)                                                                                \
    CHECK_FAILS(gesso_prompt_new(model, &GESSO_PROMPT_OPTIONS(__VA_ARGS__), &p, &err), kind, words)
    CHECK_REFUSED(GESSO_INVALID, "exactly one of", .text = NULL);
    CHECK_REFUSED(GESSO_INVALID, "exactly one of", .text = "a", .chat = "[]");
    CHECK_REFUSED(GESSO_INVALID, "both text and suffix", .chat = "[]", .suffix = "b");
    CHECK_REFUSED(GESSO_INVALID, "both text and suffix", .text = "a", .middle = "b");
    CHECK_REFUSED(GESSO_INVALID, "files is NULL", .text = "a", .suffix = "b", .file_count = 1);
    CHECK_REFUSED(GESSO_UNSUPPORTED, "fill-in-the-middle", .text = "a", .suffix = "b");
}

/* ---- Several replies, and clients ---- */

static void test_reply_i_has_the_seed_plus_i(void **state) {
    (void)state;
    gesso_prompt *p = prepare(GESSO_PROMPT_OPTIONS(.text = "Once"));
    gesso_request_options options = asking(model, p);
    options.temperature = 5;
    options.max_tokens = 8;
    options.ignore_eos = true;
    options.seed = 7;
    gesso_request *together[3], *alone = NULL;
    CHECK_OK(gesso_submit_many(model, &options, COUNT(together), together, &err));
    int32_t previous[8] = {0};
    for (size_t i = 0; i < COUNT(together); i++, options.seed++) {
        CHECK_OK(gesso_submit(model, &options, &alone, &err));
        gathered got = finish(together[i]), want = finish(alone);
        assert_int_equal(got.token_count, COUNT(previous));
        assert_memory_equal(got.tokens, want.tokens, sizeof previous);
        assert_memory_not_equal(got.tokens, previous, sizeof previous);
        memcpy(previous, got.tokens, sizeof previous);
        gathered_free(&got);
        gathered_free(&want);
    }
    options.temperature = -1;
    CHECK_FAILS(gesso_submit_many(model, &options, COUNT(together), together, &err), GESSO_INVALID, "temperature");
    assert_true(!together[0] && !together[2]);
    gesso_prompt_free(p);
}

static void test_a_client_keeps_its_room_in_the_queue(void **state) {
    (void)state;
    gesso_model *small = open_model(GESSO_MODEL_OPTIONS(.max_requests = 1, .max_waiting = 1));
    assert_int_equal(gesso_model_describe(small)->queue_capacity, 2);
    gesso_client *first = NULL, *second = NULL, *third = NULL;
    CHECK_OK(gesso_client_open(small, &first, &err));
    CHECK_OK(gesso_client_open(small, &second, &err));
    CHECK_FAILS(gesso_client_open(small, &third, &err), GESSO_BUSY, "queue is full");

    gesso_prompt *p = NULL;
    CHECK_OK(gesso_prompt_new(small, &GESSO_PROMPT_OPTIONS(.text = json_text(fact, "prompt")), &p, &err));
    gesso_request_options options = asking(small, p);
    gesso_request *request = NULL;
    CHECK_FAILS(gesso_submit(small, &options, &request, &err), GESSO_BUSY, "queue is full");
    options.client = first;
    options.draft_kind = GESSO_DRAFT_NONE; /* rejected drafts would count as rows */
    CHECK_OK(gesso_submit(small, &options, &request, &err));
    gesso_prompt_free(p);
    gesso_client_close(small, first);
    gathered g = finish(request);
    assert_string_equal(buffer_text(&g.text), json_text(fact, "text"));
    CHECK_OK(gesso_client_open(small, &third, &err));

    /* A pass for the prompt, and one for each token of the reply. The last of those draws the stop id. */
    gesso_stats stats;
    gesso_model_stats(small, &stats, sizeof stats);
    assert_int_equal(stats.passes, 1 + g.token_count);
    assert_int_equal(stats.batched_tokens, g.end.prompt_tokens + g.token_count);
    assert_true(stats.prefix_misses == 1 && !stats.waiting && stats.device_error.kind == GESSO_OK);
    gathered_free(&g);
    gesso_client_close(small, second);
    gesso_client_close(small, third);
    gesso_model_close(small);
}

/* ---- Scoring ---- */

static bool stop_at_once(void *context, size_t done, size_t total) {
    (void)done;
    *(size_t *)context = total;
    return false;
}

static void test_scores_are_the_references_logprobs(void **state) {
    (void)state;
    enum { TOP = 3 };
    int32_t ids[TOKENS_MAX];
    const size_t prompt = read_ids("prompt_ids", ids), length = prompt + read_ids("generated", ids + prompt);
    const int32_t *const sequences[] = {ids, ids, ids, ids};
    const size_t lengths[] = {1, length, 1, length}, starts[] = {1, length + 2};
    gesso_score_options options = GESSO_SCORE_OPTIONS(.sequences = sequences, .lengths = lengths,
                                                      .sequence_count = COUNT(lengths), .top_logprobs = TOP);
    gesso_scores *s = NULL;
    CHECK_OK(gesso_score(model, &options, &s, &err));
    assert_true(s->token_count == 2 * length + 2 && s->top_logprob_count == TOP);
    for (size_t copy = 0; copy < COUNT(starts); copy++) {
        const size_t start = starts[copy];
        assert_true(isnan(s->logprobs[start - 1]) && isnan(s->logprobs[start]) &&
                    s->top_logprobs[start * TOP].id == -1);
        for (size_t step = 0; step < length - prompt; step++) {
            const size_t at = start + prompt + step;
            const json_t *best = json_array_get(json_member(fact, "top_ids"), step);
            const json_t *want = json_array_get(json_member(fact, "top_logprobs"), step);
            for (size_t rank = 0; rank < TOP; rank++) {
                const gesso_logprob got = s->top_logprobs[at * TOP + rank];
                assert_int_equal(got.id, json_integer_value(json_array_get(best, rank)));
                CHECK(fabs(got.logprob - json_number_value(json_array_get(want, rank))) <= 2e-3, "step %zu", step);
            }
            CHECK(fabs(s->logprobs[at] - json_number_value(json_array_get(want, 0))) <= 2e-3, "step %zu", step);
        }
    }
    gesso_free(s);

    size_t total = 0;
    options.progress = (gesso_progress){stop_at_once, &total};
    CHECK_FAILS(gesso_score(model, &options, &s, &err), GESSO_BUSY, "stopped");
    assert_true(!s && total == 2);
    options.top_logprobs = GESSO_TOP_LOGPROBS_MAX + 1;
    CHECK_FAILS(gesso_score(model, &options, &s, &err), GESSO_INVALID, "top_logprobs");
    options = GESSO_SCORE_OPTIONS(.sequences = sequences, .lengths = (size_t[]){0}, .sequence_count = 1);
    CHECK_FAILS(gesso_score(model, &options, &s, &err), GESSO_INVALID, "sequences[0] is empty");
}

/* ---- What a model is ---- */

static void test_features_and_checks(void **state) {
    (void)state;
    CHECK_OK(gesso_model_supports(model, GESSO_FEATURE_CHAT, &err));
    CHECK_OK(gesso_model_supports(model, GESSO_FEATURE_THINKING, &err));
    CHECK_FAILS(gesso_model_supports(model, GESSO_FEATURE_INFILL, &err), GESSO_UNSUPPORTED, "fill-in-the-middle");
    assert_int_equal(gesso_model_describe(model)->kind, GESSO_MODEL_AUTOREGRESSIVE);

    gesso_model_options options =
        GESSO_MODEL_OPTIONS(.path = "tests/models/tiny-diffusion/config.json", .synthetic = true, .device = "cpu");
    CHECK_OK(gesso_model_check(&options, &err));
    gesso_model *synthetic = open_model(options);
    assert_int_equal(gesso_model_describe(synthetic)->kind, GESSO_MODEL_DIFFUSION);
    CHECK_FAILS(gesso_model_supports(synthetic, GESSO_FEATURE_TEXT, &err), GESSO_UNSUPPORTED, "no tokenizer");
    gesso_scores *s = NULL;
    const gesso_score_options two = GESSO_SCORE_OPTIONS(.sequences = (const int32_t *[]){(int32_t[]){BOS, TURN_END}},
                                                        .lengths = (size_t[]){2}, .sequence_count = 1);
    CHECK_FAILS(gesso_score(synthetic, &two, &s, &err), GESSO_UNSUPPORTED, "diffusion");
    gesso_model_close(synthetic);
    options.memory_budget = 1024;
    CHECK(gesso_model_check(&options, &err) != GESSO_OK, "the model cannot fit in a kilobyte");
}

static void test_decisions_in_detail(void **state) {
    (void)state;
    static const char sound[] =
        "{\"state\": \"Hi\", \"questions\": {\"q\": {\"type\": \"noul\", \"instructions\": \"Is it a greeting?\"}}}";
    gesso_decision *d = NULL;
    char *reply = NULL;
    CHECK_OK(gesso_decide(NULL, &GESSO_DECIDE_OPTIONS(.request = sound), &reply, &err));
    assert_null(reply);
    CHECK_OK(gesso_decide(model, &GESSO_DECIDE_OPTIONS(.request = sound), &reply, &err));
    CHECK_OK(gesso_decide_detailed(model, &GESSO_DECIDE_OPTIONS(.request = sound), &d, &err));
    assert_string_equal(d->json, reply);
    json_t *parsed = json_loadb(d->json, d->json_length, 0, NULL);
    assert_true(d->input_tokens &&
                (json_int_t)d->input_tokens == json_number(json_member(parsed, "usage"), "input_tokens"));
    json_decref(parsed);
    gesso_free(reply);
    gesso_free(d);

    CHECK_FAILS(gesso_decide_detailed(model, &GESSO_DECIDE_OPTIONS(.request = sound, .require_model = true), &d, &err),
                GESSO_INVALID, "model");
    assert_true(d->fault == GESSO_DECISION_FAULT_FIELDS && strstr(d->json, "[\"body\",\"model\"]"));
    gesso_free(d);
    CHECK_FAILS(gesso_decide_detailed(model, &GESSO_DECIDE_OPTIONS(.request = "{"), &d, &err), GESSO_INVALID, "JSON");
    assert_null(d);
}

int main(void) {
    json_t *file = read_json("tests/models/expected/tiny-gemma4.generation.json");
    fact = json_array_get(json_member(file, "cases"), 0);
    model = open_model(GESSO_MODEL_OPTIONS(.path = NULL));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_form_gives_the_reference_prompt),
        cmocka_unit_test(test_tokens_spell_their_text),
        cmocka_unit_test(test_bad_prompts),
        cmocka_unit_test(test_reply_i_has_the_seed_plus_i),
        cmocka_unit_test(test_a_client_keeps_its_room_in_the_queue),
        cmocka_unit_test(test_scores_are_the_references_logprobs),
        cmocka_unit_test(test_features_and_checks),
        cmocka_unit_test(test_decisions_in_detail),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    gesso_model_close(model);
    json_decref(file);
    return failed;
}
