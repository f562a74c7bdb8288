#include "chat/traits.h"

#include <string.h>

#define SAYS(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define CALL(id, name)                                                                                                 \
    "{\"id\": \"" id "\", \"type\": \"function\", \"function\": {\"name\": \"" name "\", \"arguments\": {}}}"
#define CALLS(calls) "{\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [" calls "]}"
#define RESULT(id) "{\"role\": \"tool\", \"tool_call_id\": \"" id "\", \"content\": \"done\"}"
#define TOOL(name)                                                                                                     \
    "{\"type\": \"function\", \"function\": {\"name\": \"" name "\", \"description\": \"A tool.\", "                   \
    "\"parameters\": {\"type\": \"object\", \"properties\": {}}}}"
#define USER SAYS("user", "Hi")
#define PROBE "gesso_probe"

/* Whether the template renders these variables, and writes the probe. */
static bool shows(const chat_template *template, const char *messages, const char *tools) {
    buffer text = {0}, prompt = {0};
    buffer_printf(&text, "{\"messages\": [%s], \"tools\": %s}", messages, tools);
    json_t *variables = NULL;
    const bool shown = json_parse(buffer_text(&text), text.length, "a probe", &variables, NULL) == GESSO_OK &&
                       chat_template_render(template, variables, &prompt, NULL) == GESSO_OK &&
                       strstr(buffer_text(&prompt), PROBE);
    json_decref(variables);
    buffer_free(&text);
    buffer_free(&prompt);
    return shown;
}

template_traits template_traits_of(const chat_template *template, reply_format format) {
    static const char tools[] = "[" TOOL("f") "]";
    const char *source = chat_template_source(template, true);
    const bool shows_user = shows(template, SAYS("user", PROBE), "null");
    const bool drops_tools = format.calls == CALLS_NONE || !shows(template, USER, "[" TOOL(PROBE) "]");
    const bool shows_call = shows(template, USER "," CALLS(CALL("123456789", PROBE)) "," RESULT("123456789"), tools);
    const char *two_calls = USER "," CALLS(CALL("123456789", PROBE) "," CALL("987654321", PROBE));
    return (template_traits){
        .late_system = shows(template, USER "," SAYS("assistant", "Yes") "," SAYS("system", PROBE) "," USER, "null"),
        .lacks_system = shows_user && !shows(template, SAYS("system", PROBE) "," USER, "null"),
        .alternates = shows_user && !shows(template, USER "," SAYS("user", PROBE), "null"),
        .developer_role = strstr(source, "'developer'") || strstr(source, "\"developer\""),
        .plain_schemas = strstr(source, "nullable") != NULL,
        .results_inline = strstr(source, "<|tool_response>") != NULL,
        .tool_responses = strstr(source, "tool_responses") != NULL,
        .single_calls = shows_call && !shows(template, two_calls, tools),
        .drops_tools = drops_tools,
        .drops_calls = drops_tools || !shows_call,
        .calls = format.calls == CALLS_NONE ? CALLS_JSON : format.calls,
    };
}
