#include "text/reply/reply.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "text/reply/calls.h"
#include "text/reply/harmony.h"
#include "text/reply/shape.h"

typedef struct {
    const char *open, *close;
    const char *inner; /* further markers, run together */
    /* How a call starts if `open` is missing, up to its name. A space stands for any white space. */
    const char *bare;
} markers;

static const markers thought_markers[] = {
    [THOUGHTS_NONE] = {0},
    [THOUGHTS_CHANNEL] = {.open = "<|channel>", .close = "<channel|>"},
    [THOUGHTS_TAG] = {.open = "<think>", .close = "</think>"},
    [THOUGHTS_BRACKETS] = {.open = "[THINK]", .close = "[/THINK]"},
    [THOUGHTS_HARMONY] = {.open = HARMONY_THOUGHT, .close = "<|end|>"},
};

static const markers call_markers[] = {
    [CALLS_NONE] = {0},
    [CALLS_GEMMA] = {"<|tool_call>", "<tool_call|>", "<|\"|>", "call:"},
    [CALLS_JSON] = {"<tool_call>", "</tool_call>", NULL, "{ \"name\" : \""},
    [CALLS_QWEN_XML] = {"<tool_call>", "</tool_call>", "<function=</function><parameter=</parameter>", "<function="},
    [CALLS_PARAM_XML] = {"<function name=", "</function>", "<param name=</param><![CDATA[", "\""},
    [CALLS_LLAMA] = {"<|python_tag|>", NULL, NULL, NULL},
    [CALLS_MISTRAL_LIST] = {"[TOOL_CALLS]", NULL, "[ARGS][CALL_ID]", NULL},
    [CALLS_MISTRAL] = {"[TOOL_CALLS]", NULL, "[ARGS][CALL_ID]", NULL},
    [CALLS_PHI] = {"<|tool_call|>", "<|/tool_call|>", NULL, "[ { \"name\" : \""},
    [CALLS_PYTHON] = {"<|tool_call_start|>", "<|tool_call_end|>", NULL, NULL},
    [CALLS_HARMONY] = {"<|channel|>", "<|call|>", "<|start|><|constrain|>", NULL},
};

/* The markup of a call that is passed on as text. A tag's name is kept, and its ">" becomes a colon. */
static const struct {
    const char *text;
    bool is_named;
} call_markup[] = {{"<function=", true},   {"<function name=", true}, {"<parameter=", true}, {"<param name=", true},
                   {"</function>", false}, {"</parameter>", false},   {"</param>", false},   {"<![CDATA[", false},
                   {"]]>", false},         {"[ARGS]", false}};

/* A call's arguments are streamed from this length on. A shorter call is sent whole, so a client never sees the start
 * of one that then turns out to be text. */
enum { STREAMED_BYTES_LEAST = 48, STREAM_STEP_BYTES = 16, STREAM_STEP_SHARE = 64 };

static const char channel_name[] = "thought";

static bool has_marker(const char *sample, const tokenizer *t, const char *marker) {
    return strstr(sample, marker) || (t && tokenizer_find(t, marker) != NO_TOKEN);
}

/* The first marker that the sample has decides; else the first that is a token. */
static call_notation detect_calls(const char *sample, const tokenizer *t) {
    static const struct {
        const char *marker;
        call_notation calls;
    } signs[] = {
        {"<|python_tag|>", CALLS_LLAMA},       {"<tool_call>", CALLS_JSON}, {"<|tool_call_start|>", CALLS_PYTHON},
        {"<|tool_list_start|>", CALLS_PYTHON}, {"<|/tool|>", CALLS_PHI},    {"[ARGS]", CALLS_MISTRAL},
        {"[TOOL_CALLS]", CALLS_MISTRAL_LIST}};
    if (strstr(sample, "<function=")) return CALLS_QWEN_XML;
    if (strstr(sample, "<function name=")) return CALLS_PARAM_XML;
    if (strstr(sample, "<tool_call>")) return CALLS_JSON;
    if (strstr(sample, "{\"name\": \"f\", \"parameters\":")) return CALLS_LLAMA;
    for (size_t i = 0; i < COUNT(signs); i++)
        if (strstr(sample, signs[i].marker)) return signs[i].calls;
    for (size_t i = 0; i < COUNT(signs); i++)
        if (has_marker(sample, t, signs[i].marker)) return signs[i].calls;
    return CALLS_NONE;
}

