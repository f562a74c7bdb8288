/* What probes learn of a template, and that no text is lost on the way through one. The small templates here each have
 * one habit of a published template. JSON is written with ` for ". */
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "api/chat/conversation.h"
#include "support/check.h"
#include "support/scratch.h"

#define SAYS(role, text) "{`role`: `" role "`, `content`: `" text "`}"
#define USER SAYS("user", "u")
#define AFTER_REPLY(text) "[" USER "," SAYS("assistant", text) "," USER "]"
#define WITH_TOOL(parameters)                                                                                          \
    "{`messages`: [" USER                                                                                              \
    "], `tools`: [{`type`: `function`, `function`: {`name`: `f`, `description`: `F.`, `parameters`: " parameters       \
    "}}]}"
#define WITH_PROPERTY(schema) WITH_TOOL("{`type`: `object`, `properties`: {`max_n`: " schema "}}")
#define CALL(id, text) "{`id`: `" id "`, `type`: `function`, `function`: {`name`: `f`, `arguments`: {`x`: `" text "`}}}"
#define ROUND(text, second, result)                                                                                    \
    "{`role`: `assistant`, `content`: `" text "`, `reasoning_content`: `h`, `tool_calls`: [" CALL(                     \
        "call_1", "a") "," CALL("call_2", second) "]},"                                                                \
                                                  "{`role`: `tool`, `tool_call_id`: `call_1`, `content`: `q`}, "       \
                                                  "{`role`: `tool`, `tool_call_id`: `call_2`, `content`: `" result     \
                                                  "`}"
#define EACH_MESSAGE(body) "{% for m in messages %}" body "{% endfor %}"
#define PLAIN EACH_MESSAGE("[{{ m.role }}]{{ m.content }}")

static chat_template *template_from(void **state, const char *source) {
    char path[PATH_MAX];
    gesso_error err = {0};
    chat_template *template = NULL;
    CHECK_OK(chat_template_load(NULL, scratch_file(path, state, "t.jinja", source, strlen(source)), &template, &err));
    return template;
}

static template_traits traits_of(const chat_template *template) {
    gesso_error err = {0};
    template_traits traits;
    CHECK_OK(template_traits_probe(template, NULL, &traits, &err));
    return traits;
}

static buffer render(const chat_template *template, const char *chat) {
    buffer text = {0}, prompt = {0};
    for (; *chat; chat++) buffer_append_byte(&text, (char)(*chat == '`' ? '"' : *chat));
    gesso_error err = {0};
    json_t *json = NULL;
    conversation c;
    CHECK_OK(json_parse(text.data, text.length, buffer_text(&text), &json, &err));
    CHECK_OK(conversation_prepare(json, traits_of(template), HISTORY_STRICT, &c, &err));
    json_object_set_new(c.variables, "eos_token", json_string("</s>"));
    CHECK_OK(conversation_render(&c, &prompt, &err));
    conversation_free(&c);
    json_decref(json);
    buffer_free(&text);
    return prompt;
}

static void check_prompt(void **state, const char *source, const char *chat, const char *expected) {
    chat_template *template = template_from(state, source);
    buffer prompt = render(template, chat);
    assert_string_equal(buffer_text(&prompt), expected);
    buffer_free(&prompt);
    chat_template_free(template);
}

static void test_quoted_thought_markers(void **state) {
    static const char tags[] = EACH_MESSAGE("[{{ m.content.split('</think>')[-1] }}]");
    check_prompt(state, tags, AFTER_REPLY("End it with </think> and go on."),
                 "[u][End it with </think> and go on.][u]");
    check_prompt(state, tags, AFTER_REPLY("Write <think>x</think>."), "[u][Write <think>x</think>.][u]");
    check_prompt(state, tags, AFTER_REPLY("<think>hm</think>Yes"), "[u][Yes][u]");
    check_prompt(state, tags, AFTER_REPLY("<think>hm</think>a</think>b"), "[u][a</think>b][u]");
    static const char channels[] = EACH_MESSAGE("[{{ m.content.split('<|channel>')[0] }}]") "<|channel>";
    check_prompt(state, channels, AFTER_REPLY("a <|channel> b"), "[u][a <|channel> b][u]<|channel>");
}

