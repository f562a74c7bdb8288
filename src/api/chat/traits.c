#include "api/chat/traits.h"

#include <string.h>

#define SAYS(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define CALL(id, name)                                                                                                 \
    "{\"id\": \"" id "\", \"type\": \"function\", \"function\": {\"name\": \"" name "\", \"arguments\": {}}}"
#define SAYS_AND_CALLS(text, calls) "{\"role\": \"assistant\", \"content\": \"" text "\", \"tool_calls\": [" calls "]}"
#define CALLS(calls) SAYS_AND_CALLS("", calls)
#define RESULT(id) "{\"role\": \"tool\", \"tool_call_id\": \"" id "\", \"content\": \"done\"}"
#define TOOL(name)                                                                                                     \
    "{\"type\": \"function\", \"function\": {\"name\": \"" name "\", \"description\": \"A tool.\", "                   \
    "\"parameters\": {\"type\": \"object\", \"properties\": {}}}}"
#define ROUND(text, name) SAYS_AND_CALLS(text, CALL("123456789", name)) "," RESULT("123456789")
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
    const bool shows_call = shows(template, USER "," ROUND("", PROBE), tools);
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
        .drops_call_text = shows_call && !shows(template, USER "," ROUND(PROBE, "f"), tools),
        .needs_user = shows_user && !shows(template, SAYS("system", PROBE), "null"),
        .user_first = shows_user && !shows(template, SAYS("assistant", "Yes") "," SAYS("user", PROBE), "null"),
        .tools_in_turn = shows_call && !shows(template, ROUND("", PROBE) "," USER, tools),
        .drops_tools = drops_tools,
        .drops_calls = drops_tools || !shows_call,
        .calls = format.calls == CALLS_NONE ? CALLS_JSON : format.calls,
    };
}
