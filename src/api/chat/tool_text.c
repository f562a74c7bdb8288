#include "api/chat/tool_text.h"

#include "base/python_json.h"
#include "text/reply/harmony.h"
#include "text/reply/shape.h"

bool tool_is_deferred(const json_t *tool) { return json_is_true(json_member(tool, "defer_loading")); }

static void append_declaration(const json_t *tool, buffer *out) {
    const json_t *function = tool_function(tool);
    json_t *shown = json_pack("{sO* sO* sO*}", "name", json_member(function, "name"), "description",
                              json_member(function, "description"), "parameters", json_member(function, "parameters"));
    out->failed |= !shown;
    python_json_append(out, shown, (python_style){0});
    json_decref(shown);
}

void tool_text_offer(const json_t *tools, call_notation calls, buffer *out) {
    buffer_append_string(out, "You can call these tools:\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        append_declaration(json_array_get(tools, i), out);
        buffer_append_byte(out, '\n');
    }
    buffer_append_string(out, "\nTo call one, write this, with its name and its arguments:\n");
    json_t *example = json_pack("[{ss s{ss}}]", "name", "tool_name", "arguments", "argument_name", "value");
    tool_text_calls(example, calls, out);
    out->failed |= !example;
    json_decref(example);
    buffer_append_string(out, "\nThen stop. Its result comes back between <tool_response> and </tool_response>.");
}

void tool_text_declare(const json_t *tools, buffer *out) {
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < json_array_size(tools); i++) {
        buffer_append_string(out, i ? ", " : "");
        append_declaration(json_array_get(tools, i), out);
    }
    buffer_append_byte(out, ']');
}

void tool_text_announce(const char *name, const json_t *tool, buffer *out) {
    buffer_printf(out, "The tool %s can now be called%s", name, tool ? ": " : ".");
    if (tool) append_declaration(tool, out);
}

static void append_plain(const json_t *value, buffer *out) {
    if (json_is_string(value))
        buffer_append(out, json_string_value(value), json_string_length(value));
    else
        python_json_append(out, value, (python_style){0});
}

static void append_gemma_value(json_t *value, buffer *out) {
    const char *key, *comma = "";
    json_t *member;
    size_t index;
    const char *marks = json_is_object(value) ? "{}" : json_is_array(value) ? "[]" : NULL;
    if (!marks) {
        const char *quote = json_is_string(value) ? "<|\"|>" : "";
        buffer_append_string(out, quote);
        append_plain(value, out);
        buffer_append_string(out, quote);
        return;
    }
    buffer_append_byte(out, marks[0]);
    json_object_foreach (value, key, member) {
        buffer_printf(out, "%s%s:", comma, key);
        append_gemma_value(member, out);
        comma = ",";
    }
    json_array_foreach (value, index, member) {
        buffer_append_string(out, index ? "," : "");
        append_gemma_value(member, out);
    }
    buffer_append_byte(out, marks[1]);
}

static void append_parameters(json_t *arguments, bool qwen, buffer *out) {
    const char *key;
    json_t *value;
    json_object_foreach (arguments, key, value) {
        buffer_printf(out, qwen ? "<parameter=%s>\n" : "<param name=\"%s\">", key);
        append_plain(value, out);
        buffer_append_string(out, qwen ? "\n</parameter>\n" : "</param>");
    }
}

static void append_keywords(json_t *arguments, buffer *out) {
    const char *key, *comma = "";
    json_t *value;
    json_object_foreach (arguments, key, value) {
        buffer_printf(out, "%s%s=", comma, key);
        if (json_is_boolean(value) || json_is_null(value))
            buffer_append_string(out, json_is_null(value) ? "None" : json_is_true(value) ? "True" : "False");
        else
            python_json_append(out, value, (python_style){0});
        comma = ", ";
    }
}

/* Without a closing marker, or a list's opening one. */
static void append_call(const json_t *function, call_notation calls, buffer *out) {
    const char *name = json_text(function, "name");
    json_t *arguments = json_member(function, "arguments");
    switch (calls) {
    case CALLS_GEMMA:
        buffer_printf(out, "<|tool_call>call:%s", name);
        append_gemma_value(arguments, out);
        break;
    case CALLS_QWEN_XML:
        buffer_printf(out, "<tool_call>\n<function=%s>\n", name);
        append_parameters(arguments, true, out);
        buffer_append_string(out, "</function>\n");
        break;
    case CALLS_PARAM_XML:
        buffer_printf(out, "<function name=\"%s\">", name);
        append_parameters(arguments, false, out);
        break;
    case CALLS_PYTHON:
        buffer_printf(out, "%s(", name);
        append_keywords(arguments, out);
        buffer_append_byte(out, ')');
        break;
    case CALLS_MISTRAL:
    case CALLS_HARMONY:
        buffer_printf(out,
                      calls == CALLS_MISTRAL ? "[TOOL_CALLS]%s[ARGS]"
                                             : "<|channel|>commentary to=functions.%s json" HARMONY_BODY,
                      name);
        python_json_append(out, arguments, (python_style){0});
        break;
    default:
        buffer_append_string(out, calls == CALLS_JSON ? "<tool_call>\n{\"name\": " : "{\"name\": ");
        python_json_append(out, json_member(function, "name"), (python_style){0});
        buffer_append_string(out, calls == CALLS_LLAMA ? ", \"parameters\": " : ", \"arguments\": ");
        python_json_append(out, arguments, (python_style){0});
        buffer_append_string(out, calls == CALLS_JSON ? "}\n" : "}");
    }
}

void tool_text_calls(const json_t *calls, call_notation notation, buffer *out) {
    const reply_markers m = reply_format_markers((reply_format){.calls = notation});
    const bool listed = calls_are_listed(notation);
    const char *close = m.call_close ? m.call_close : "";
    if (listed) buffer_printf(out, "%s[", m.call_open);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        buffer_append_string(out, !i ? "" : listed ? ", " : "\n");
        append_call(tool_function(json_array_get(calls, i)), notation, out);
        if (!listed) buffer_append_string(out, close);
    }
    if (listed) buffer_printf(out, "]%s", close);
}

void tool_text_result(const json_t *content, buffer *out) {
    buffer_append_string(out, "<tool_response>\n");
    append_plain(content, out);
    buffer_append_string(out, "\n</tool_response>");
}