static void test_system_text_that_follows_the_last_turn(void **state) {
    static const char source[] =
        EACH_MESSAGE("{% if m.role != 'system' %}[{% if loop.last and m.role == 'user' and "
                     "messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}{{ m.content }}]{% endif %}");
    check_prompt(state, source, "[" SAYS("system", "s") "," USER "]", "[s|u]");
    check_prompt(state, source,
                 "[" SAYS("system", "s") "," USER "," SAYS("assistant", "a") "," USER "," SAYS("assistant", "b") "]",
                 "[u][a][s\n\nu][b]");
}

static void test_a_result_is_no_question(void **state) {
    static const char source[] = "{% set n = namespace(asked=false) %}" EACH_MESSAGE(
        "{% if m.role == 'user' and not m.content.strip().startswith('<tool_response>') %}{% set n.asked = true %}{% "
        "endif %}") "{{ raise_exception('no question') if not n.asked }}" PLAIN;
    static const char chat[] = "[" SAYS("user", " <tool_response>r</tool_response> ") "]";
    check_prompt(state, source, chat, "[user][user] <tool_response>r</tool_response> ");
    check_prompt(state, PLAIN, chat, "[user] <tool_response>r</tool_response> ");
}

/* As Mistral's: ids have nine characters, and turns alternate even around a round of calls. */
static void test_rounds_that_do_not_count_as_turns(void **state) {
    static const char source[] = "{% set n = namespace(turns=0) %}{{ tools | tojson if tools }}" EACH_MESSAGE(
        "{% if m.role == 'tool' %}{{ raise_exception('id') if m.tool_call_id | length != 9 }}({{ m.content }})"
        "{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 "
        "}}"
        "{{ c.function.name }}{{ c.function.arguments.x }}{% endfor %}"
        "{% else %}{{ raise_exception('turns') if (m.role == 'user') != (n.turns % 2 == 0) }}"
        "{% set n.turns = n.turns + 1 %}[{{ m.content }}]{% endif %}");
    check_prompt(state, source, "[" USER "," ROUND("", "b", "r") "," USER "]", "[u][TOOL_CALLS]fafb(q)(r\n\nu)");
    check_prompt(state, source, "[" USER "," ROUND("t", "b", "r") "," SAYS("assistant", "a") "]",
                 "[u][TOOL_CALLS]fafb(q)(r)[t\n\na]");
}

/* As gpt-oss's: a message has one call, with either a text or a thought beside it. */
static void test_harmony(void **state) {
    static const char source[] = "{{ tools | tojson if tools }}{{ reasoning_effort }}" EACH_MESSAGE(
        "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}[{{ m.thinking }}{{ m.content }}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|channel|>{{ f.name }}<|message|>{{ f.arguments.x "
        "}}{% endif %}]");
    check_prompt(state, source, "[" USER "," ROUND("t", "b", "r") "]",
                 "[u][h\n\nt<|channel|>f<|message|>a][q][<|channel|>f<|message|>b][r]");
    check_prompt(state, source,
                 "{`messages`: [" USER
                 "," SAYS("assistant", "a") "], `continue_final_message`: true, `enable_thinking`: false}",
                 "low[u]<|channel|>final<|message|>a");
}

/* As Phi-4-mini's, which knows no calls. */
static void test_tools_in_the_system_message(void **state) {
    static const char source[] = EACH_MESSAGE("[{{ m.content }}{{ '<|tool|>' ~ m.tools ~ '<|/tool|>' if m.tools }}]");
    check_prompt(
        state, source, "{`messages`: [" SAYS("system", "s") "," ROUND("", "b", "r") "], `tools`: [{`name`: `f`}]}",
        "[s<|tool|>[{\"name\": \"f\"}]<|/tool|>][<|tool_call|>[{\"name\": \"f\", \"arguments\": {\"x\": \"a\"}}, "
        "{\"name\": \"f\", \"arguments\": {\"x\": \"b\"}}]<|/tool_call|>][q][r]");
}

