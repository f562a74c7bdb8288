#include "text/reply/calls.h"

static cursor cursor_over(const buffer *text) {
    return (cursor){.at = buffer_text(text), .end = buffer_text(text) + text->length};
}

json_t *tool_function(const json_t *tool) {
    json_t *wrapped = json_member(tool, "function");
    return wrapped ? wrapped : (json_t *)tool;
}

static const json_t *find_function(const json_t *tools, const buffer *name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = tool_function(json_array_get(tools, i));
        if (json_is_text(json_member(function, "name"), buffer_text(name))) return function;
    }
    return NULL;
}

/* Scratch text is released through this, so that a failed allocation is not lost with it. */
static void release(buffer *scratch, tool_call *call) {
    call->arguments.failed |= scratch->failed;
    buffer_free(scratch);
}

bool call_read_gemma(cursor *c, const json_t *tools, tool_call *call) {
    (void)tools;
    if (!take_text(c, "<|tool_call>") || !take_after_blanks(c, "call:") || !take_name(c, "{(<", &call->name))
        return false;
    return take_after_blanks(c, "{") && literal_read_members(c, ":", "}", &call->arguments);
}

/* ---- JSON ---- */

/* An object, or a string that holds one. */
static bool read_arguments(cursor *c, tool_call *call) {
    buffer_truncate(&call->arguments, 0);
    if (take_after_blanks(c, "{")) return literal_read_members(c, ":", "}", &call->arguments);
    if (take_text(c, "null")) return true;
    buffer text = {0};
    bool read = take_name(c, ",}", &text);
    cursor inner = cursor_over(&text);
    read = read && take_after_blanks(&inner, "{") && literal_read_members(&inner, ":", "}", &call->arguments);
    skip_blanks(&inner);
    read = read && inner.at == inner.end;
    release(&text, call);
    return read;
}

static bool read_json_member(cursor *c, tool_call *call, bool *foreign) {
    buffer key = {0};
    bool read = take_name(c, ":,{}", &key) && take_after_blanks(c, ":");
    if (read && !strcmp(buffer_text(&key), "name")) {
        buffer_truncate(&call->name, 0);
        read = take_name(c, ",{}[", &call->name);
    } else if (read && (!strcmp(buffer_text(&key), "arguments") || !strcmp(buffer_text(&key), "parameters"))) {
        read = read_arguments(c, call);
    } else if (read) {
        *foreign |= strcmp(buffer_text(&key), "type") != 0 && strcmp(buffer_text(&key), "id") != 0;
        read = literal_read(c, &key);
    }
    release(&key, call);
    return read;
}

static bool read_json_call(cursor *c, tool_call *call) {
    bool foreign = false;
    if (!take_after_blanks(c, "{")) return false;
    do {
        if (!read_json_member(c, call, &foreign)) return false;
    } while (take_after_blanks(c, ","));
    if (!call->arguments.length) {
        if (foreign) return false; /* its arguments are somewhere else, and would be lost */
        buffer_append_string(&call->arguments, "{}");
    }
    return take_text(c, "}");
}

bool call_read_llama(cursor *c, const json_t *tools, tool_call *call) {
    const bool tagged = take_text(c, "<|python_tag|>");
    skip_blanks(c);
    if (c->at < c->end && *c->at == '{')
        return read_json_call(c, call) && (tagged || find_function(tools, &call->name));
    return take_name(c, ".( =", &call->name) && take_text(c, ".call(") &&
           literal_read_members(c, "=", ")", &call->arguments);
}

/* ---- XML, whose values are typed by the tool's schema ---- */

static bool read_whole_literal(const buffer *text, buffer *json) {
    const size_t before = json->length;
    cursor c = cursor_over(text);
    const bool read = literal_read(&c, json);
    skip_blanks(&c);
    if (read && c.at == c.end) return true;
    buffer_truncate(json, before);
    return false;
}

bool call_argument_is_text(const json_t *schema) {
    const json_t *type = json_member(schema, "type");
    return type ? json_is_text(type, "string") : json_is_string(json_array_get(json_member(schema, "enum"), 0));
}

static void write_argument(const json_t *tools, const buffer *key, const buffer *text, bool verbatim, tool_call *call) {
    const json_t *parameters = json_member(find_function(tools, &call->name), "parameters");
    const json_t *schema = json_member(json_member(parameters, "properties"), buffer_text(key));
    const bool null = json_is_true(json_member(schema, "nullable")) &&
                      (!strcmp(buffer_text(text), "None") || !strcmp(buffer_text(text), "null"));
    const bool textual = call_argument_is_text(schema) || (verbatim && !json_member(schema, "type"));
    buffer *json = &call->arguments;
    if (json->length > 1) buffer_append_byte(json, ',');
    literal_write_string(key->data, key->length, json);
    buffer_append_byte(json, ':');
    if ((textual && !null) || !read_whole_literal(text, json)) literal_write_string(text->data, text->length, json);
}

/* Nothing in a value is escaped, so a closing tag counts only where the next argument or the call's end follows. */
static bool take_value(cursor *c, const char *closing, const char *opening, buffer *text) {
    while (take_string_until(c, closing, text)) {
        cursor ahead = *c;
        if (take_after_blanks(&ahead, opening) || take_text(&ahead, "</function>")) return true;
        buffer_append_string(text, closing);
    }
    return false;
}

static bool read_qwen_argument(cursor *c, buffer *key, buffer *text, bool *verbatim) {
    *verbatim = false;
    if (!take_text(c, "<parameter=") || !take_name(c, "<>", key) || !take_text(c, ">")) return false;
    take_text(c, "\n");
    if (!take_value(c, "</parameter>", "<parameter=", text)) return false;
    if (text->length && text->data[text->length - 1] == '\n') buffer_truncate(text, text->length - 1);
    return true;
}

static bool read_param_argument(cursor *c, buffer *key, buffer *text, bool *verbatim) {
    if (!take_text(c, "<param name=") || !take_name(c, "<>", key) || !take_after_blanks(c, ">")) return false;
    *verbatim = take_text(c, "<![CDATA[");
    return *verbatim ? take_string_until(c, "]]></param>", text) : take_value(c, "</param>", "<param name=", text);
}

/* From the function's name through </function>. */
static bool read_xml_function(cursor *c, const json_t *tools, tool_call *call,
                              bool (*read_argument)(cursor *c, buffer *key, buffer *text, bool *verbatim)) {
    bool read = take_name(c, "<>", &call->name) && take_after_blanks(c, ">");
    buffer_append_byte(&call->arguments, '{');
    while (read && !take_after_blanks(c, "</function>")) {
        buffer key = {0}, text = {0};
        bool verbatim = false;
        if ((read = read_argument(c, &key, &text, &verbatim))) write_argument(tools, &key, &text, verbatim, call);
        release(&key, call);
        release(&text, call);
    }
    buffer_append_byte(&call->arguments, '}');
    return read;
}

bool call_read_tagged(cursor *c, const json_t *tools, tool_call *call) {
    if (!take_text(c, "<tool_call>")) return false;
    if (take_after_blanks(c, "<function=")) return read_xml_function(c, tools, call, read_qwen_argument);
    return read_json_call(c, call);
}

bool call_read_param_xml(cursor *c, const json_t *tools, tool_call *call) {
    return take_text(c, "<function name=") && read_xml_function(c, tools, call, read_param_argument);
}
