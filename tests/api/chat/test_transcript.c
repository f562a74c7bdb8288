/* From scripted token ids to events, with no model. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "api/chat/transcript.h"
#include "support/check.h"
#include "support/events.h"

typedef struct {
    const char *reply;
    bool raw;
    const char *stops[3], *hidden[3];
    const char *text, *thought, *calls, *stop_string;
    const char *kept; /* the text of the tokens that count, if not all do */
} script;

static const char *or_empty(const char *text) { return text ? text : ""; }

static void check_outcome(const tokenizer *t, const script *s, const gathered *g) {
    assert_string_equal(buffer_text(&g->text), or_empty(s->text));
    assert_string_equal(buffer_text(&g->thought), or_empty(s->thought));
    assert_string_equal(buffer_text(&g->calls), or_empty(s->calls));
    assert_string_equal(or_empty(g->end.stop_string), or_empty(s->stop_string));
    assert_int_equal(g->end.finish, s->calls ? GESSO_FINISH_TOOL_CALLS : GESSO_FINISH_STOP);
    gesso_error err = {0};
    buffer kept = {0};
    CHECK_OK(tokenizer_decode(t, g->tokens, g->token_count, &kept, &err));
    assert_string_equal(buffer_text(&kept), s->kept ? s->kept : s->reply);
    buffer_free(&kept);
}

/* In blocks of every size. */
static void play(const tokenizer *t, script s) {
    gesso_error err = {0};
    token_list reply = {0};
    CHECK_OK(tokenizer_encode(t, s.reply, strlen(s.reply), false, &reply, &err));
    int32_t hidden[COUNT(s.hidden)];
    gesso_request_options options = {.stop_strings = s.stops, .hidden_ids = hidden};
    while (s.stops[options.stop_string_count]) options.stop_string_count++;
    for (size_t i = 0; s.hidden[i]; i++) hidden[options.hidden_id_count++] = tokenizer_find(t, s.hidden[i]);
    for (size_t width = 1; width <= reply.count; width++) {
        event_queue *events = event_queue_new();
        transcript *tr = NULL;
        CHECK_OK(
            transcript_new(t, reply_format_detect("", t), &(prompt){.is_chat = !s.raw}, &options, events, &tr, &err));
        const listener to = transcript_listener(tr, NULL, NULL);
        for (size_t at = 0; at < reply.count; at += width)
            if (!to.tokens(tr, reply.ids + at, &(size_t){size_min(width, reply.count - at)}, NULL)) break;
        to.end(tr, &(gesso_end){.finish = GESSO_FINISH_STOP});
        gathered g = {0};
        while (!g.ended) gather(&g, event_next(events, 0));
        assert_null(event_next(events, -1));
        check_outcome(t, &s, &g);
        gathered_free(&g);
        transcript_free(tr);
        event_queue_free(events);
    }
    free(reply.ids);
}

#define THINKS "<|channel>thought\nOne, two.<channel|>"
#define CALLS "<|tool_call>call:f{a:<|\"|>x, y<|\"|>}<tool_call|>"

static void test_parts(void **state) {
    play(*state, (script){THINKS "é🎨<pad>!" CALLS CALLS, .thought = "One, two.", .text = "é🎨!",
                          .calls = "f {\"a\":\"x, y\"}\nf {\"a\":\"x, y\"}\n"});
    play(*state, (script){THINKS "🎨<pad>" CALLS, .raw = true, .text = THINKS "🎨<pad>" CALLS});
}

static void test_hidden_ids(void **state) {
    play(*state,
         (script){THINKS "Hi", .raw = true, .hidden = {"<channel|>", "<|channel>"}, .text = "thought\nOne, two.Hi"});
    play(*state, (script){THINKS "a\nb", .hidden = {"<channel|>", "\n"}, .thought = "One, two.", .text = "ab"});
}

static void test_stop_strings(void **state) {
    play(*state, (script){"你好世界", .stops = {"好世"}, .text = "你", .stop_string = "好世", .kept = "你好世"});
    play(*state,
         (script){"你你你好世", .stops = {"你你好"}, .text = "你", .stop_string = "你你好", .kept = "你你你好"});
    play(*state,
         (script){"你好世界", .stops = {"你好世界", "世"}, .text = "你好", .stop_string = "世", .kept = "你好世"});
    play(*state, (script){"你好世", .stops = {"世", "好世"}, .text = "你", .stop_string = "好世"});
    play(*state, (script){"你好", .stops = {"好世"}, .text = "你好"});
    play(*state, (script){"你\n", .stops = {"\n"}, .text = "你", .stop_string = "\n"});
    play(*state, (script){THINKS "a" CALLS, .stops = {",", "ab"}, .thought = "One, two.", .text = "a",
                          .calls = "f {\"a\":\"x, y\"}\n"});
}

