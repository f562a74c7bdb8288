#include "api/chat/traits.h"

#include <string.h>

#define PROBE "gesso_probe"
#define SAYS(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define USER SAYS("user", "Hi")
#define ANSWER SAYS("assistant", "Yes")
#define CALL(id, name)                                                                                                 \
    "{\"id\": \"" id "\", \"type\": \"function\", \"function\": {\"name\": \"" name "\", "                             \
    "\"arguments\": {\"x\": \"y\"}}}"
#define CALLS(text, calls, more)                                                                                       \
    "{\"role\": \"assistant\", \"content\": \"" text "\", \"tool_calls\": [" calls "]" more "}"
#define RESULT(text) "{\"role\": \"tool\", \"tool_call_id\": \"123456789\", \"content\": \"" text "\"}"
#define ROUND(text, name, result) CALLS(text, CALL("123456789", name), "") "," RESULT(result)
#define TOOLS(name, keywords)                                                                                          \
    ", \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"" name "\", \"description\": \"A tool.\", "     \
    "\"parameters\": {\"type\": \"object\", \"properties\": {\"x\": {\"type\": \"string\", "                           \
    "\"description\": \"A text.\"" keywords "}}}}}]"
#define TOOL TOOLS("f", "")
#define TOOL_WITH(members) ", \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"" PROBE "\"" members "}}]"
#define OBJECT_OF(schema) "{\"type\": \"object\", \"properties\": {\"x\": " schema "}}"
#define SYSTEM_WITH_TOOLS(text) "{\"role\": \"system\", \"content\": \"\", \"tools\": \"" text "\"}"

typedef struct {
    const chat_template *template;
    bool out_of_memory; /* then a probe that failed says nothing about the template */
} prober;

/* Appends the prompt, or returns false if the template refuses. `variables` are JSON members, each after a comma. */
static bool render(prober *p, const char *messages, const char *variables, buffer *prompt) {
    buffer text = {0};
    buffer_printf(&text, "{\"messages\": [%s]%s}", messages, variables);
    json_t *all = NULL;
    gesso_status status = text.failed ? GESSO_NO_MEMORY : json_parse(text.data, text.length, "a probe", &all, NULL);
    if (status == GESSO_OK) status = chat_template_render(p->template, all, prompt, NULL);
    p->out_of_memory |= status == GESSO_NO_MEMORY;
    json_decref(all);
    buffer_free(&text);
    return status == GESSO_OK;
}

/* Where the probe stands in the prompt, counted from 1; or 0 if it is not there. */
static size_t probe_position(prober *p, const char *messages, const char *variables) {
    buffer prompt = {0};
    render(p, messages, variables, &prompt);
    const char *found = strstr(buffer_text(&prompt), PROBE);
    const size_t position = found ? (size_t)(found - prompt.data) + 1 : 0;
    buffer_free(&prompt);
    return position;
}

static bool shows(prober *p, const char *messages, const char *variables) {
    return probe_position(p, messages, variables) != 0;
}

static bool reads_nullable(prober *p) {
    return probe_position(p, USER "," SAYS("assistant", PROBE), TOOLS("f", ", \"nullable\": true")) !=
           probe_position(p, USER "," SAYS("assistant", PROBE), TOOL);
}

static bool shows_inner_descriptions(prober *p) {
    buffer prompt = {0};
    render(p, USER,
           TOOL_WITH(", \"description\": \"A tool.\", \"parameters\": " OBJECT_OF(
               OBJECT_OF("{\"type\": \"string\", \"description\": \"Inner.\"}"))),
           &prompt);
    const bool shown = strstr(buffer_text(&prompt), "Inner.");
    buffer_free(&prompt);
    return shown;
}

/* Many templates copy any role's name into the prompt. One that knows this role treats it unlike a made-up one. */
static bool knows_developer(prober *p) {
    const size_t position = probe_position(p, SAYS("developer", PROBE) "," USER, "");
    return position && position != probe_position(p, SAYS("bystander", PROBE) "," USER, "");
}

gesso_status template_drops_role(const chat_template *template, const json_t *role, bool *drops, gesso_error *err) {
    buffer messages = {0}, prompt = {0};
    buffer_append_string(&messages, USER ",");
    append_json(&messages, json_pack("{sO ss}", "role", role, "content", PROBE));
    prober p = {template, messages.failed};
    *drops = render(&p, buffer_text(&messages), "", &prompt) && !strstr(buffer_text(&prompt), PROBE);
    buffer_free(&messages);
    buffer_free(&prompt);
    return p.out_of_memory ? error_no_memory(err) : GESSO_OK;
}

