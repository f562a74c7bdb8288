/* Whole replies from the engine, against those that mlx-vlm and transformers recorded. */
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/engine/engine.h"
#include "support/session.h"

enum { TOKENS_MAX = 2048, BLOCKS_MAX = 16, CASES_MAX = 64 };

/* Under AddressSanitizer the kernels are thirty times slower, so only a few of the cases run. */
#ifdef __SANITIZE_ADDRESS__
enum { CASE_STRIDE = 14 };
#else
enum { CASE_STRIDE = 1 };
#endif

typedef struct {
    const json_t *recorded;
    int32_t tokens[TOKENS_MAX];
    size_t count, blocks;
    size_t widths[BLOCKS_MAX], steps[BLOCKS_MAX];
    size_t settled[BLOCKS_MAX][48], drafts;
    gesso_end end;
    sem_t ended;
} reply;

static bool on_tokens(void *context, const int32_t *ids, size_t *count, const gesso_block *block) {
    reply *r = context;
    if (r->count + *count > TOKENS_MAX || r->blocks + 1 == BLOCKS_MAX) return false;
    memcpy(r->tokens + r->count, ids, *count * sizeof *ids);
    r->count += *count;
    r->drafts = 0;
    if (!block) return true;
    r->widths[r->blocks] = block->canvas_length;
    r->steps[r->blocks++] = block->steps;
    return true;
}

static void on_draft(void *context, const int32_t *best, const bool *settled, size_t width) {
    (void)best;
    reply *r = context;
    for (size_t i = 0; i < width; i++) r->settled[r->blocks][r->drafts] += settled[i];
    r->drafts++;
}

static void on_end(void *context, const gesso_end *end) {
    reply *r = context;
    r->end = *end;
    sem_post(&r->ended);
}

static size_t size_of(const json_t *object, const char *key) {
    return (size_t)json_integer_value(json_member(object, key));
}

static bool text_is(const json_t *object, const char *key, const char *text) {
    return json_member(object, key) && strcmp(json_string_value(json_member(object, key)), text) == 0;
}

static engine_ticket submit(engine *e, const json_t *recorded, reply *r) {
    *r = (reply){.recorded = recorded};
    sem_init(&r->ended, 0, 0);
    const json_t *settings = json_member(recorded, "settings");
    int32_t *prompt = ids_from_json(json_member(recorded, "prompt_ids"));
    int32_t *stop_ids = ids_from_json(json_member(settings, "stop_ids"));
    gesso_request_options o = engine_request_defaults(e);
    o.prompt_ids = prompt;
    o.prompt_id_count = json_array_size(json_member(recorded, "prompt_ids"));
    o.stop_ids = stop_ids;
    o.stop_id_count = json_array_size(json_member(settings, "stop_ids"));
    o.seed = size_of(recorded, "seed");
    o.temperature = (float)json_number_value(json_member(settings, "temperature"));
    o.max_tokens = settings ? size_of(settings, "max_tokens") : 1024;
    o.diffusion_sampler = text_is(settings, "sampler", "entropy-bound") ? GESSO_SAMPLER_ENTROPY_BOUND
                                                                        : GESSO_SAMPLER_CONFIDENCE_THRESHOLD;
    o.max_canvas_length = size_of(settings, "max_canvas");
    o.max_denoising_steps = size_of(settings, "max_steps");
    o.empty_retries = 0;
    o.drafts = true;
    gesso_error err;
    engine_ticket ticket = 0;
    const image_format *format = NULL;
    engine_image_format(e, &format, NULL);
    const placed_image shown = recorded_image(recorded, format);
    CHECK_OK(engine_submit(e, &o, &shown, shown.image != NULL, &(listener){r, on_tokens, on_draft, .end = on_end},
                           &ticket, &err));
    image_release(shown.image);
    free(stop_ids);
    free(prompt);
    return ticket;
}

static void check_steps(const reply *r, const char *name) {
    const json_t *blocks = json_member(r->recorded, "blocks");
    const bool reveals = text_is(json_member(r->recorded, "settings"), "sampler", "confidence-threshold");
    CHECK(r->blocks == json_array_size(blocks), "%s: %zu blocks", name, r->blocks);
    for (size_t b = 0; b < r->blocks; b++) {
        const json_t *block = json_array_get(blocks, b);
        CHECK(r->widths[b] == size_of(block, "canvas_length") && r->steps[b] == size_of(block, "steps"),
              "%s: block %zu had %zu tokens and %zu steps", name, b, r->widths[b], r->steps[b]);
        /* The last draft shows the finished block, all settled. */
        for (size_t step = 0, want = 0; step + 1 < r->steps[b]; step++) {
            want =
                (reveals ? want : 0) + (size_t)json_integer_value(json_array_get(json_member(block, "accepted"), step));
            CHECK(r->settled[b][step] == want, "%s: block %zu, step %zu settled %zu, not %zu", name, b, step,
                  r->settled[b][step], want);
        }
    }
}

