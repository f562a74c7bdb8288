/* The public API on the tiny models, against the references in tests/models/expected. */
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "support/check.h"
#include "support/events.h"

typedef struct {
    gesso_model *model;
    json_t *cases;
    bool denoises;
} subject;

static subject subjects[2];
static subject *const diffusion = &subjects[0], *const autoregressive = &subjects[1];

static const char *member_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_member(object, key));
    return text ? text : "";
}

/* The first case whose name starts so. The diffusion model's first are those of confidence-threshold. */
static const json_t *find_case(const subject *s, const char *name) {
    for (size_t i = 0; i < json_array_size(s->cases); i++)
        if (!strncmp(member_text(json_array_get(s->cases, i), "name"), name, strlen(name)))
            return json_array_get(s->cases, i);
    check_failed(__FILE__, __LINE__, "there is no case %s", name);
}

static char *chat_of(const json_t *c) {
    json_t *chat = json_pack("{sOsO*sb}", "messages", json_member(c, "messages"), "tools", json_member(c, "tools"),
                             "enable_thinking", json_is_true(json_member(c, "thinking")));
    char *text = json_dumps(chat, 0);
    json_decref(chat);
    return text;
}

static gesso_request_options defaults(const subject *s) {
    gesso_request_options options;
    gesso_request_defaults(s->model, &options, sizeof options);
    options.temperature = 0;
    options.diffusion_sampler = GESSO_SAMPLER_CONFIDENCE_THRESHOLD;
    options.max_tokens = 1024;
    options.seed = 1;
    return options;
}

/* As a chat, unless the options have a prompt. */
static gesso_request *submit(const subject *s, const char *name, gesso_request_options options) {
    const json_t *c = find_case(s, name);
    char *chat = chat_of(c);
    if (!options.prompt) options.chat = chat;
    options.seed = (uint64_t)json_integer_value(json_member(c, "seed"));
    gesso_error err = {0};
    gesso_request *request = NULL;
    CHECK_OK(gesso_submit(s->model, &options, &request, &err));
    free(chat);
    return request;
}

static void finish(gesso_request *request, gathered *g) {
    while (!g->ended) gather(g, gesso_request_next(request, -1));
    assert_null(gesso_request_next(request, -1));
    assert_int_equal(g->end.generated_tokens, g->token_count - g->uncounted);
    gesso_request_free(request);
}

static void check_ids(const json_t *want, const int32_t *ids, size_t count) {
    assert_int_equal(count, json_array_size(want));
    for (size_t i = 0; i < count; i++) assert_int_equal(ids[i], json_integer_value(json_array_get(want, i)));
}

/* A case's text, past any thought. */
static const char *answer_of(const json_t *c) {
    const char *text = member_text(c, "text"), *close = strstr(text, "<channel|>");
    return close ? close + strlen("<channel|>") : text;
}

static void test_chats_become_the_reference_prompts(void **state) {
    const subject *s = *state;
    json_t *c;
    size_t index;
    json_array_foreach (s->cases, index, c) {
        if (json_member(c, "image") || *member_text(c, "suffix")) continue;
        gesso_error err = {0};
        char *chat = chat_of(c), *prompt = NULL, *decoded = NULL;
        int32_t *ids = NULL;
        size_t length = 0, count = 0;
        CHECK_OK(gesso_render_chat(s->model, chat, &prompt, &length, &err));
        assert_string_equal(prompt, member_text(c, "prompt"));
        CHECK_OK(gesso_tokenize(s->model, prompt, length, false, &ids, &count, &err));
        check_ids(json_member(c, "prompt_ids"), ids, count);
        CHECK_OK(gesso_detokenize(s->model, ids, count, &decoded, NULL, &err));
        assert_string_equal(decoded, prompt);
        gesso_free(decoded);
        gesso_free(ids);
        gesso_free(prompt);
        free(chat);
    }
    assert_true(index > 0);
}

