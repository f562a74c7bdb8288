#include "api/chat/transcript.h"

#include <stdlib.h>
#include <string.h>

#include "api/chat/stops.h"
#include "base/size.h"

struct transcript {
    event_queue *events;
    void (*ended)(void *owner);
    void *owner;
    detokenizer detokenizer;
    reply_format format;
    reply_parser *parser;
    stop_filter stops;
    int32_t *hidden_ids; /* sorted */
    size_t hidden_id_count;
    size_t thought_tokens, thinking_budget;
    token_list thought_end;
    /* With thinking off, a model may still open its reply with these tokens. Cut short once the reply diverges. */
    token_list empty_thought;
    size_t empty_thought_read;
    bool thinking; /* in a thought that has some text */
    enum { WITHIN_BUDGET, MUST_CLOSE, CLOSING } budget_state;
    bool is_chat, called, failed;
    buffer decoded, filtered; /* scratch: before the parser, and after the stop strings */

    bool wants_call_pieces;
    size_t tokens_left; /* of max_tokens */

    bool wants_logprobs;
    size_t top_logprobs;
    token_logprobs logprobs; /* of the next tokens */
    buffer in_text;          /* scratch: a bool for each of them */
};

static int compare_ids(const void *a, const void *b) {
    const int32_t left = *(const int32_t *)a, right = *(const int32_t *)b;
    return (left > right) - (left < right);
}

static void stage_text(transcript *t) {
    event_stage_text(t->events, GESSO_EVENT_TEXT, t->filtered.data, t->filtered.length, NULL);
    buffer_truncate(&t->filtered, 0);
}

/* Stop strings see the text alone. Otherwise "\n" would end a reply inside its own empty thought, or a call. */
static void take_part(void *context, reply_part part, const char *text, size_t length, const char *name) {
    transcript *t = context;
    if (t->stops.matched || t->failed) return; /* after lost text, more text would make a wrong reply */
    if (part == REPLY_CALL_PIECE && !t->wants_call_pieces) return;
    t->thinking = part == REPLY_THOUGHT;
    if (part == REPLY_TEXT)
        stop_filter_push(&t->stops, text, length, &t->filtered);
    else
        stop_filter_flush(&t->stops, &t->filtered);
    stage_text(t);
    if (part == REPLY_TEXT) return;
    static const gesso_event_kind kinds[] = {[REPLY_THOUGHT] = GESSO_EVENT_THOUGHT,
                                             [REPLY_CALL] = GESSO_EVENT_TOOL_CALL,
                                             [REPLY_CALL_PIECE] = GESSO_EVENT_CALL_PIECE};
    event_stage_text(t->events, kinds[part], text, length, name);
    t->called |= part == REPLY_CALL;
}

/* Gemma thinks only if it is told to, and the others unless they are told not to. */
static const char *expected_empty_thought(reply_format format, const prompt *p) {
    const json_t *thinking = json_member(p->chat, "enable_thinking");
    if (reply_starts_in_thought(format, p->text.data, p->text.length)) return NULL;
    if (format.thoughts == THOUGHTS_CHANNEL && !json_is_true(thinking)) return "<|channel>thought\n<channel|>";
    return format.thoughts == THOUGHTS_TAG && json_is_false(thinking) ? "<think>\n\n</think>\n\n" : NULL;
}

