#include "text/reply/reply.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "text/reply/calls.h"

typedef struct {
    const char *open, *close;
    const char *inner; /* further markers, run together */
    call_reader *read;
} markers;

static const markers thought_markers[] = {
    [THOUGHTS_NONE] = {0},
    [THOUGHTS_CHANNEL] = {.open = "<|channel>", .close = "<channel|>"},
    [THOUGHTS_TAG] = {.open = "<think>", .close = "</think>"},
};

static const markers call_markers[] = {
    [CALLS_NONE] = {0},
    [CALLS_GEMMA] = {"<|tool_call>", "<tool_call|>", "<|\"|>", call_read_gemma},
    [CALLS_JSON] = {"<tool_call>", "</tool_call>", NULL, call_read_tagged},
    [CALLS_QWEN_XML] = {"<tool_call>", "</tool_call>", "<function=</function><parameter=</parameter>",
                        call_read_tagged},
    [CALLS_PARAM_XML] = {"<function name=", "</function>", "<param name=</param><![CDATA[", call_read_param_xml},
    [CALLS_LLAMA] = {"<|python_tag|>", NULL, NULL, call_read_llama},
};

static const char channel_name[] = "thought";

static bool has_marker(const char *source, const tokenizer *t, const char *marker) {
    return strstr(source, marker) || (t && tokenizer_find(t, marker) != NO_TOKEN);
}

reply_format reply_format_detect(const char *template_source, const tokenizer *t) {
    const char *source = template_source;
    if (has_marker(source, t, "<|tool_call>") || has_marker(source, t, "<|channel>"))
        return (reply_format){THOUGHTS_CHANNEL, CALLS_GEMMA};
    return (reply_format){
        .thoughts = has_marker(source, t, "</think>") ? THOUGHTS_TAG : THOUGHTS_NONE,
        .calls = strstr(source, "<function=")              ? CALLS_QWEN_XML
                 : strstr(source, "<function name=")       ? CALLS_PARAM_XML
                 : strstr(source, "<tool_call>")           ? CALLS_JSON
                 : has_marker(source, t, "<|python_tag|>") ? CALLS_LLAMA
                 : has_marker(source, t, "<tool_call>")    ? CALLS_JSON
                                                           : CALLS_NONE,
    };
}

bool reply_format_reads(reply_format format, const char *token, size_t length) {
    const markers *thoughts = &thought_markers[format.thoughts], *calls = &call_markers[format.calls];
    const char *const all[] = {thoughts->open, thoughts->close, calls->open, calls->close, calls->inner};
    for (size_t i = 0; length > 2 && token[0] == '<' && i < COUNT(all); i++)
        if (all[i] && memmem(all[i], strlen(all[i]), token, length)) return true;
    return false;
}

const char *reply_format_thought_end(reply_format format) {
    static const char *const ends[] = {
        [THOUGHTS_NONE] = "", [THOUGHTS_CHANNEL] = "<channel|>", [THOUGHTS_TAG] = "\n</think>\n\n"};
    return ends[format.thoughts];
}

typedef enum { IN_TEXT, IN_CHANNEL_NAME, IN_THOUGHT, IN_CALL } parser_state;

struct reply_parser {
    reply_format format;
    const markers *thoughts, *calls;
    json_t *tools;
    reply_sink sink;

    parser_state state;
    buffer input;     /* from `at` on, not yet passed on */
    size_t at;        /* in a call: where its opening marker starts */
    size_t searched;  /* in a call: the bytes from `at` in which no closing marker is left to try */
    buffer space;     /* white space that is dropped if a marker follows it */
    bool after_frame; /* white space here follows a marker, and is dropped */
    bool spoke;       /* text has been passed on */
    bool ended;       /* no more input will come */
    bool expects_json;
    tool_call call;
};

