/* Two digits for the notations of calls and thoughts, and a reply. Its parts do not depend on how it is cut, and a
 * call's arguments are a JSON object that starts with what was streamed of it. */
#include "fuzz/fuzz.h"
#include "text/reply/reply.h"

typedef struct {
    buffer record, streamed;
    int last;
} parts;

static void take(void *context, reply_part part, const char *text, size_t length, const char *name) {
    parts *p = context;
    REQUIRE(length && utf8_is_valid(text, length));
    if (part == REPLY_CALL_PIECE) {
        buffer_append(&p->streamed, text, length);
        return;
    }
    const size_t streamed = p->streamed.length;
    REQUIRE(part != REPLY_CALL || !streamed || (streamed < length && !memcmp(text, p->streamed.data, streamed)));
    buffer_free(&p->streamed);
    if (part == REPLY_CALL) {
        json_t *arguments = NULL;
        REQUIRE(json_parse(text, length, "arguments", &arguments, NULL) == GESSO_OK && json_is_object(arguments));
        json_decref(arguments);
    }
    if (part == REPLY_CALL || (int)part != p->last)
        buffer_printf(&p->record, "\xff%d %s:", part, part == REPLY_CALL ? name : "");
    buffer_append(&p->record, text, length);
    p->last = (int)part;
}

static buffer parse(reply_format format, const char *text, size_t length, size_t piece) {
    static json_t *tools;
    if (!tools)
        tools = json_pack("[{s{ss s{s{s{ss} s{ss} s{ss}}}}}]", "function", "name", "f", "parameters", "properties", "n",
                          "type", "integer", "s", "type", "string", "o", "type", "object");
    parts found = {.last = -1};
    reply_parser *p = reply_parser_new(format, "", 0, tools, (reply_sink){&found, take});
    for (size_t first = 0, end; first < length; first = end) {
        for (end = size_min(first + piece, length); end < length && (text[end] & 0xC0) == 0x80;) end++;
        REQUIRE(reply_parser_feed(p, text + first, end - first) && (piece >= length || reply_parser_stream_call(p)));
    }
    REQUIRE(reply_parser_finish(p));
    reply_parser_free(p);
    buffer_free(&found.streamed);
    return found.record;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data + 2;
    if (size < 2 || !utf8_is_valid(text, size - 2)) return 0;
    const reply_format format = {.calls = data[0] % (CALLS_LLAMA + 1), .thoughts = data[1] % (THOUGHTS_TAG + 1)};
    buffer whole = parse(format, text, size - 2, size);
    for (size_t piece = 1; piece < 10; piece += 4) {
        buffer cut = parse(format, text, size - 2, piece);
        REQUIRE(cut.length == whole.length && !memcmp(buffer_text(&cut), buffer_text(&whole), cut.length));
        buffer_free(&cut);
    }
    buffer_free(&whole);
    return 0;
}