static gesso_status set_up(transcript *t, const prompt *p, const gesso_request_options *options, gesso_error *err) {
    for (size_t i = 0; i < options->stop_string_count; i++)
        TRY(stop_filter_add(&t->stops, options->stop_strings[i], err));
    if ((t->hidden_id_count = options->hidden_id_count)) {
        if (!(t->hidden_ids = calloc(t->hidden_id_count, sizeof *t->hidden_ids))) return error_no_memory(err);
        memcpy(t->hidden_ids, options->hidden_ids, t->hidden_id_count * sizeof *t->hidden_ids);
        qsort(t->hidden_ids, t->hidden_id_count, sizeof *t->hidden_ids, compare_ids);
    }
    t->top_logprobs = options->top_logprobs;
    t->wants_logprobs = options->logprobs || t->top_logprobs;
    const char *end = reply_format_thought_end(t->format);
    t->thinking_budget = *end ? options->thinking_budget : 0;
    if (t->thinking_budget)
        TRY(tokenizer_encode(t->detokenizer.tokenizer, end, strlen(end), false, &t->thought_end, err));
    const char *empty = expected_empty_thought(t->format, p);
    if (empty) TRY(tokenizer_encode(t->detokenizer.tokenizer, empty, strlen(empty), false, &t->empty_thought, err));
    t->parser = reply_parser_new(t->format, p->text.data, p->text.length, p->tools, (reply_sink){t, take_part});
    if (!t->parser) return error_no_memory(err);
    if (options->json_schema || options->regex) reply_parser_expect_plain_answer(t->parser);
    if (prompt_forbids_calls(p)) reply_parser_forbid_calls(t->parser);
    t->wants_call_pieces = options->call_pieces;
    t->tokens_left = options->max_tokens ? options->max_tokens : SIZE_MAX;
    return GESSO_OK;
}

gesso_status transcript_new(const tokenizer *t, reply_format format, const prompt *p,
                            const gesso_request_options *options, event_queue *events, transcript **out,
                            gesso_error *err) {
    if (!(*out = calloc(1, sizeof **out))) return error_no_memory(err);
    /* A raw reply continues its prompt, so it keeps a leading space that the tokenizer would drop from a new text. */
    **out =
        (transcript){.events = events, .detokenizer = {.tokenizer = t, .started = !p->is_chat}, .is_chat = p->is_chat};
    if (p->is_chat) (*out)->format = format;
    const gesso_status status = set_up(*out, p, options, err);
    if (status == GESSO_OK) return status;
    transcript_free(*out);
    *out = NULL;
    return status;
}

void transcript_free(transcript *t) {
    if (!t) return;
    reply_parser_free(t->parser);
    stop_filter_free(&t->stops);
    buffer_free(&t->decoded);
    buffer_free(&t->filtered);
    buffer_free(&t->in_text);
    free(t->hidden_ids);
    free(t->thought_end.ids);
    free(t->empty_thought.ids);
    free(t);
}

/* A chat reply shows no special token. Hiding an id never changes how a reply is split, so the format's markers, and
 * whatever is inside a call, reach the parser regardless. */
static bool has_text(const transcript *t, int32_t id) {
    const tokenizer *vocabulary = t->detokenizer.tokenizer;
    const bool hidden = t->hidden_ids && !reply_parser_in_markup(t->parser) &&
                        bsearch(&id, t->hidden_ids, t->hidden_id_count, sizeof id, compare_ids);
    if (!hidden && !(t->is_chat && tokenizer_is_special(vocabulary, id))) return true;
    size_t length = 0;
    const char *text = tokenizer_bytes(vocabulary, id, &length);
    return reply_format_reads(t->format, text, length);
}

static void parse_decoded(transcript *t) {
    t->failed |= !reply_parser_feed(t->parser, buffer_text(&t->decoded), t->decoded.length);
    buffer_truncate(&t->decoded, 0);
}

static bool publish(transcript *t) {
    t->failed |= t->decoded.failed || t->filtered.failed || !event_publish(t->events);
    return !t->failed;
}

/* Counts the token that was just parsed, and returns whether the thought must end after it. */
static bool spends_budget(transcript *t) {
    const bool inside_character = t->detokenizer.stream.held_length > 0;
    t->thinking = reply_parser_in_thought(t->parser) && (t->thinking || inside_character);
    if (!t->thinking || t->budget_state == CLOSING) return false;
    if (++t->thought_tokens < t->thinking_budget || !t->thinking_budget) return false;
    if (inside_character || reply_parser_is_undecided(t->parser)) return false;
    t->budget_state = MUST_CLOSE;
    return true;
}

static size_t on_interject(void *context, const int32_t **ids) {
    transcript *t = context;
    t->budget_state = t->budget_state == MUST_CLOSE ? CLOSING : WITHIN_BUDGET;
    *ids = t->thought_end.ids;
    return t->budget_state == CLOSING ? t->thought_end.count : 0;
}