static void test_roles(void **state) {
    static const char picky[] =
        EACH_MESSAGE("{% if m.role in ['user', 'developer', 'ipython'] %}[{{ m.role }}]{{ m.content }}{% endif %}");
    static const char chat[] = "[" SAYS("developer", "d") "," SAYS("critic", "c") "," SAYS("ipython", "i") "]";
    check_prompt(state, PLAIN, chat, "[system]d[critic]c[ipython]i");
    check_prompt(state, picky, "[" USER "," SAYS("critic", "c") "," SAYS("ipython", "i") "]",
                 "[user]u[user]critic\n\nc[ipython]i");
    check_prompt(state, EACH_MESSAGE("[{{ 'dev' if m.role == 'developer' else m.role }}]{{ m.content }}"), chat,
                 "[dev]d[critic]c[ipython]i");
}

static void test_documents(void **state) {
    static const char chat[] = "{`messages`: [" USER "], `documents`: [{`text`: `d`}]}";
    check_prompt(state, PLAIN, chat, "[system]You can use these documents:\n{\"text\": \"d\"}[user]u");
    check_prompt(state, "{{ documents[0].text if documents }}" PLAIN, chat, "d[user]u");
}

static void test_schema_keywords(void **state) {
    static const char source[] =
        "<tool_call>{% for t in tools or [] %}{{ t.function.name }}:{{ t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}|{{ p.description }}{{ p.enum }}{% endfor %}{% endfor "
        "%}";
    check_prompt(state, source, WITH_PROPERTY("{`type`: `integer`, `description`: `N.`, `minimum`: 1, `default`: 5}"),
                 "<tool_call>f:F.|N.\n{\"minimum\": 1, \"default\": 5}");
    check_prompt(state, source, WITH_PROPERTY("{`type`: [`string`, `null`], `format`: `date`, `title`: `Due`}"),
                 "<tool_call>f:F.|{\"format\": \"date\", \"title\": \"Due\", \"nullable\": true}");
    check_prompt(state, source, WITH_PROPERTY("{`type`: `string`, `enum`: [`a`], `title`: `Max N`, `default`: null}"),
                 "<tool_call>f:F.|['a']");
    check_prompt(
        state, source,
        WITH_TOOL(
            "{`properties`: {}, `$schema`: `s`, `title`: `T`, `description`: `D.`, `additionalProperties`: false}"),
        "<tool_call>f:F.\n{\"description\": \"D.\"}");
    check_prompt(state, source, WITH_PROPERTY("{`type`: `array`, `items`: {`description`: `D.`}}"),
                 "<tool_call>f:F.|{\"items\": {\"description\": \"D.\"}}");
    check_prompt(state, "<tool_call>{{ tools[0].function.parameters.properties }}{{ tools[0].function.name }}",
                 WITH_PROPERTY("{`minimum`: 1}"), "<tool_call>{'max_n': {'minimum': 1}}f");
}

static void test_only_what_is_rendered_counts(void **state) {
    chat_template *template =
        template_from(state, "{# <tool_call> </think> 'developer' nullable tool_responses <|tool_response> #}" PLAIN);
    template_traits t = traits_of(template);
    assert_false(t.format.calls || t.format.thoughts || t.developer_role || t.plain_schemas || t.tool_responses ||
                 t.results_inline);
    chat_template_free(template);
    template = template_from(state, "{{ '<tool_' ~ 'call>' if tools }}" PLAIN);
    assert_int_equal(traits_of(template).format.calls, CALLS_JSON);
    chat_template_free(template);
}

/* The formats are those of the table in docs/templates.md. */
static void check_published_format(const char *path, template_traits t) {
    static const struct {
        const char *name;
        reply_format format;
    } known[] = {
        {"gemma", {THOUGHTS_CHANNEL, CALLS_GEMMA}},         {"qwen2.5.", {THOUGHTS_NONE, CALLS_JSON}},
        {"qwen3.jinja", {THOUGHTS_TAG, CALLS_JSON}},        {"smollm3", {THOUGHTS_TAG, CALLS_JSON}},
        {"qwen3.5", {THOUGHTS_TAG, CALLS_QWEN_XML}},        {"minicpm5", {THOUGHTS_TAG, CALLS_PARAM_XML}},
        {"llama3", {THOUGHTS_NONE, CALLS_LLAMA}},           {"mistral-nemo", {THOUGHTS_NONE, CALLS_MISTRAL_LIST}},
        {"ministral3", {THOUGHTS_BRACKETS, CALLS_MISTRAL}}, {"phi4-mini", {THOUGHTS_NONE, CALLS_PHI}},
        {"lfm2.jinja", {THOUGHTS_NONE, CALLS_PYTHON}},      {"gpt-oss", {THOUGHTS_HARMONY, CALLS_HARMONY}}};
    const char *name = basename(path);
    for (size_t i = 0; i < COUNT(known); i++)
        if (strstr(name, known[i].name))
            CHECK(t.format.thoughts == known[i].format.thoughts && t.format.calls == known[i].format.calls, "%s", name);
    const bool gemma = strstr(name, "gemma"), harmony = strstr(name, "gpt-oss");
    CHECK(t.developer_role == (gemma || harmony) && t.plain_schemas == (gemma || harmony) &&
              t.results_inline == gemma && t.tool_responses == gemma,
          "%s", name);
}