reply_format reply_format_detect(const char *sample, const tokenizer *t) {
    if (has_marker(sample, t, "<|channel|>") && has_marker(sample, t, HARMONY_BODY))
        return (reply_format){THOUGHTS_HARMONY, CALLS_HARMONY};
    if (has_marker(sample, t, "<|tool_call>") || has_marker(sample, t, "<|channel>"))
        return (reply_format){THOUGHTS_CHANNEL, CALLS_GEMMA};
    const thought_notation thoughts = has_marker(sample, t, "</think>")   ? THOUGHTS_TAG
                                      : has_marker(sample, t, "[/THINK]") ? THOUGHTS_BRACKETS
                                                                          : THOUGHTS_NONE;
    return (reply_format){thoughts, detect_calls(sample, t)};
}

bool reply_format_reads(reply_format format, const char *token, size_t length) {
    const markers *thoughts = &thought_markers[format.thoughts], *calls = &call_markers[format.calls];
    const char *const all[] = {thoughts->open, thoughts->close, calls->open, calls->close, calls->inner};
    for (size_t i = 0; length > 2 && (token[0] == '<' || token[0] == '[') && i < COUNT(all); i++)
        if (all[i] && memmem(all[i], strlen(all[i]), token, length)) return true;
    return false;
}

const char *reply_format_thought_end(reply_format format) {
    static const char *const ends[] = {[THOUGHTS_NONE] = "",
                                       [THOUGHTS_CHANNEL] = "<channel|>",
                                       [THOUGHTS_TAG] = "\n</think>\n\n",
                                       [THOUGHTS_BRACKETS] = "[/THINK]",
                                       [THOUGHTS_HARMONY] = HARMONY_NEXT};
    return ends[format.thoughts];
}

typedef enum {
    IN_TEXT,
    IN_CHANNEL_NAME,
    IN_HEADER, /* of a message in Harmony */
    IN_THOUGHT,
    IN_CALL,
    IN_UNOPENED_THOUGHT, /* the reply opens with the channel's name alone: a thought, if a marker ends it */
    IN_THOUGHT_CALL,     /* a call inside a thought: a real one, if the thought never closes */
} parser_state;

struct reply_parser {
    reply_format format;
    const markers *thoughts, *calls;
    json_t *tools;
    reply_sink sink;
    bool plain_answer, exact, forbids_calls;

    parser_state state;
    buffer input;     /* from `at` on, not yet passed on */
    size_t at;        /* in a call: where it starts */
    size_t searched;  /* while waiting for a marker: the bytes from `at` in which none is left to try */
    buffer space;     /* white space that is dropped if a marker follows it */
    char previous;    /* the last byte of prose; a newline after a marker */
    bool after_frame; /* white space here follows a marker, and is dropped */
    bool spoke;       /* text has been passed on */
    bool quotes_tags; /* the text has had a <think> of its own */
    bool ended, cut;  /* no more input will come; and the model was stopped */

    bool in_malformed_call, in_tag_name; /* its text is being passed on */
    bool skips_opening;                  /* what is at `at` has been tried, and is prose */
    bool in_list;                        /* the call at `at` follows another in a list */
    tool_call call;
    size_t streamed, next_look; /* bytes of the arguments that were passed on; and of the call, for the next try */
};

reply_markers reply_format_markers(reply_format format) {
    const markers *thoughts = &thought_markers[format.thoughts], *calls = &call_markers[format.calls];
    return (reply_markers){thoughts->open, thoughts->close, calls->open, calls->close};
}

bool reply_starts_in_thought(reply_format format, const char *prompt, size_t prompt_length) {
    const markers *thoughts = &thought_markers[format.thoughts];
    /* A closing marker, or the start of a later turn, would be the last tag instead. */
    const char *tag = thoughts->open && prompt_length ? memrchr(prompt, *thoughts->open, prompt_length) : NULL;
    return tag && at_text((cursor){tag, prompt + prompt_length}, thoughts->open);
}

reply_parser *reply_parser_new(reply_format format, const char *prompt, size_t prompt_length, json_t *tools,
                               reply_sink sink) {
    reply_parser *p = calloc(1, sizeof *p);
    if (!p) return NULL;
    p->format = format;
    p->thoughts = &thought_markers[format.thoughts];
    p->calls = &call_markers[format.calls];
    p->tools = json_incref(tools);
    p->sink = sink;
    p->previous = '\n';
    p->after_frame = reply_starts_in_thought(format, prompt, prompt_length);
    p->state = p->after_frame ? IN_THOUGHT : IN_TEXT;
    return p;
}

