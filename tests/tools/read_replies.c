/* Reads a JSON list of replies, each with its `text`, `calls`, `thoughts`, and perhaps `tools`, `prompt`, `cut` and
 * `forbidden`. Prints each one's parts as [kind, text], where a call's kind is its name, and under "streamed" how many
 * bytes of arguments came early.
 *
 * Each reply is fed whole, and in pieces of several sizes. It exits with 1 if the parts differ, or if a call does not
 * start with the pieces that were streamed. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/chat/schema.h"
#include "base/size.h"
#include "base/utf8.h"
#include "text/reply/reply.h"

typedef struct {
    const char *reply;
    json_t *parts;
    buffer streamed, streamed_name;
    size_t streamed_bytes;
} record;

static void require(bool condition, const char *complaint, const char *reply) {
    if (condition) return;
    fprintf(stderr, "%s: %s\n", complaint, reply);
    exit(1);
}

static void take(void *context, reply_part part, const char *text, size_t length, const char *name) {
    record *r = context;
    require(length && utf8_is_valid(text, length), "a part is not text", r->reply);
    if (part == REPLY_CALL_PIECE) {
        if (!r->streamed.length) buffer_append_string(&r->streamed_name, name);
        buffer_append(&r->streamed, text, length);
        r->streamed_bytes += length;
        return;
    }
    if (part == REPLY_CALL && r->streamed.length)
        require(!strcmp(name, buffer_text(&r->streamed_name)) && length > r->streamed.length &&
                    !memcmp(text, r->streamed.data, r->streamed.length),
                "a call contradicts what was streamed", r->reply);
    buffer_free(&r->streamed);
    buffer_free(&r->streamed_name);
    const char *kind = part == REPLY_CALL ? name : part == REPLY_TEXT ? "text" : "thought";
    json_t *last = json_array_get(r->parts, json_array_size(r->parts) - 1);
    const json_t *before = json_array_get(last, 1);
    if (part != REPLY_CALL && json_is_text(json_array_get(last, 0), kind))
        json_array_set_new(last, 1,
                           json_pack("s%+%", json_string_value(before), json_string_length(before), text, length));
    else
        json_array_append_new(r->parts, json_pack("[s s%]", kind, text, length));
}

static record parse(const json_t *given, json_t *tools, size_t piece) {
    const char *text = json_text(given, "text"), *prompt = json_text(given, "prompt");
    const reply_format format = {(thought_notation)json_number(given, "thoughts"),
                                 (call_notation)json_number(given, "calls")};
    record r = {.reply = text, .parts = json_array()};
    reply_parser *p = reply_parser_new(format, prompt, strlen(prompt), tools, (reply_sink){&r, take});
    if (json_is_true(json_member(given, "forbidden"))) reply_parser_forbid_calls(p);
    for (size_t length = strlen(text), first = 0, end; first < length; first = end) {
        for (end = first + size_min(piece, length - first); utf8_is_continuation(text[end]);) end++;
        require(reply_parser_feed(p, text + first, end - first) && (piece == SIZE_MAX || reply_parser_stream_call(p)),
                "out of memory", text);
    }
    require(json_is_true(json_member(given, "cut")) ? reply_parser_cut(p) : reply_parser_finish(p), "out of memory",
            text);
    reply_parser_free(p);
    buffer_free(&r.streamed);
    buffer_free(&r.streamed_name);
    return r;
}

static json_t *read_reply(const json_t *given) {
    static const size_t pieces[] = {1, 7, 23};
    json_t *tools = json_member(given, "tools");
    require(!tools || tools_simplify(tools, &tools, NULL) == GESSO_OK, "bad tools", "");
    const record whole = parse(given, tools, SIZE_MAX);
    size_t streamed = 0;
    for (size_t i = 0; i < COUNT(pieces); i++) {
        const record cut = parse(given, tools, pieces[i]);
        require(json_equal(cut.parts, whole.parts), "the parts depend on the pieces", whole.reply);
        streamed = size_max(streamed, cut.streamed_bytes);
        json_decref(cut.parts);
    }
    json_decref(tools);
    return json_pack("{so sI}", "parts", whole.parts, "streamed", (json_int_t)streamed);
}

int main(void) {
    json_t *replies = json_loadf(stdin, 0, NULL), *results = json_array();
    require(replies, "standard input is not JSON", "");
    for (size_t i = 0; i < json_array_size(replies); i++)
        json_array_append_new(results, read_reply(json_array_get(replies, i)));
    json_dumpf(results, stdout, JSON_COMPACT);
    json_decref(results);
    json_decref(replies);
    return 0;
}