static void test_published_templates_lose_nothing(void **state) {
    static const char *const chats[] = {
        AFTER_REPLY("KEPT </think> a"),
        AFTER_REPLY("a <|channel> KEPT"),
        "[" SAYS("system", "KEPT") "," USER "," SAYS("assistant", "a") "]",
        "[" SAYS("user", "<tool_response>KEPT</tool_response>") "]",
        "[" USER "," SAYS("assistant", "a") "," SAYS("tool", "KEPT") "]",
        "{`messages`: [" USER "], `documents`: [{`text`: `KEPT`}]}",
        "[" USER "," ROUND("KEPT", "b", "r") "," SAYS("assistant", "a") "," USER "]",
        "[" USER "," ROUND("t", "KEPT", "r") "]",
        "[" USER "," ROUND("t", "b", "KEPT") "," USER "]",
        "[" USER "," ROUND("t", "b", "r") "," SAYS("user", "KEPT") "]",
        WITH_PROPERTY("{`type`: `string`, `default`: `KEPT`}"),
        WITH_PROPERTY("{`type`: `array`, `items`: {`type`: `object`, `properties`: {`a`: {`format`: `KEPT`}}}}"),
        WITH_PROPERTY("{`type`: `object`, `properties`: {}, `additionalProperties`: {`description`: `KEPT`}}"),
        WITH_PROPERTY("{`properties`: {`KEPT`: {`type`: `string`}}}"),
        "{`messages`: [" USER "], `tools`: [{`type`: `function`, `function`: {`name`: `KEPT`, `parameters`: {`type`: "
        "`object`, `properties`: {}}}}]}",
    };
    const char *folder = getenv("GESSO_TEMPLATE_CASES");
    if (!folder || !*folder) {
        print_message("skipped: GESSO_TEMPLATE_CASES names no folder of published templates\n");
        skip();
    }
    gesso_error err = {0};
    static const char tokens[] = "{\"bos_token\": \"<s>\", \"eos_token\": \"</s>\"}";
    char pattern[PATH_MAX];
    scratch_file(pattern, state, "tokenizer_config.json", tokens, strlen(tokens));
    CHECK_OK(path_join(pattern, folder, "*.jinja", &err));
    glob_t found;
    CHECK(glob(pattern, 0, NULL, &found) == 0, "nothing matches %s", pattern);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        chat_template *template = NULL;
        CHECK_OK(chat_template_load(*state, found.gl_pathv[i], &template, &err));
        check_published_format(found.gl_pathv[i], traits_of(template));
        for (size_t j = 0; j < COUNT(chats); j++) {
            buffer prompt = render(template, chats[j]);
            CHECK(strstr(buffer_text(&prompt), "KEPT"), "%s lost text of %s", found.gl_pathv[i], chats[j]);
            buffer_free(&prompt);
        }
        chat_template_free(template);
    }
    globfree(&found);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_quoted_thought_markers),
        cmocka_unit_test(test_system_text_that_follows_the_last_turn),
        cmocka_unit_test(test_a_result_is_no_question),
        cmocka_unit_test(test_rounds_that_do_not_count_as_turns),
        cmocka_unit_test(test_harmony),
        cmocka_unit_test(test_tools_in_the_system_message),
        cmocka_unit_test(test_roles),
        cmocka_unit_test(test_documents),
        cmocka_unit_test(test_schema_keywords),
        cmocka_unit_test(test_only_what_is_rendered_counts),
        cmocka_unit_test(test_published_templates_lose_nothing),
    };
    return cmocka_run_group_tests(tests, scratch_make, scratch_remove);
}