void reply_parser_free(reply_parser *p) {
    if (!p) return;
    json_decref(p->tools);
    buffer_free(&p->input);
    buffer_free(&p->space);
    tool_call_free(&p->call);
    free(p);
}

void reply_parser_expect_plain_answer(reply_parser *p) { p->plain_answer = true; }

void reply_parser_expect_exact(reply_parser *p) { p->exact = true; }

void reply_parser_forbid_calls(reply_parser *p) { p->forbids_calls = true; }

bool reply_parser_in_markup(const reply_parser *p) {
    return p->state == IN_CALL || p->state == IN_CHANNEL_NAME || p->state == IN_HEADER;
}

bool reply_parser_in_thought(const reply_parser *p) {
    return p->state == IN_THOUGHT || p->state == IN_THOUGHT_CALL || p->state == IN_UNOPENED_THOUGHT;
}

bool reply_parser_is_undecided(const reply_parser *p) {
    return p->input.length > 0 && p->state != IN_THOUGHT_CALL && p->state != IN_UNOPENED_THOUGHT;
}

/* ---- Prose ---- */

typedef enum { ABSENT, UNDECIDED, PRESENT } presence;

static cursor unread(const reply_parser *p) {
    return (cursor){buffer_text(&p->input) + p->at, buffer_text(&p->input) + p->input.length};
}

static presence marker_at(const reply_parser *p, size_t at, const char *marker) {
    if (!marker) return ABSENT;
    const size_t length = strlen(marker), left = p->input.length - at;
    if (memcmp(buffer_text(&p->input) + at, marker, size_min(length, left)) != 0) return ABSENT;
    return left >= length ? PRESENT : p->ended ? ABSENT : UNDECIDED;
}

static bool may_repair(const reply_parser *p) { return !p->exact && json_array_size(p->tools); }

/* Whether a call of an offered tool starts here, without its opening marker. */
static presence bare_call_at(const reply_parser *p) {
    if (!p->calls->bare || !may_repair(p) || p->in_malformed_call) return ABSENT;
    if (*p->calls->bare != '<' && isalnum((unsigned char)p->previous)) return ABSENT;
    cursor c = unread(p);
    for (const char *wanted = p->calls->bare; *wanted; wanted++) {
        if (*wanted == ' ')
            skip_blanks(&c);
        else if (c.at == c.end)
            return p->ended ? ABSENT : UNDECIDED;
        else if (*c.at++ != *wanted)
            return ABSENT;
    }
    presence found = ABSENT;
    for (size_t i = 0; i < json_array_size(p->tools) && found != PRESENT; i++) {
        const char *name = json_text(tool_function(json_array_get(p->tools, i)), "name");
        const presence named = marker_at(p, (size_t)(c.at - p->input.data), name);
        if (named != ABSENT) found = named;
    }
    return found;
}

/* Passes on the held white space and `text`, in place of the next `length` bytes. */
static void pass_on(reply_parser *p, cursor text, size_t length) {
    const reply_part part = p->state == IN_THOUGHT ? REPLY_THOUGHT : REPLY_TEXT;
    if (p->space.length) p->sink.take(p->sink.context, part, p->space.data, p->space.length, NULL);
    if (text.at < text.end && !p->space.failed) p->sink.take(p->sink.context, part, text.at, cursor_length(text), NULL);
    buffer_truncate(&p->space, 0);
    if (text.at < text.end) p->previous = text.end[-1];
    p->at += length;
    p->after_frame = p->skips_opening = false;
    p->spoke |= part == REPLY_TEXT;
}

static void cross_frame(reply_parser *p, size_t length, parser_state next) {
    buffer_truncate(&p->space, 0);
    p->at += length;
    p->previous = '\n';
    p->after_frame = true;
    p->in_malformed_call = p->in_tag_name = p->skips_opening = false;
    p->state = next;
}

static void wait_in(reply_parser *p, parser_state state) {
    p->state = state;
    p->in_list = false;
    p->searched = p->streamed = p->next_look = 0;
}

/* Goes as far as the next byte that could start a marker or a call. */
static bool take_prose(reply_parser *p) {
    cursor c = unread(p);
    const char *start = c.at++;
    if (is_blank(*start)) {
        if (!p->after_frame) buffer_append_byte(&p->space, *start);
        p->previous = *start;
        p->at++;
        return true;
    }
    take_until(&c, p->in_malformed_call ? "<>[] \n\t\r" : may_repair(p) ? "<[{c\" \n\t\r" : "<[ \n\t\r");
    pass_on(p, (cursor){start, c.at}, (size_t)(c.at - start));
    return true;
}