static void test_thoughts_and_calls(void **state) {
    const subject *s = *state;
    gathered g = {0};
    finish(submit(s, "thinking", defaults(s)), &g);
    assert_string_equal(buffer_text(&g.thought), "Start at 3 and count up 2 more. That gives 5.");
    assert_string_equal(buffer_text(&g.text), "3 plus 2 is 5.");
    check_ids(json_member(find_case(s, "thinking"), "generated"), g.tokens, g.token_count);
    assert_int_equal(g.end.finish, GESSO_FINISH_STOP);
    assert_int_equal(g.end.prompt_tokens, json_array_size(json_member(find_case(s, "thinking"), "prompt_ids")));
    assert_int_equal(g.blocks, s->denoises);
    assert_int_equal(g.drafts, 0);
    gathered_free(&g);

    finish(submit(s, "tool_call", defaults(s)), &g);
    assert_string_equal(buffer_text(&g.calls), "get_weather {\"city\":\"Madrid\",\"days\":2}\n");
    assert_int_equal(g.text.length + g.thought.length, 0);
    assert_int_equal(g.end.finish, GESSO_FINISH_TOOL_CALLS);
    assert_int_equal(g.end.stop_id, 50);
    gathered_free(&g);
}

static void test_raw_prompts_and_hidden_ids(void **state) {
    const subject *s = *state;
    const json_t *c = find_case(s, "thinking");
    gesso_request_options options = defaults(s);
    options.prompt = member_text(c, "prompt");
    gathered g = {0};
    finish(submit(s, "thinking", options), &g);
    assert_string_equal(buffer_text(&g.text), member_text(c, "text"));
    assert_int_equal(g.end.prompt_tokens, json_array_size(json_member(c, "prompt_ids")));
    gathered_free(&g);

    options.hidden_ids = (const int32_t[]){101, 100};
    options.hidden_id_count = 2;
    finish(submit(s, "thinking", options), &g);
    assert_string_equal(buffer_text(&g.text), "thought\nStart at 3 and count up 2 more. That gives 5.3 plus 2 is 5.");
    check_ids(json_member(c, "generated"), g.tokens, g.token_count);
    gathered_free(&g);
}

static void test_stops_and_limits(void **state) {
    const subject *s = *state;
    gesso_request_options options = defaults(s);
    options.stop_strings = (const char *const[]){"never", "ance is P"};
    options.stop_string_count = 2;
    gesso_request *request = submit(s, "fact", options);
    gathered g = {0};
    while (!g.ended) gather(&g, gesso_request_next(request, -1));
    assert_string_equal(buffer_text(&g.text), "The capital of Fr");
    assert_string_equal(g.end.stop_string, "ance is P");
    assert_true(g.end.finish == GESSO_FINISH_STOP && g.end.stop_id == -1);
    assert_true(g.token_count < json_array_size(json_member(find_case(s, "fact"), "generated")));
    finish(request, &g);
    gathered_free(&g);

    options = defaults(s);
    options.ignore_eos = true;
    options.max_tokens = 30;
    finish(submit(s, "fact", options), &g);
    assert_true(g.end.finish == GESSO_FINISH_LENGTH && g.end.generated_tokens == 30);
    gathered_free(&g);
}

static void test_drafts_through_the_descriptor(void **state) {
    (void)state;
    gesso_request_options options = defaults(diffusion);
    options.drafts = true;
    gesso_request *request = submit(diffusion, "story", options);
    struct pollfd waiting = {.fd = gesso_request_descriptor(request), .events = POLLIN};
    gathered g = {0};
    while (!g.ended && poll(&waiting, 1, -1) == 1) gather(&g, gesso_request_next(request, 0));
    assert_true(g.ended && g.drafts >= 1 && g.drafts <= g.steps);
    assert_string_equal(buffer_text(&g.text), answer_of(find_case(diffusion, "story")));
    finish(request, &g);
    gathered_free(&g);
}

static void test_cancel(void **state) {
    const subject *s = *state;
    gesso_request_options endless = defaults(s);
    endless.ignore_eos = true;
    endless.max_tokens = 0;
    gesso_request_free(submit(s, "long", endless)); /* abandoned unread */
    gesso_request *request = submit(s, "long", endless);
    gathered g = {0};
    gather(&g, gesso_request_next(request, -1));
    gesso_request_cancel(request);
    gesso_request_cancel(request);
    finish(request, &g);
    assert_int_equal(g.end.finish, GESSO_FINISH_CANCELLED);
    gathered_free(&g);
}

typedef struct {
    const subject *s;
    const char *name;
    gathered result;
    pthread_t thread;
} client;

static void *run_client(void *context) {
    client *c = context;
    finish(submit(c->s, c->name, defaults(c->s)), &c->result);
    return NULL;
}

