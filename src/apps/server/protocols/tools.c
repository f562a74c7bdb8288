#include "apps/server/protocols/tools.h"

#include "base/text.h"

json_t *function_tool_json(const char *name, json_t *description, json_t *parameters, bool strict) {
    return json_pack("{ss s{ss sO* sO* so*}}", "type", "function", "function", "name", name, "description", description,
                     "parameters", parameters, "strict", strict ? json_true() : NULL);
}

/* ---- Custom tools ---- */

json_t *custom_tool_json(refusal *r, const char *name, const json_t *custom) {
    const json_t *format = field_object(r, custom, "format"), *nested = json_member(format, "grammar");
    const json_t *grammar = nested ? nested : format;
    buffer about = {0};
    buffer_append_string(&about, "All of the tool's input, as plain text.");
    if (*json_text(grammar, "definition"))
        buffer_printf(&about, " It follows this %s grammar:\n%s", json_text(grammar, "syntax"),
                      json_text(grammar, "definition"));
    json_t *parameters = json_pack("{ss s{s{ss so}} s[s]}", "type", "object", "properties", "input", "type", "string",
                                   "description", about.failed ? NULL : buffer_json(&about), "required", "input");
    json_t *tool =
        parameters ? function_tool_json(name, field_string(r, custom, "description"), parameters, false) : NULL;
    json_decref(parameters);
    buffer_free(&about);
    return tool;
}

json_t *custom_arguments_json(json_t *input) { return json_pack("{sO*}", "input", input); }

/* False if memory runs out. */
static bool parse_with(const buffer *start, const char *ending, json_t **out) {
    buffer text = {0};
    buffer_printf(&text, "%s%s", buffer_text(start), ending);
    const bool whole = !text.failed && json_parse_if_valid(text.data, text.length, out, NULL) == GESSO_OK;
    buffer_free(&text);
    return whole;
}

/* A model may give its one string another name. Other arguments are passed on as they are, for the tool to refuse. */
json_t *custom_input_json(const buffer *arguments, bool whole) {
    json_t *parsed = NULL;
    if (!parse_with(arguments, whole ? "" : "\"}", &parsed)) return NULL;
    json_t *input = json_member(parsed, "input");
    if (whole && json_object_size(parsed) == 1) input = json_object_iter_value(json_object_iter(parsed));
    json_t *result = json_is_string(input) ? json_incref(input) : whole ? buffer_json(arguments) : json_string("");
    json_decref(parsed);
    return result;
}

/* ---- Hosted tools ---- */

bool tools_have_hosted_search(const json_t *given) {
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *tool = json_array_get(given, i);
        if (text_starts_with(json_text(tool, "type"), "tool_search") &&
            !string_is(json_member(tool, "execution"), "client"))
            return true;
    }
    return false;
}

void tools_refuse_if_hosted(refusal *r, const json_t *given, const json_t *offered) {
    if (json_array_size(given) && !json_array_size(offered))
        refuse_field(r, "tools", "has only hosted tools, such as \"%.80s\", which this server does not run or describe",
                     json_text(json_array_get(given, 0), "type"));
}

void tools_read_choice(refusal *r, const json_t *body, json_t *chat) {
    const json_t *given = json_member(body, "tool_choice");
    const json_t *type = json_is_object(given) ? json_member(given, "type") : given;
    const json_t *wrapped = json_is_string(type) ? json_member(given, json_string_value(type)) : NULL;
    json_t *name = json_member(wrapped ? wrapped : given, "name");
    const bool names_one = string_is(type, "function") || string_is(type, "tool") || string_is(type, "custom");
    if (string_is(type, "required") || string_is(type, "any"))
        put(r, chat, "tool_choice", json_string("required"));
    else if (string_is(type, "none"))
        put(r, chat, "tool_choice", json_string("none"));
    else if (names_one && json_is_string(name))
        put(r, chat, "tool_choice", json_pack("{ss s{sO}}", "type", "function", "function", "name", name));
    else if (given && !string_is(type, "auto"))
        refuse_field(r, "tool_choice", "must be \"auto\" or \"none\", require a call, or name one function");
}