/* A model writes thoughts and calls as its template does: in its instructions, in earlier turns or to open a reply. */
static reply_format reply_format_of(prober *p, const tokenizer *t) {
    buffer sample = {0};
    render(p, USER, TOOL ", \"add_generation_prompt\": true, \"enable_thinking\": false", &sample);
    render(p, USER "," CALLS("", CALL("123456789", "f"), ", \"reasoning_content\": \"Hm\"") "," RESULT("done"),
           TOOL ", \"add_generation_prompt\": true, \"enable_thinking\": true", &sample);
    render(p, SYSTEM_WITH_TOOLS("[]") "," USER, "", &sample);
    /* Some only take the thoughts out of earlier replies. */
    if (shows(p, USER "," SAYS("assistant", "<think>Hm</think>" PROBE) "," USER, "") &&
        !shows(p, USER "," SAYS("assistant", "<think>" PROBE "</think>Yes") "," USER, ""))
        buffer_append_string(&sample, "</think>");
    const reply_format format = reply_format_detect(buffer_text(&sample), t);
    p->out_of_memory |= sample.failed;
    buffer_free(&sample);
    return format;
}

gesso_status template_traits_probe(const chat_template *template, const tokenizer *t, template_traits *out,
                                   gesso_error *err) {
    prober *p = &(prober){.template = template};
    const reply_format format = reply_format_of(p, t);
    const bool shows_user = shows(p, SAYS("user", PROBE), "");
    const bool shows_system = shows(p, SAYS("system", PROBE) "," USER, "");
    const bool shows_tools = shows(p, USER, TOOLS(PROBE, ""));
    const bool tools_in_system =
        !shows_tools && format.calls == CALLS_PHI && shows(p, SYSTEM_WITH_TOOLS(PROBE) "," USER, "");
    const bool drops_tools = format.calls == CALLS_NONE || !(shows_tools || tools_in_system);
    const bool shows_call = shows(p, USER "," ROUND("", PROBE, "done"), TOOL);
    const size_t call_text = probe_position(p, USER "," ROUND(PROBE, "f", "done"), TOOL);
    const size_t result = probe_position(p, USER "," ROUND("Wait", "f", PROBE), TOOL);
    const char *two_calls = USER "," CALLS("", CALL("123456789", "f") "," CALL("987654321", PROBE), "");
    const char *responses = USER
        "," CALLS("", CALL("123456789", "f"), ", \"tool_responses\": [{\"name\": \"f\", \"response\": \"" PROBE "\"}]");
    *out = (template_traits){
        .template = template,
        .format = format,
        .calls = format.calls == CALLS_NONE ? CALLS_JSON : format.calls,
        .late_system = shows(p, USER "," ANSWER "," SAYS("system", PROBE) "," USER, ""),
        .lacks_system = shows_user && !shows_system,
        .system_in_last_turn = shows_system && !shows(p, SAYS("system", PROBE) "," USER "," ANSWER, ""),
        .developer_role = knows_developer(p),
        .alternates = shows_user && !shows(p, USER "," SAYS("user", PROBE), ""),
        .needs_user = shows_user && !shows(p, SAYS("system", PROBE), ""),
        .needs_question = shows_user && !shows(p, SAYS("user", "<tool_response>" PROBE "</tool_response>"), ""),
        .user_first = shows_user && !shows(p, ANSWER "," SAYS("user", PROBE), ""),
        .drops_documents = !shows(p, USER, ", \"documents\": [{\"title\": \"A\", \"text\": \"" PROBE "\"}]"),
        .reads_thinking =
            shows(p, USER "," CALLS("", CALL("123456789", "f"), ", \"thinking\": \"" PROBE "\""), TOOL) &&
            !shows(p, USER "," CALLS("", CALL("123456789", "f"), ", \"reasoning_content\": \"" PROBE "\""), TOOL),
        .drops_tools = drops_tools,
        .tools_in_system = tools_in_system,
        .tools_in_turn = shows_call && !shows(p, ROUND("", PROBE, "done") "," USER, TOOL),
        .plain_schemas = shows(p, USER, TOOLS("f", ", \"enum\": [\"" PROBE "\"]")) &&
                         !shows(p, USER, TOOLS("f", ", \"pattern\": \"" PROBE "\"")),
        .reads_nullable = reads_nullable(p),
        .flat_schemas = !shows_inner_descriptions(p),
        .needs_description =
            shows_tools && !shows(p, USER, TOOL_WITH(", \"parameters\": " OBJECT_OF("{\"type\": \"string\"}"))),
        .drops_calls = drops_tools || !shows_call,
        .drops_call_text = shows_call && !call_text,
        .single_calls = shows_call && !shows(p, two_calls, TOOL),
        .text_or_thought =
            shows_call && !shows(p, USER "," CALLS("Wait", CALL("123456789", PROBE), ", \"thinking\": \"Hm\""), TOOL),
        .short_ids = shows_call && !shows(p, USER "," CALLS("", CALL("call_1234567", PROBE), ""), TOOL),
        .skips_rounds = shows_call && !shows(p, USER "," ROUND("", "f", "done") "," SAYS("user", PROBE), TOOL),
        .drops_results = drops_tools || !result,
        .drops_lone_results = !shows(p, USER "," ANSWER "," RESULT(PROBE), TOOL),
        .results_inline = result && call_text > result,
        .tool_responses = shows(p, responses, TOOL),
    };
    return p->out_of_memory ? error_no_memory(err) : GESSO_OK;
}
