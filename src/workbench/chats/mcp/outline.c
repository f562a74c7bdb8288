#include "workbench/chats/mcp/outline.h"

#include <string.h>

static bool is_named(const message_outline *o, const char *name) {
    return o->name_length == strlen(name) && !memcmp(o->name, name, o->name_length);
}

static void take_in_string(message_outline *o, char c) {
    o->in_string = o->escaped || c != '"';
    o->escaped = !o->escaped && c == '\\';
    if (o->in_string && o->name_length < sizeof o->name) o->name[o->name_length++] = c;
}

static void take_at_top(message_outline *o, char c) {
    if (c == ':') {
        o->in_id = is_named(o, "id");
        o->is_response |= is_named(o, "result") || is_named(o, "error");
    } else if (o->in_id && c >= '0' && c <= '9') {
        o->id = o->id * 10 + (uint64_t)(c - '0');
    } else if (o->in_id && (c == ',' || c == '}')) {
        o->has_id = true;
        o->in_id = false;
    }
}

void outline_feed(message_outline *o, const char *text, size_t length) {
    for (const char *c = text; c < text + length; c++) {
        if (o->in_string) {
            take_in_string(o, *c);
            continue;
        }
        if (o->depth == 1) take_at_top(o, *c);
        o->depth += (*c == '{' || *c == '[') - (*c == '}' || *c == ']');
        if ((o->in_string = *c == '"')) o->name_length = 0;
    }
}