static void test_concurrent_requests(void **state) {
    static const char *const names[] = {"fact", "list", "json", "unicode", "memory", "tool_answer"};
    client clients[COUNT(names)];
    for (size_t i = 0; i < COUNT(names); i++) {
        clients[i] = (client){.s = *state, .name = names[i]};
        assert_int_equal(pthread_create(&clients[i].thread, NULL, run_client, &clients[i]), 0);
    }
    for (size_t i = 0; i < COUNT(names); i++) pthread_join(clients[i].thread, NULL);
    for (size_t i = 0; i < COUNT(names); i++) {
        assert_string_equal(buffer_text(&clients[i].result.text), answer_of(find_case(*state, names[i])));
        gathered_free(&clients[i].result);
    }
}

#define CHECK_REFUSED(change, kind, words)                                                                             \
    do {                                                                                                               \
        gesso_request_options o = defaults(autoregressive);                                                            \
        o.prompt = "Hello";                                                                                            \
        change;                                                                                                        \
        gesso_request *request = NULL;                                                                                 \
        gesso_error err = {0};                                                                                         \
        CHECK_FAILS(gesso_submit(autoregressive->model, &o, &request, &err), kind, words);                             \
        assert_null(request);                                                                                          \
        assert_int_equal(gesso_submit(autoregressive->model, &o, &request, NULL), kind);                               \
    } while (0)

static void test_bad_requests(void **state) {
    (void)state;
    const int32_t outside[] = {-1};
    const char *const empty[] = {""}, *const broken[] = {"\xC3"};
    CHECK_REFUSED(o.size = 0, GESSO_INVALID, "set `size`");
    CHECK_REFUSED(o.prompt = NULL, GESSO_INVALID, "exactly one of");
    CHECK_REFUSED(o.chat = "[]", GESSO_INVALID, "exactly one of");
    CHECK_REFUSED(o.prompt = "\xFF", GESSO_INVALID, "UTF-8");
    CHECK_REFUSED((o.prompt = NULL, o.chat = "{"), GESSO_INVALID, "not valid JSON");
    CHECK_REFUSED((o.prompt = NULL, o.prompt_ids = outside, o.prompt_id_count = 1), GESSO_INVALID, "-1");
    CHECK_REFUSED((o.hidden_ids = outside, o.hidden_id_count = 1), GESSO_INVALID, "hidden_ids has the id -1");
    CHECK_REFUSED(o.stop_id_count = 1, GESSO_INVALID, "stop_ids is NULL");
    CHECK_REFUSED((o.stop_strings = empty, o.stop_string_count = 1), GESSO_INVALID, "must not be empty");
    CHECK_REFUSED((o.stop_strings = broken, o.stop_string_count = 1), GESSO_INVALID, "UTF-8");
    CHECK_REFUSED(o.temperature = -1, GESSO_INVALID, "temperature");
}

static void test_older_and_newer_structs(void **state) {
    (void)state;
    gesso_model *model = diffusion->model;
    gesso_error err = {0};
    gesso_request *request = NULL;
    gathered g = {0};

    /* On the heap, so that the sanitizers see any access beyond it. */
    const size_t short_size = offsetof(gesso_request_options, diffusion_sampler);
    void *older = malloc(short_size);
    assert_non_null(older);
    const char *prompt = member_text(find_case(diffusion, "fact"), "prompt");
    gesso_request_defaults(model, older, short_size);
    memcpy((char *)older + offsetof(gesso_request_options, prompt), &prompt, sizeof prompt);
    CHECK_OK(gesso_submit(model, older, &request, &err));
    free(older);
    finish(request, &g);
    assert_string_equal(buffer_text(&g.text), member_text(find_case(diffusion, "fact"), "text"));
    gathered_free(&g);

    struct {
        gesso_request_options options;
        uint64_t later_member;
    } newer = {.later_member = 7};
    gesso_request_defaults(model, (void *)&newer, sizeof newer);
    newer.options.prompt = prompt;
    CHECK_OK(gesso_submit(model, (void *)&newer, &request, &err));
    gesso_request_free(request);
    newer.later_member = 1;
    CHECK_FAILS(gesso_submit(model, (void *)&newer, &request, &err), GESSO_UNSUPPORTED, "lacks");
}