static bool readable(int descriptor) { return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, 0) == 1; }

static void test_a_slow_reader_gets_the_latest_draft(void **state) {
    (void)state;
    event_queue *q = event_queue_new();
    const int descriptor = event_descriptor(q);
    assert_false(readable(descriptor));
    assert_null(event_next(q, 1));
    for (int32_t step = 0; step < 4; step++) {
        event_stage_draft(q, &step, &(bool){true}, 1);
        assert_true(event_publish(q));
        if (step != 1) continue;
        float step_ms[] = {1, 2};
        event_stage_text(q, GESSO_EVENT_TEXT, "a", 1, NULL);
        event_stage_text(q, GESSO_EVENT_TEXT, "b", 1, NULL);
        event_stage_tokens(q, &step, 1, 0, &(gesso_block){.steps = 2, .step_ms = step_ms});
        assert_true(event_publish(q));
    }
    assert_true(readable(descriptor));
    const gesso_event *event = event_next(q, 0);
    assert_true(event->kind == GESSO_EVENT_TOKENS && event->block->step_ms[1] == 2);
    assert_string_equal(event_next(q, 0)->text, "ab");
    event = event_next(q, 0);
    assert_true(event->kind == GESSO_EVENT_DRAFT && event->tokens[0] == 3);
    assert_false(readable(descriptor));
    event_publish_end(q, &(gesso_end){0});
    assert_true(readable(descriptor));
    assert_int_equal(event_next(q, 0)->kind, GESSO_EVENT_END);
    assert_false(readable(descriptor));
    event_queue_free(q);
}

/* The budget runs out at the first of a character's four byte tokens, and the character is finished. */
static void test_a_budget_cuts_at_the_same_token_in_any_block(void **state) {
    const tokenizer *t = *state;
    static const char text[] = "<|channel>thought\n🎨🎨🎨<channel|>Done.";
    enum { OPENING = 3, CHARACTER = 4, CLOSE = 101 };
    gesso_error err = {0};
    token_list reply = {0};
    CHECK_OK(tokenizer_encode(t, text, strlen(text), false, &reply, &err));
    for (size_t width = 1; width <= reply.count; width++) {
        event_queue *events = event_queue_new();
        transcript *tr = NULL;
        CHECK_OK(transcript_new(t, reply_format_detect("", t), &(prompt){.is_chat = true},
                                &(gesso_request_options){.thinking_budget = CHARACTER + 1}, events, &tr, &err));
        const listener to = transcript_listener(tr, NULL, NULL);
        const int32_t *forced = NULL;
        size_t at = 0, forced_count = 0;
        for (size_t count; !forced_count && at < reply.count; at += count) {
            count = size_min(width, reply.count - at);
            assert_true(to.tokens(tr, reply.ids + at, &count, NULL));
            forced_count = to.interject(tr, &forced);
        }
        CHECK(at == OPENING + 2 * CHARACTER && forced_count == 1 && forced[0] == CLOSE, "cut at %zu", at);
        assert_true(to.tokens(tr, forced, &forced_count, NULL) && !to.interject(tr, &forced));
        to.end(tr, &(gesso_end){.finish = GESSO_FINISH_STOP});
        gathered g = {0};
        while (!g.ended) gather(&g, event_next(events, 0));
        assert_string_equal(buffer_text(&g.thought), "🎨🎨");
        assert_int_equal(g.end.thought_tokens, 2 * CHARACTER);
        gathered_free(&g);
        transcript_free(tr);
        event_queue_free(events);
    }
    free(reply.ids);
}

static int open_tokenizer(void **state) {
    tokenizer *t = NULL;
    const gesso_status status = tokenizer_open("tests/models/tiny-gemma4", &t, NULL);
    *state = t;
    return status != GESSO_OK;
}

static int close_tokenizer(void **state) {
    tokenizer_close(*state);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_parts),
        cmocka_unit_test(test_hidden_ids),
        cmocka_unit_test(test_stop_strings),
        cmocka_unit_test(test_a_budget_cuts_at_the_same_token_in_any_block),
        cmocka_unit_test(test_a_slow_reader_gets_the_latest_draft),
    };
    return cmocka_run_group_tests(tests, open_tokenizer, close_tokenizer);
}