static presence drop_marker(reply_parser *p, const char *marker) {
    const presence found = marker_at(p, p->at, marker);
    if (found == PRESENT) p->at += strlen(marker);
    return found;
}

/* A call's markers are dropped wherever they stray. Its other markup is only within a call, since an answer may well
 * have XML of its own. Returns PRESENT if it took anything. */
static presence drop_markup(reply_parser *p) {
    const bool closes_like_xml = p->format.calls == CALLS_PARAM_XML && !p->in_malformed_call && !p->after_frame;
    presence found = drop_marker(p, closes_like_xml ? NULL : p->calls->close);
    if (found == PRESENT) p->in_malformed_call = p->in_tag_name = false;
    if (found == ABSENT && p->format.calls == CALLS_GEMMA && (found = drop_marker(p, gemma_quotes.open)) == PRESENT)
        pass_on(p, cursor_over("\""), 0);
    if (found == ABSENT && p->in_tag_name && (found = drop_marker(p, ">")) == PRESENT) {
        pass_on(p, cursor_over(": "), 0);
        p->in_tag_name = false;
    }
    for (size_t i = 0; found == ABSENT && p->in_malformed_call && i < COUNT(call_markup); i++)
        if ((found = drop_marker(p, call_markup[i].text)) == PRESENT) p->in_tag_name = call_markup[i].is_named;
    return found;
}

static presence call_at(const reply_parser *p) {
    const bool thinking = p->state == IN_THOUGHT, channel = p->format.thoughts == THOUGHTS_CHANNEL;
    if (p->skips_opening || (thinking && !channel && !may_repair(p))) return ABSENT;
    if (p->format.calls == CALLS_LLAMA && !thinking && !p->spoke && json_array_size(p->tools) && *unread(p).at == '{')
        return PRESENT;
    const presence marked = marker_at(p, p->at, p->calls->open);
    return marked != ABSENT ? marked : bare_call_at(p);
}

/* In Harmony, all prose goes on until the next header. */
static bool step_message(reply_parser *p) {
    static const char *const starts[] = {"<|end|>", "<|start|>", "<|channel|>", "to=functions."};
    const bool opens_reply = p->state == IN_TEXT && !p->spoke && !p->after_frame;
    presence found = drop_marker(p, p->calls->close);
    if (found == PRESENT) return true;
    for (size_t i = 0; found != PRESENT && i < COUNT(starts) - !opens_reply; i++)
        if (marker_at(p, p->at, starts[i]) != ABSENT) found = marker_at(p, p->at, starts[i]);
    if (found == PRESENT) wait_in(p, IN_HEADER);
    return found == ABSENT ? take_prose(p) : found == PRESENT;
}

/* Each step returns false if it needs more input. */
static bool step_prose(reply_parser *p) {
    if (p->at == p->input.length) return false;
    if (p->plain_answer && p->spoke) return take_prose(p);
    if (p->format.thoughts == THOUGHTS_HARMONY) return step_message(p);
    const bool thinking = p->state == IN_THOUGHT, channel = p->format.thoughts == THOUGHTS_CHANNEL;
    /* Once the answer has begun, <think> is something that it talks about. Gemma's markers never are. */
    const bool may_think = channel || thinking || !p->spoke;
    const bool may_close = may_think || (p->previous == '\n' && !p->quotes_tags);
    const bool may_lack_opening = channel && !thinking && !p->spoke && !p->exact && !p->skips_opening;
    const presence opens = marker_at(p, p->at, p->thoughts->open), calls = call_at(p);
    const presence closes = may_close ? marker_at(p, p->at, p->thoughts->close) : ABSENT;
    const presence named = may_lack_opening && !p->after_frame ? marker_at(p, p->at, channel_name) : ABSENT;
    if (opens == PRESENT && may_think && (channel || !thinking || p->after_frame)) {
        cross_frame(p, strlen(p->thoughts->open), channel ? IN_CHANNEL_NAME : IN_THOUGHT);
    } else if (closes == PRESENT) {
        cross_frame(p, strlen(p->thoughts->close), IN_TEXT);
    } else if (calls == PRESENT) {
        if (thinking && channel && *unread(p).at == '<') cross_frame(p, 0, IN_TEXT); /* that marker ends a thought */
        wait_in(p, p->state == IN_THOUGHT ? IN_THOUGHT_CALL : IN_CALL);
    } else if (named == PRESENT) {
        wait_in(p, IN_UNOPENED_THOUGHT);
    } else if (opens == UNDECIDED || closes == UNDECIDED || calls == UNDECIDED || named == UNDECIDED) {
        return false;
    } else {
        p->quotes_tags |= opens == PRESENT && !thinking;
        const presence markup = thinking ? ABSENT : drop_markup(p);
        return markup == ABSENT ? take_prose(p) : markup == PRESENT;
    }
    return true;
}

