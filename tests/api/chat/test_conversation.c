/* Conversations as clients send them, and as templates get them. JSON is written here with ' for ". */
#include <stdlib.h>
#include <string.h>

#include "api/chat/conversation.h"
#include "support/check.h"

static json_t *parse(const char *text) {
    buffer quoted = {0};
    for (; *text; text++) buffer_append_byte(&quoted, (char)(*text == '\'' ? '"' : *text));
    gesso_error err = {0};
    json_t *json = NULL;
    CHECK_OK(json_parse(quoted.data, quoted.length, buffer_text(&quoted), &json, &err));
    buffer_free(&quoted);
    return json;
}

static gesso_status prepare(const char *chat, template_traits traits, conversation *out, gesso_error *err) {
    json_t *json = parse(chat);
    const gesso_status status = conversation_prepare(json, traits, HISTORY_STRICT, out, err);
    json_decref(json);
    return status;
}

static void check_variable(template_traits traits, const char *chat, const char *name, const char *expected) {
    gesso_error err = {0};
    conversation c;
    CHECK_OK(prepare(chat, traits, &c, &err));
    json_t *want = parse(expected), *got = json_object_get(c.variables, name);
    CHECK(json_equal(got, want), "got %s\nwant %s", json_dumps(got, JSON_ENCODE_ANY), expected);
    json_decref(want);
    conversation_free(&c);
}

static const template_traits simple = {0}, gemma = {.late_system = true,
                                                    .developer_role = true,
                                                    .plain_schemas = true,
                                                    .reads_nullable = true,
                                                    .results_inline = true,
                                                    .tool_responses = true};

#define SAYS(role, text) "{'role': '" role "', 'content': '" text "'}"
#define CALL(id) "{'id': '" id "', 'function': {'name': 'f', 'arguments': {}}}"
#define RESULT(id) "{'role': 'tool', 'tool_call_id': '" id "', 'content': '" id "'}"
#define CALLS(members) "{'role': 'assistant', " members ", 'tool_calls': [" CALL("a") "," CALL("b") "]}"
#define USER SAYS("user", "u")

static void test_messages_take_one_shape(void **state) {
    (void)state;
    check_variable(simple, "[{'role': 'developer', 'content': [{'type': 'text', 'text': 'a'}, 'b'], 'tool_calls': []}]",
                   "messages", "[" SAYS("system", "a\\nb") "]");
    check_variable(
        simple,
        "[{'role': 'assistant', 'content': null, 'reasoning': 'r', 'tool_calls': [{'function': {'name': 'f', "
        "'arguments': '{\\'id\\': 1}'}}, {'function': {'name': 'g', 'arguments': ''}}]}]",
        "messages",
        "[{'role': 'assistant', 'content': '', 'reasoning_content': 'r', 'tool_calls': [{'function': {'name': "
        "'f', 'arguments': {'id': 1}}}, {'function': {'name': 'g', 'arguments': {}}}]}]");
    check_variable(simple, "[" USER "]", "add_generation_prompt", "true");
    check_variable(simple, "{'messages': [" USER "], 'add_generation_prompt': false}", "add_generation_prompt",
                   "false");
    check_variable(simple, "{'messages': [" USER "], 'tools': []}", "tools", "null");
}

static void test_results_follow_their_calls(void **state) {
    (void)state;
    check_variable(simple, "[" CALLS("'content': 't'") "," RESULT("x") "," RESULT("b") "," RESULT("a") "]", "messages",
                   "[" CALLS("'content': 't'") "," RESULT("a") "," RESULT("b") "," RESULT("x") "]");
}

static void test_text_beside_a_call_keeps_the_turn_open(void **state) {
    (void)state;
    check_variable(gemma, "[" USER "," CALLS("'content': 't'") "," RESULT("a") "]", "messages",
                   "[" USER "," CALLS("'content': '', 'reasoning_content': 't'") "," RESULT("a") "]");
    check_variable(
        gemma, "[" CALLS("'content': 't'") "," RESULT("b") "," RESULT("a") "," SAYS("assistant", "done") "," USER "]",
        "messages",
        "[" CALLS("'content': '', 'tool_responses': [{'name': 'f', 'response': 'a'}, {'name': 'f', "
                  "'response': 'b'}]") "," SAYS("assistant", "t\\n\\ndone") "," USER "]");
}