static void check_serves_only(gesso_model_options opening, gesso_request_options asking, const char *words) {
    gesso_error err = {0};
    gesso_model *model = NULL;
    gesso_request *request = NULL;
    gathered g = {0};
    CHECK_OK(gesso_model_open(&opening, &model, &err));
    asking.max_tokens = 3;
    asking.ignore_eos = true;
    CHECK_OK(gesso_submit(model, &asking, &request, &err));
    finish(request, &g);
    assert_true(g.token_count == 3 && (g.text.length > 0) == (asking.prompt != NULL));
    gathered_free(&g);
    asking = defaults(autoregressive);
    asking.chat = "[{\"role\": \"user\", \"content\": \"Hello\"}]";
    CHECK_FAILS(gesso_submit(model, &asking, &request, &err), GESSO_UNSUPPORTED, words);
    gesso_model_close(model);
}

static void test_a_synthetic_model_takes_ids(void **state) {
    (void)state;
    gesso_request_options options = defaults(autoregressive);
    options.prompt_ids = (const int32_t[]){2, 300};
    options.prompt_id_count = 2;
    check_serves_only(
        GESSO_MODEL_OPTIONS(.path = "tests/models/tiny-gemma4/config.json", .synthetic = true, .device = "cpu"),
        options, "no tokenizer");
}

static void test_a_model_without_a_template_takes_text(void **state) {
    (void)state;
    static const char *const files[] = {"config.json", "model.safetensors", "tokenizer.json"};
    char folder[] = "/tmp/gesso-api-XXXXXX", source[PATH_MAX], target[PATH_MAX], links[COUNT(files)][PATH_MAX];
    gesso_error err = {0};
    CHECK(mkdtemp(folder) && realpath("tests/models/tiny-gemma4", source), "cannot make a folder");
    for (size_t i = 0; i < COUNT(files); i++) {
        CHECK_OK(path_join(target, source, files[i], &err));
        CHECK_OK(path_join(links[i], folder, files[i], &err));
        assert_int_equal(symlink(target, links[i]), 0);
    }
    gesso_request_options options = defaults(autoregressive);
    options.prompt = member_text(find_case(autoregressive, "fact"), "prompt");
    check_serves_only(GESSO_MODEL_OPTIONS(.path = folder, .device = "cpu"), options, "no chat template");
    for (size_t i = 0; i < COUNT(files); i++) unlink(links[i]);
    rmdir(folder);

    gesso_model *model = NULL;
    CHECK_FAILS(gesso_model_open(&GESSO_MODEL_OPTIONS(.path = source, .chat_template = "missing.jinja"), &model, &err),
                GESSO_NOT_FOUND, "missing.jinja");
}

static void open_subject(subject *s, const char *folder, const char *expected) {
    gesso_error err = {0};
    CHECK_OK(gesso_model_open(
        &GESSO_MODEL_OPTIONS(.path = folder, .precision = GESSO_PRECISION_EXACT, .threads = 2, .context = 2048),
        &s->model, &err));
    json_t *file = read_json(expected);
    s->cases = json_incref(json_member(file, "cases"));
    s->denoises = gesso_model_describe(s->model)->canvas_length > 0;
    json_decref(file);
}

#define ON_BOTH(test)                                                                                                  \
    {#test ", diffusion", test, NULL, NULL, diffusion}, { #test ", autoregressive", test, NULL, NULL, autoregressive }

int main(void) {
    open_subject(diffusion, "tests/models/tiny-diffusion", "tests/models/expected/tiny-diffusion.generation.json");
    open_subject(autoregressive, "tests/models/tiny-gemma4", "tests/models/expected/tiny-gemma4.generation.json");
    const struct CMUnitTest tests[] = {
        ON_BOTH(test_chats_become_the_reference_prompts),
        ON_BOTH(test_thoughts_and_calls),
        ON_BOTH(test_raw_prompts_and_hidden_ids),
        ON_BOTH(test_stops_and_limits),
        ON_BOTH(test_cancel),
        ON_BOTH(test_concurrent_requests),
        cmocka_unit_test(test_drafts_through_the_descriptor),
        cmocka_unit_test(test_bad_requests),
        cmocka_unit_test(test_older_and_newer_structs),
        cmocka_unit_test(test_a_synthetic_model_takes_ids),
        cmocka_unit_test(test_a_model_without_a_template_takes_text),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    for (size_t i = 0; i < COUNT(subjects); i++) {
        gesso_model_close(subjects[i].model);
        json_decref(subjects[i].cases);
    }
    return failed;
}