static size_t count_uncounted(void *context, const int32_t *ids, size_t count) {
    const transcript *t = context;
    const size_t most = size_min(count, t->empty_thought.count - t->empty_thought_read);
    size_t same = 0;
    while (same < most && (!ids || ids[same] == t->empty_thought.ids[t->empty_thought_read + same])) same++;
    return same;
}

void transcript_expect_exact(transcript *t) { reply_parser_expect_exact(t->parser); }

static void on_logprobs(void *context, token_logprobs of_next) { ((transcript *)context)->logprobs = of_next; }

static void on_draft(void *context, const int32_t *best, const bool *settled, size_t width) {
    const transcript *t = context;
    event_stage_draft(t->events, best, settled, width);
    event_publish(t->events); /* the queue remembers a failure, which ends the reply at its next block */
}

static bool is_in_answer(const transcript *t) {
    return !reply_parser_in_thought(t->parser) && !reply_parser_in_markup(t->parser);
}

/* Returns whether the token went into the text. */
static bool read_token(transcript *t, int32_t id) {
    if (!t->detokenizer.tokenizer) return false;
    const bool shown = has_text(t, id), was_in_answer = is_in_answer(t);
    if (shown) detokenizer_push(&t->detokenizer, id, &t->decoded);
    parse_decoded(t);
    return shown && was_in_answer && is_in_answer(t);
}

/* Reads token by token, so that a stop string or a thinking budget cuts a block where it would cut single tokens. */
static bool on_tokens(void *context, const int32_t *ids, size_t *count, const gesso_block *block) {
    transcript *t = context;
    buffer_truncate(&t->in_text, 0);
    for (size_t i = 0; i < *count; i++) {
        const bool in_text = read_token(t, ids[i]);
        if (t->wants_logprobs) buffer_append(&t->in_text, &in_text, sizeof in_text);
        if (t->stops.matched || spends_budget(t)) *count = i + 1;
    }
    const size_t uncounted = count_uncounted(t, ids, *count);
    t->empty_thought_read += uncounted;
    if (uncounted < *count) t->empty_thought.count = t->empty_thought_read;
    t->tokens_left -= size_min(t->tokens_left, *count - uncounted);
    if (t->tokens_left) t->failed |= !reply_parser_stream_call(t->parser);
    event_stage_tokens(t->events, ids, *count, uncounted, block);
    t->failed |= t->in_text.failed;
    if (t->wants_logprobs && !t->failed)
        event_stage_logprobs(t->events, t->logprobs, t->top_logprobs, (const bool *)t->in_text.data);
    t->logprobs = (token_logprobs){0};
    return publish(t) && !t->stops.matched;
}

static void on_end(void *context, const gesso_end *end) {
    transcript *t = context;
    if (t->detokenizer.tokenizer) detokenizer_flush(&t->detokenizer, &t->decoded);
    parse_decoded(t);
    t->failed |= !(end->finish == GESSO_FINISH_STOP ? reply_parser_finish : reply_parser_cut)(t->parser);
    stop_filter_flush(&t->stops, &t->filtered);
    stage_text(t);

    gesso_end result = *end;
    result.thought_tokens = t->thought_tokens;
    if (t->stops.matched && (end->finish == GESSO_FINISH_STOP || end->finish == GESSO_FINISH_LENGTH)) {
        result.finish = GESSO_FINISH_STOP;
        result.stop_id = -1;
        result.stop_string = t->stops.matched;
    }
    if (t->called && result.finish == GESSO_FINISH_STOP) result.finish = GESSO_FINISH_TOOL_CALLS;
    if (!publish(t)) {
        result.finish = GESSO_FINISH_ERROR;
        error_record(&result.error, GESSO_NO_MEMORY, "out of memory while writing the reply");
    }
    event_publish_end(t->events, &result);
    if (t->ended) t->ended(t->owner);
}

listener transcript_listener(transcript *t, void (*ended)(void *owner), void *owner) {
    t->ended = ended;
    t->owner = owner;
    return (listener){t, on_tokens, on_draft, on_end, on_interject, count_uncounted, on_logprobs, .matcher = NULL};
}