static void test_late_system_messages(void **state) {
    (void)state;
    static const char chat[] =
        "[" SAYS("system", "1") "," SAYS("system", "2") "," USER "," SAYS("system", "3") "," SAYS(
            "assistant", "a") "," SAYS("system", "4") "," USER "," SAYS("assistant", "a") "," SAYS("system", "5") "]";
    check_variable(gemma, chat, "messages", chat);
    check_variable(simple, chat, "messages",
                   "[" SAYS("system", "1\\n\\n2") "," SAYS("user", "u\\n\\n3") "," SAYS("assistant", "a") "," SAYS(
                       "user", "4\\n\\nu") "," SAYS("assistant", "a") "," SAYS("user", "5") "]");
}

#define TOOLS(parameters) "[{'function': {'name': 'f', 'parameters': " parameters "}}]"
#define REAL_TOOLS                                                                                                     \
    TOOLS("{'$defs': {'A/1': {'type': 'object', 'description': 'inner', 'properties': {'next': {'$ref': "              \
          "'#/$defs/A~11'}}}}, 'properties': {'type': {'type': ['string', 'null']}, 'b': {'anyOf': [{'$ref': "         \
          "'#/$defs/A~11'}, {'type': 'null'}], 'description': 'outer'}, 'c': {'items': {'$ref': 'other.json'}}, 'd': " \
          "{'type': ['string', 'integer']}}}")

static void test_real_schemas(void **state) {
    (void)state;
    static const char chat[] = "{'messages': [" USER "], 'tools': " REAL_TOOLS "}";
    check_variable(simple, chat, "tools", REAL_TOOLS);
    check_variable(
        gemma, chat, "tools",
        TOOLS("{'properties': {'type': {'type': 'string', 'nullable': true}, 'b': {'type': 'object', 'nullable': true, "
              "'description': 'outer', 'properties': {'next': {'type': 'object'}}}, 'c': {'description': "
              "'{\\'items\\': {\\'$ref\\': \\'other.json\\'}}'}, 'd': {'type': ['string', 'integer']}}}"));
}

static void test_references_cannot_explode(void **state) {
    (void)state;
    buffer chat = {0};
    buffer_append_string(&chat, "{'messages': [" USER "], 'tools': [{'parameters': {'$ref': '#/d0'");
    for (int i = 0; i < 40; i++)
        buffer_printf(&chat, ", 'd%d': {'anyOf': [{'$ref': '#/d%d'}, {'$ref': '#/d%d'}]}", i, i + 1, i + 1);
    buffer_append_string(&chat, "}}]}");
    gesso_error err = {0};
    conversation c;
    CHECK_FAILS(prepare(buffer_text(&chat), gemma, &c, &err), GESSO_INVALID, "with references inlined");
    buffer_free(&chat);
}

static void test_bad_conversations(void **state) {
    (void)state;
    static const struct {
        const char *chat, *words;
    } cases[] = {
        {"7", "one or more messages"},
        {"{'messages': []}", "one or more messages"},
        {"[" USER ", 'hi']", "messages[1]: a message needs a role"},
        {"[{'role': 'user', 'content': 5}]", "content must be"},
        {"[{'role': 'user', 'content': [{'type': 'text'}]}]", "content[0] has no text"},
        {"[{'role': 'assistant', 'tool_calls': {}}]", "tool_calls must be a list"},
        {"[{'role': 'assistant', 'tool_calls': [1]}]", "needs a function with a name"},
        {"[{'role': 'assistant', 'tool_calls': [{'name': 'f', 'arguments': '{'}]}]", "not valid JSON"},
        {"[{'role': 'assistant', 'tool_calls': [{'name': 'f', 'arguments': '[]'}]}]", "must be a JSON object"},
        {"{'messages': [" USER "], 'tools': {}}", "tools must be a list"},
        {"{'messages': [" USER "], 'tools': [1]}", "tools[0] must be an object"},
    };
    gesso_error err = {0};
    conversation c;
    for (size_t i = 0; i < COUNT(cases); i++)
        CHECK_FAILS(prepare(cases[i].chat, simple, &c, &err), GESSO_INVALID, cases[i].words);
    CHECK_FAILS(prepare("[{'role': 'user', 'content': [{'type': 'input_audio'}]}]", simple, &c, &err),
                GESSO_UNSUPPORTED, "input_audio");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_messages_take_one_shape),
        cmocka_unit_test(test_results_follow_their_calls),
        cmocka_unit_test(test_text_beside_a_call_keeps_the_turn_open),
        cmocka_unit_test(test_late_system_messages),
        cmocka_unit_test(test_real_schemas),
        cmocka_unit_test(test_references_cannot_explode),
        cmocka_unit_test(test_bad_conversations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