/* ---- Thoughts ---- */

/* The name is dropped only as a whole word: a thought may well begin with "thoughts". */
static bool step_channel_name(reply_parser *p) {
    const presence named = marker_at(p, p->at, channel_name);
    const size_t after = p->at + strlen(channel_name);
    if (named == UNDECIDED || (named == PRESENT && after == p->input.length && !p->ended)) return false;
    const bool whole =
        named == PRESENT && (after == p->input.length || is_blank(p->input.data[after]) || p->input.data[after] == '<');
    cross_frame(p, whole ? strlen(channel_name) : 0, IN_THOUGHT);
    return true;
}

/* The bytes from `at` through the first `marker` that has not been tried; 0 if there is none. */
static size_t through_next(const reply_parser *p, const char *marker) {
    const cursor rest = {unread(p).at + p->searched, unread(p).end};
    const char *found = find_text(rest, marker);
    return found < rest.end ? (size_t)(found - unread(p).at) + strlen(marker) : 0;
}

/* Notes that no marker is in the input so far, but for one that its last bytes may start. */
static bool keep_waiting(reply_parser *p) {
    const size_t left = p->input.length - p->at;
    p->searched = size_max(p->searched, left - size_min(left, strlen("<|tool_call_end|>")));
    return false;
}

static void resume_prose(reply_parser *p, parser_state state) {
    p->state = state;
    p->skips_opening = true;
}

static bool step_unopened_thought(reply_parser *p) {
    const cursor after = {unread(p).at + strlen(channel_name), unread(p).end};
    const bool is_named = after.at == after.end || at_one_of(after, "\n<");
    if (is_named && (through_next(p, p->thoughts->close) || through_next(p, p->calls->open)))
        p->state = IN_CHANNEL_NAME;
    else if (is_named && !p->ended)
        return keep_waiting(p);
    else
        resume_prose(p, IN_TEXT);
    return true;
}

/* Text that follows other text starts a paragraph. */
static void begin_message(reply_parser *p, const harmony_header *header, parser_state state) {
    cross_frame(p, (size_t)(header->body - unread(p).at), state);
    if (state == IN_TEXT && p->spoke && !(p->ended && header->body == unread(p).end))
        buffer_append_string(&p->space, "\n\n");
}

static bool step_header(reply_parser *p) {
    const bool whole = through_next(p, HARMONY_BODY);
    if (!whole && !p->ended) return keep_waiting(p);
    harmony_header header = harmony_read_header(unread(p));
    if (!whole && p->cut) header = (harmony_header){.body = unread(p).end};
    if (cursor_length(header.function))
        wait_in(p, IN_CALL);
    else
        begin_message(p, &header, header.is_thought ? IN_THOUGHT : IN_TEXT);
    return true;
}

/* ---- Calls ---- */

static call_source source_of(const reply_parser *p) {
    return (call_source){p->format.calls, p->tools, p->exact, p->cut, unread(p), p->in_list};
}

static void pass_on_call(reply_parser *p) {
    p->sink.take(p->sink.context, REPLY_CALL, p->call.arguments.data, p->call.arguments.length, p->call.name.data);
    cross_frame(p, p->call.length, IN_TEXT);
    if (p->call.list_goes_on) wait_in(p, IN_CALL);
    p->in_list = p->call.list_goes_on;
}

/* A call that cannot be parsed is passed on as text, so that the client, or the model in its next turn, can see what
 * went wrong. */
static void pass_on_malformed(reply_parser *p) {
    if (p->format.calls == CALLS_HARMONY) {
        const harmony_header header = harmony_read_header(unread(p));
        begin_message(p, &header, IN_TEXT);
        pass_on(p, header.function, 0);
        return;
    }
    const bool is_marked = drop_marker(p, p->calls->open) == PRESENT;
    /* A doubled marker must not start the call again, since its pieces may have been passed on. */
    for (cursor c = unread(p); is_marked && take_after_blanks(&c, p->calls->open);)
        p->at = (size_t)(c.at - p->input.data);
    resume_prose(p, IN_TEXT);
    p->skips_opening = !is_marked;
    p->in_malformed_call = is_marked || *unread(p).at == '<';
    p->in_tag_name = is_marked && p->format.calls == CALLS_PARAM_XML;
}