reply_markers reply_format_markers(reply_format format) {
    const markers *thoughts = &thought_markers[format.thoughts], *calls = &call_markers[format.calls];
    return (reply_markers){thoughts->open, thoughts->close, calls->open, calls->close};
}

bool reply_starts_in_thought(reply_format format, const char *prompt, size_t prompt_length) {
    const markers *thoughts = &thought_markers[format.thoughts];
    /* A closing marker, or the start of a later turn, would be the last tag instead. */
    const char *tag = thoughts->open && prompt_length ? memrchr(prompt, '<', prompt_length) : NULL;
    return tag && take_text(&(cursor){.at = tag, .end = prompt + prompt_length}, thoughts->open);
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
    p->after_frame = reply_starts_in_thought(format, prompt, prompt_length);
    p->state = p->after_frame ? IN_THOUGHT : IN_TEXT;
    return p;
}

void reply_parser_free(reply_parser *p) {
    if (!p) return;
    json_decref(p->tools);
    buffer_free(&p->input);
    buffer_free(&p->space);
    buffer_free(&p->call.name);
    buffer_free(&p->call.arguments);
    free(p);
}

void reply_parser_expect_json(reply_parser *p) { p->expects_json = true; }

bool reply_parser_in_markup(const reply_parser *p) { return p->state == IN_CALL || p->state == IN_CHANNEL_NAME; }

bool reply_parser_in_thought(const reply_parser *p) { return p->state == IN_THOUGHT; }

bool reply_parser_is_undecided(const reply_parser *p) { return p->input.length > 0; }

typedef enum { ABSENT, UNDECIDED, PRESENT } presence;

static presence marker_at(const reply_parser *p, size_t at, const char *marker) {
    if (!marker) return ABSENT;
    const size_t length = strlen(marker), left = p->input.length - at;
    if (memcmp(buffer_text(&p->input) + at, marker, size_min(length, left)) != 0) return ABSENT;
    return left >= length ? PRESENT : p->ended ? ABSENT : UNDECIDED;
}

/* Passes on the held white space, and the next `length` bytes. */
static void pass_on(reply_parser *p, size_t length) {
    const reply_part part = p->state == IN_THOUGHT ? REPLY_THOUGHT : REPLY_TEXT;
    if (p->space.length) p->sink.take(p->sink.context, part, p->space.data, p->space.length, NULL);
    if (length && !p->space.failed) p->sink.take(p->sink.context, part, p->input.data + p->at, length, NULL);
    buffer_truncate(&p->space, 0);
    p->at += length;
    p->after_frame = false;
    p->spoke |= part == REPLY_TEXT;
}

static void cross_frame(reply_parser *p, size_t length, parser_state next) {
    buffer_truncate(&p->space, 0);
    p->at += length;
    p->after_frame = true;
    p->state = next;
}

static bool take_prose(reply_parser *p) {
    const char *start = p->input.data + p->at, *end = p->input.data + p->input.length, *next = start + 1;
    if (is_blank(*start)) {
        if (!p->after_frame) buffer_append_byte(&p->space, *start);
        p->at++;
        return true;
    }
    while (next < end && *next != '<' && !is_blank(*next)) next++;
    pass_on(p, (size_t)(next - start));
    return true;
}