static void check_reply(reply *r, bool step_for_step) {
    sem_wait(&r->ended);
    sem_destroy(&r->ended);
    const char *name = json_string_value(json_member(r->recorded, "name"));
    const json_t *want = json_member(r->recorded, "generated");
    CHECK(r->end.finish != GESSO_FINISH_ERROR, "%s: %s", name, r->end.error.message);
    for (size_t i = 0; i < size_min(r->count, json_array_size(want)); i++)
        CHECK(r->tokens[i] == json_integer_value(json_array_get(want, i)), "%s: token %zu is %d", name, i,
              r->tokens[i]);
    CHECK(r->count == json_array_size(want) && r->end.generated_tokens == r->count, "%s: %zu tokens", name, r->count);
    const bool stopped = text_is(r->recorded, "finish_reason", "stop");
    CHECK(r->end.finish == (stopped ? GESSO_FINISH_STOP : GESSO_FINISH_LENGTH), "%s: finish %d", name, r->end.finish);
    CHECK(r->end.stop_id == (stopped ? (int32_t)size_of(r->recorded, "stop_token") : -1), "%s: stop id", name);
    if (step_for_step) check_steps(r, name);
}

/* Whether the reply must come out as recorded. Only `exact` follows the close calls. */
static bool is_binding(const json_t *recorded, bool exact) {
    if (json_member(recorded, "min_margin")) return exact || json_number_value(json_member(recorded, "min_margin")) > 1;
    return json_is_true(json_member(recorded, exact ? "steady" : "robust"));
}

/* Submits every case at once, so that prompts, steps and commits share passes. */
static void check_model(gesso_model_options options, const char *name) {
    char folder[128], path[128];
    snprintf(folder, sizeof folder, "tests/models/%s", name);
    snprintf(path, sizeof path, "tests/models/expected/%s.generation.json", name);
    options.path = folder;
    const bool exact = options.precision == GESSO_PRECISION_EXACT;
    gesso_error err;
    engine *e = NULL;
    CHECK_OK(engine_open(&options, &e, &err));
    json_t *file = read_json(path);
    static reply replies[CASES_MAX];
    size_t index = 0, binding = 0, count = 0;
    const json_t *recorded = NULL;
    json_array_foreach (json_member(file, "cases"), index, recorded)
        if (is_binding(recorded, exact) && binding++ % CASE_STRIDE == 0) submit(e, recorded, &replies[count++]);
    for (size_t i = 0; i < count; i++) check_reply(&replies[i], exact);
    print_message("%s: %zu of %zu cases ran, as recorded\n", name, count, binding);
    CHECK(binding >= 10, "there are only %zu cases", binding);
    engine_close(e);
    json_decref(file);
}

static void test_recorded_replies(void **state) {
    setup_require(*state);
    const gesso_model_options options = setup_options(*state, NULL);
    check_model(options, "tiny-diffusion");
    check_model(options, "tiny-diffusion-4bit");
    check_model(options, "tiny-gemma4");
}

/* With room for little more than one request, the others wait or lose their pages, and no reply changes. */
static void test_a_full_cache_changes_no_reply(void **state) {
    (void)state;
    gesso_model_options options = setup_options(&setup_exact, "tests/models/tiny-gemma4");
    options.context = 2048;
    options.prefill_step_size = 64;
    session s;
    session_open(&s, &options);
    const model_footprint bytes = model_measure(s.model, s.place.be, &s.place.limits);
    options.memory_budget = bytes.weights + bytes.scratch + kv_cache_bytes_for(&s.place.pages, 2048, 64);
    session_close(&s);
    check_model(options, "tiny-gemma4");

    gesso_error err;
    engine *e = NULL;
    options.memory_budget--;
    CHECK_FAILS(engine_open(&options, &e, &err), GESSO_NO_MEMORY, "is the memory budget");
}

static void test_cancel_ends_running_and_waiting_requests(void **state) {
    (void)state;
    gesso_model_options options = setup_options(&setup_exact, "tests/models/tiny-diffusion");
    options.max_requests = 1;
    gesso_error err;
    engine *e = NULL;
    CHECK_OK(engine_open(&options, &e, &err));
    json_t *file = read_json("tests/models/expected/tiny-diffusion.generation.json");
    const json_t *cases = json_member(file, "cases"), *saga = json_array_get(cases, 15);
    CHECK(text_is(saga, "name", "saga/entropy-bound"), "the cases have moved");
    static reply running, waiting, after;
    const engine_ticket tickets[] = {submit(e, saga, &running), submit(e, saga, &waiting)};
    submit(e, json_array_get(cases, 0), &after);
    engine_cancel(e, tickets[1]);
    engine_cancel(e, tickets[0]);
    check_reply(&after, true);
    engine_cancel(e, tickets[0]); /* it has ended */
    engine_close(e);
    CHECK(running.end.finish == GESSO_FINISH_CANCELLED, "the running request went on");
    CHECK(waiting.end.finish == GESSO_FINISH_CANCELLED && !waiting.drafts, "the waiting request ran");
    json_decref(file);
}

#define ON(where)                                                                                                      \
    { "recorded replies: " #where, test_recorded_replies, NULL, NULL, (void *)&setup_##where }

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {ON(exact),
                                       ON(cpu),
                                       ON(sm90),
                                       ON(sm80),
                                       cmocka_unit_test(test_a_full_cache_changes_no_reply),
                                       cmocka_unit_test(test_cancel_ends_running_and_waiting_requests)};
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