/* A closing marker inside a string is text, so each one is only a place where the call may end. What follows a damaged
 * call bears on its repair, which therefore waits for the end of the reply. */
static bool step_call(reply_parser *p) {
    call_source source = source_of(p);
    if (p->forbids_calls) {
        pass_on_malformed(p);
        return true;
    }
    for (size_t length; (length = through_next(p, p->calls->close)); p->searched = length) {
        source.text.end = source.text.at + length;
        if (!call_read_sound(&source, &p->call)) continue;
        pass_on_call(p);
        return true;
    }
    if (!p->ended) return keep_waiting(p);
    source = source_of(p);
    const bool is_marked = *source.text.at == '<' || at_text(source.text, p->calls->open) || p->in_list ||
                           p->format.calls == CALLS_HARMONY;
    if (call_read(&source, &p->call))
        pass_on_call(p);
    else if (p->cut && call_read_partial(&source, &p->call) && (is_marked || p->call.is_offered))
        cross_frame(p, cursor_length(source.text), IN_TEXT);
    else
        pass_on_malformed(p);
    return true;
}

/* A model that forgets to close its thought stops after its calls. One that only thinks of a call goes on. */
static bool step_thought_call(reply_parser *p) {
    const bool closes = through_next(p, p->thoughts->close);
    if (!closes && !p->ended) return keep_waiting(p);
    const call_source source = source_of(p);
    if (!closes && !p->cut && !p->forbids_calls && call_read(&source, &p->call)) {
        cursor rest = {source.text.at + p->call.length, source.text.end};
        skip_blanks(&rest);
        if (rest.at == rest.end || *rest.at == *p->calls->open || *rest.at == '<' || p->call.list_goes_on) {
            pass_on_call(p);
            return true;
        }
    }
    resume_prose(p, IN_THOUGHT);
    return true;
}

/* ---- The whole ---- */

static bool advance(reply_parser *p) {
    static bool (*const steps[])(reply_parser *) = {
        [IN_TEXT] = step_prose,    [IN_CHANNEL_NAME] = step_channel_name,         [IN_THOUGHT] = step_prose,
        [IN_CALL] = step_call,     [IN_UNOPENED_THOUGHT] = step_unopened_thought, [IN_THOUGHT_CALL] = step_thought_call,
        [IN_HEADER] = step_header,
    };
    while (steps[p->state](p)) continue;
    if (p->at) {
        memmove(p->input.data, p->input.data + p->at, p->input.length - p->at);
        buffer_truncate(&p->input, p->input.length - p->at);
        p->at = 0;
    }
    return !p->input.failed && !p->space.failed && !p->call.name.failed && !p->call.arguments.failed;
}

bool reply_parser_feed(reply_parser *p, const char *text, size_t length) {
    if (!p->thoughts->open && !p->calls->open) {
        if (length) p->sink.take(p->sink.context, REPLY_TEXT, text, length, NULL);
        return true;
    }
    buffer_append(&p->input, text, length);
    return advance(p);
}

/* Each look reads the call from its start, so the steps between them grow with it. */
bool reply_parser_stream_call(reply_parser *p) {
    const size_t length = p->input.length;
    const bool thinking = p->state == IN_THOUGHT_CALL;
    if ((p->state != IN_CALL && !thinking) || length < p->next_look) return true;
    p->next_look = length + size_max(STREAM_STEP_BYTES, length / STREAM_STEP_SHARE);
    const call_source source = source_of(p);
    const buffer *known = &p->call.arguments;
    const bool may_be_call = call_read_partial(&source, &p->call);
    if (thinking) {
        if (!may_be_call) resume_prose(p, IN_THOUGHT);
    } else if (!may_be_call) {
        pass_on_malformed(p);
    } else if (known->length >= STREAMED_BYTES_LEAST && known->length > p->streamed && p->call.is_offered) {
        p->sink.take(p->sink.context, REPLY_CALL_PIECE, known->data + p->streamed, known->length - p->streamed,
                     p->call.name.data);
        p->streamed = known->length;
    }
    return advance(p);
}

bool reply_parser_finish(reply_parser *p) {
    p->ended = true;
    const bool sound = advance(p);
    if (p->state == IN_TEXT) pass_on(p, cursor_over(""), 0);
    return sound;
}

bool reply_parser_cut(reply_parser *p) {
    p->cut = true;
    return reply_parser_finish(p);
}