/* Each step returns false if it needs more input. */
static bool step_prose(reply_parser *p) {
    if (p->at == p->input.length) return false;
    if (p->expects_json && p->spoke) return take_prose(p);
    const bool thinking = p->state == IN_THOUGHT, channel = p->format.thoughts == THOUGHTS_CHANNEL;
    /* Once the answer has begun, <think> is something that it talks about. Gemma's markers never are. */
    const bool may_think = channel || thinking || !p->spoke;
    const presence opens = may_think ? marker_at(p, p->at, p->thoughts->open) : ABSENT;
    const presence closes = may_think ? marker_at(p, p->at, p->thoughts->close) : ABSENT;
    const presence calls = channel || !thinking ? marker_at(p, p->at, p->calls->open) : ABSENT;
    const bool bare_call = p->format.calls == CALLS_LLAMA && !thinking && !p->spoke && json_array_size(p->tools) &&
                           p->input.data[p->at] == '{';
    if (opens == PRESENT && (channel || !thinking || p->after_frame)) {
        cross_frame(p, strlen(p->thoughts->open), channel ? IN_CHANNEL_NAME : IN_THOUGHT);
    } else if (closes == PRESENT) {
        cross_frame(p, strlen(p->thoughts->close), IN_TEXT);
    } else if (calls == PRESENT || bare_call) {
        if (thinking) cross_frame(p, 0, IN_TEXT);
        p->state = IN_CALL;
        p->searched = 0;
    } else {
        return opens != UNDECIDED && closes != UNDECIDED && calls != UNDECIDED && take_prose(p);
    }
    return true;
}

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

typedef enum { CALL_READ, CALL_CUT_SHORT, CALL_GARBLED } call_outcome;

/* Tries the next `length` bytes as one call, and passes it on if they are. */
/* Some JSON is beyond most readers, ours too: 1e999, or a NUL in a key. Such a call would arrive with no arguments. */
static bool arguments_can_be_read(buffer *arguments) {
    json_t *value = NULL;
    const gesso_status status = json_parse(arguments->data, arguments->length, "arguments", &value, NULL);
    json_decref(value);
    arguments->failed |= status == GESSO_NO_MEMORY;
    return status == GESSO_OK && !arguments->failed;
}

static call_outcome try_call(reply_parser *p, size_t length) {
    cursor c = {.at = p->input.data + p->at, .end = p->input.data + p->at + length};
    buffer_truncate(&p->call.name, 0);
    buffer_truncate(&p->call.arguments, 0);
    if (!p->calls->read(&c, p->tools, &p->call) || !p->call.name.length)
        return c.inside_string ? CALL_CUT_SHORT : CALL_GARBLED;
    skip_blanks(&c);
    if (p->calls->close) take_text(&c, p->calls->close);
    if (c.at != c.end || !arguments_can_be_read(&p->call.arguments)) return CALL_GARBLED;
    p->sink.take(p->sink.context, REPLY_CALL, p->call.arguments.data, p->call.arguments.length, p->call.name.data);
    cross_frame(p, length, IN_TEXT);
    return CALL_READ;
}

/* The bytes from `at` through the first closing marker that starts at or after `from`; 0 if there is none. */
static size_t through_closing(const reply_parser *p, size_t from) {
    const char *close = p->calls->close, *start = p->input.data + p->at;
    const char *found = close ? memmem(start + from, p->input.length - p->at - from, close, strlen(close)) : NULL;
    return found ? (size_t)(found - start) + strlen(close) : 0;
}

/* A closing marker inside a string is text, so each one is only a place where the call may end. */
static bool step_call(reply_parser *p) {
    const size_t left = p->input.length - p->at, length = through_closing(p, p->searched);
    if (!length && !p->ended) {
        const size_t marker = p->calls->close ? strlen(p->calls->close) : 0;
        p->searched = size_max(p->searched, left - size_min(left, marker));
        return false;
    }
    const call_outcome outcome = try_call(p, length ? length : left);
    if (outcome == CALL_CUT_SHORT && length) {
        p->searched = length;
    } else if (outcome != CALL_READ) {
        const size_t first = through_closing(p, 0); /* what follows it may be a sound call */
        p->state = IN_TEXT;
        pass_on(p, first ? first : left);
    }
    return true;
}

static bool advance(reply_parser *p) {
    while (p->state == IN_CALL ? step_call(p) : p->state == IN_CHANNEL_NAME ? step_channel_name(p) : step_prose(p)) {
    }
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

bool reply_parser_finish(reply_parser *p) {
    p->ended = true;
    const bool sound = advance(p);
    if (p->state == IN_TEXT) pass_on(p, 0);
    return sound;
}
