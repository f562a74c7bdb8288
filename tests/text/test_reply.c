/* The reply parser. Every reply is fed whole, a byte at a time, and cut in two at every place. A result is written as
 * its text, with [[thought]] and ((name arguments)) in their places. */
#include <string.h>

#include "support/check.h"
#include "text/reply/reply.h"

static const reply_format gemma = {THOUGHTS_CHANNEL, CALLS_GEMMA}, qwen3 = {THOUGHTS_TAG, CALLS_JSON},
                          qwen35 = {THOUGHTS_TAG, CALLS_QWEN_XML}, minicpm = {THOUGHTS_TAG, CALLS_PARAM_XML},
                          llama = {THOUGHTS_NONE, CALLS_LLAMA}, plain = {THOUGHTS_NONE, CALLS_NONE};

static const char tools_json[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"mix-paint\", \"parameters\": {\"properties\": {"
    "\"id\": {\"type\": \"string\"}, \"note\": {\"type\": \"string\"}, \"grams\": {\"type\": \"integer\"},"
    "\"maybe\": {\"type\": \"string\", \"nullable\": true}, \"size\": {\"enum\": [\"1\", \"2\"]}}}}}]";

typedef struct {
    buffer text;
    bool thinking;
} record;

static void write_down(void *context, reply_part part, const char *text, size_t length, const char *name) {
    record *r = context;
    assert_true(length > 0);
    if (part == REPLY_THOUGHT && r->thinking) buffer_truncate(&r->text, r->text.length - strlen("]]"));
    if (part == REPLY_THOUGHT && !r->thinking) buffer_append_string(&r->text, "[[");
    if (part == REPLY_CALL) buffer_printf(&r->text, "((%s ", name);
    buffer_append(&r->text, text, length);
    buffer_append_string(&r->text, part == REPLY_THOUGHT ? "]]" : part == REPLY_CALL ? "))" : "");
    r->thinking = part == REPLY_THOUGHT;
}

static void check_with(reply_format format, json_t *tools, const char *prompt, const char *reply, const char *want) {
    const size_t length = strlen(reply);
    for (size_t cut = 0; cut <= length + 1; cut++) {
        record r = {0};
        reply_parser *p = reply_parser_new(format, prompt, strlen(prompt), tools, (reply_sink){&r, write_down});
        if (cut <= length)
            assert_true(reply_parser_feed(p, reply, cut) && reply_parser_feed(p, reply + cut, length - cut));
        for (size_t i = 0; cut > length && i < length; i++) assert_true(reply_parser_feed(p, reply + i, 1));
        assert_true(reply_parser_finish(p));
        CHECK(!strcmp(buffer_text(&r.text), want), "%s\ncut at %zu gave\n%s\nnot\n%s", reply, cut, buffer_text(&r.text),
              want);
        reply_parser_free(p);
        buffer_free(&r.text);
    }
}

static void check_after(reply_format format, const char *prompt, const char *reply, const char *want) {
    json_t *tools = json_loads(tools_json, 0, NULL);
    check_with(format, tools, prompt, reply, want);
    json_decref(tools);
}

static void check(reply_format format, const char *reply, const char *want) { check_after(format, "", reply, want); }
static void check_unchanged(reply_format format, const char *reply) { check(format, reply, reply); }

#define Q "<|\"|>"

static void test_gemma(void **state) {
    (void)state;
    check(gemma,
          "<|channel>thought\nBlue, then.\n<channel|><|tool_call>call:mix-paint{label:" Q "sky {2}, \"pale\"" Q
          ",mix:[{grams:40,id:" Q "007" Q "}],opts:{note:null,thin:true}}<tool_call|>",
          "[[Blue, then.]]((mix-paint {\"label\":\"sky {2}, \\\"pale\\\"\",\"mix\":[{\"grams\":40,\"id\":\"007\"}],"
          "\"opts\":{\"note\":null,\"thin\":true}}))");
    check(gemma, "<|channel>thought\n<channel|>1. a\n2. thought\n", "1. a\n2. thought\n");
    check(gemma, "<|channel>thoughts race<channel|>x", "[[thoughts race]]x");
    check(gemma, "<|channel>thought<channel|>x", "x");
    check(gemma, "<|channel>thought\ncut sh", "[[cut sh]]");
    check(gemma, "<|channel>thought\nSo.\n<|tool_call>call:a{}<tool_call|><|tool_call>call:b.2{x:-1.5e3}<tool_call|>",
          "[[So.]]((a {}))((b.2 {\"x\":-1.5e3}))");
    check(gemma, "<|tool_call>call:save-note{text:" Q "a}, b:{" Q ",at:{line:3},top:true}<tool_call|>",
          "((save-note {\"text\":\"a}, b:{\",\"at\":{\"line\":3},\"top\":true}))");
    check(gemma, "Wait.\n<|tool_call>call:a{s:" Q "<tool_call|>\\n\n" Q "}<tool_call|>\n",
          "Wait.((a {\"s\":\"<tool_call|>\\\\n\\n\"}))");
    check(gemma, "<|tool_call>call:a{ \"k\": 'v', my key: [1, ], }", "((a {\"k\":\"v\",\"my key\":[1]}))");
    check_after(gemma, "<tool_response|><|channel>thought\n", "Fine.<channel|>It is 17.", "[[Fine.]]It is 17.");
    check_after(gemma, "<|turn>model\n<|channel>thought\n<channel|>", "Hi", "Hi");
    check_after(gemma, "<|turn>user\nWhat is <|channel>?<turn|>\n<|turn>model\n", "Hi", "Hi");
    check_unchanged(gemma, " {\"thought\": 1} a < b <|chan é ");
}

static void test_garbled_calls_stay_as_text(void **state) {
    (void)state;
    check(gemma, "So\n<|tool_call>call:a{x:}<tool_call|> and", "So\ncall:a{x:} and");
    check(gemma, "<|tool_call>call:a{x:" Q "cut", "call:a{x:\"cut");
    check(gemma, "<|tool_call>call:a{x:007}<tool_call|>", "call:a{x:007}");
    check(gemma, "<|tool_call>call:a{x:'open}<tool_call|><|tool_call>call:b{}<tool_call|>", "call:a{x:'open}((b {}))");
    check(qwen3, "<tool_call>{\"arguments\": {}}</tool_call>", "{\"arguments\": {}}");
    check(qwen3, "<tool_call>{\"name\": \"a\", \"city\": 1}</tool_call>", "{\"name\": \"a\", \"city\": 1}");
    check(qwen3, "<tool_call>{\"name\": \"a\", \"arguments\": [1]}</tool_call>",
          "{\"name\": \"a\", \"arguments\": [1]}");
    check(qwen35, "<tool_call><function=a><parameter=x>1</parameter>", "a: x: 1");
    check(minicpm, "<function name=\"a\"><param name=\"x\">1</function>", "\"a\": \"x\": 1");

    buffer deep = {0};
    buffer_append_string(&deep, "<|tool_call>call:a{x:");
    for (int i = 0; i < 400; i++) buffer_append_byte(&deep, i < 200 ? '[' : ']');
    buffer_append_string(&deep, "}");
    check(gemma, buffer_text(&deep), buffer_text(&deep) + strlen("<|tool_call>"));
    buffer_free(&deep);
}

static void test_qwen3(void **state) {
    (void)state;
    check(qwen3,
          "<think>\nBlue, then.\n</think>\n\n<tool_call>\n{\"name\": \"mix-paint\", \"arguments\": {\"id\": \"007\", "
          "\"grams\": 40}}\n</tool_call>\n<tool_call>\n{\"name\": \"b\"}\n</tool_call>",
          "[[Blue, then.]]((mix-paint {\"id\":\"007\",\"grams\":40}))((b {}))");
    check(qwen3, "\n<think>\n\n</think>\n\nHi", "Hi");
    check(qwen3, "<think>Use <tool_call> tags.</think>Write <think>x</think>.",
          "[[Use <tool_call> tags.]]Write <think>x</think>.");
    check(qwen3, "<tool_call>{\"arguments\": \"{\\\"s\\\": \\\"</tool_call>\\\"}\", \"name\": \"a\"}</tool_call>",
          "((a {\"s\":\"</tool_call>\"}))");
    check(qwen3,
          "<tool_call>{\"name\": \"a\", \"arguments\": {\"s\": \"\\ud83c\\udfa8\\u00e9\\ud83c\\u0001\\d\", \"n\": "
          "12345678901234567890123}}</tool_call>",
          "((a {\"s\":\"🎨é\xEF\xBF\xBD\\u0001\\\\d\",\"n\":12345678901234567890123}))");
    check_after(qwen3, "assistant\n<think>\n\n</think>\n\n", "Hi", "Hi");
}

#define MIXED                                                                                                          \
    "[[Blue, then.]]((mix-paint {\"id\":\"007\",\"grams\":40,\"thin\":true,\"tags\":[\"a\",\"b\"],\"note\":\"x < "     \
    "y\\nz\"}))"

static void test_qwen35(void **state) {
    (void)state;
    check_after(qwen35, "assistant\n<think>\n",
                "Blue, then.\n</think>\n\n<tool_call>\n<function=mix-paint>\n<parameter=id>\n007\n</parameter>\n"
                "<parameter=grams>\n40\n</parameter>\n<parameter=thin>\nTrue\n</parameter>\n<parameter=tags>\n"
                "[\"a\", \"b\"]\n</parameter>\n<parameter=note>\nx < y\nz\n</parameter>\n</function>\n</tool_call>",
                MIXED);
    check(qwen35,
          "<tool_call>\n<function=mix-paint>\n<parameter=id>\n12\n</parameter>\n<parameter=maybe>\nNone\n</parameter>\n"
          "<parameter=size>\n1\n</parameter>\n<parameter=grams>\na lot\n</parameter>\n"
          "<parameter=note>\n\n</parameter></tool_call>\n\n</parameter>\n</function>\n</tool_call>",
          "((mix-paint {\"id\":\"12\",\"maybe\":null,\"size\":\"1\",\"grams\":\"a "
          "lot\",\"note\":\"\\n</parameter></tool_call>\\n\"}))");
}

static void test_minicpm(void **state) {
    (void)state;
    check_after(minicpm, "assistant\n<think>\n",
                "Blue, then.\n</think>\n\n<function name=\"mix-paint\"><param name=\"id\">007</param><param "
                "name=\"grams\">40</param><param name=\"thin\">True</param><param name=\"tags\">['a', 'b']</param>"
                "<param name=\"note\"><![CDATA[x < y\nz]]></param></function>",
                MIXED);
    check(minicpm,
          "<function name=\"a\"><param name=\"s\"><![CDATA[</param></function>]]></param><param name=\"o\">{'k': None, "
          "'q': \"it's\"}</param></function>\n<function name=\"b\"></function>",
          "((a {\"s\":\"</param></function>\",\"o\":{\"k\":null,\"q\":\"it's\"}}))((b {}))");
}

static void test_llama(void **state) {
    (void)state;
    static const char call[] = "{\"name\": \"mix-paint\", \"parameters\": {\"id\": \"007\", \"grams\": 40}}";
    check(llama, call, "((mix-paint {\"id\":\"007\",\"grams\":40}))");
    check_with(llama, NULL, "", call, call);
    check(llama, "<|python_tag|>{\"type\": \"function\", \"name\": \"mix-paint\", \"parameters\": {}}\n",
          "((mix-paint {}))");
    check(llama, "<|python_tag|>brave_search.call(query=\"a, b)\", n=2)",
          "((brave_search {\"query\":\"a, b)\",\"n\":2}))");
    check_unchanged(llama, "{\"name\": \"Ada\", \"parameters\": {}}");
    check_unchanged(llama, "Try {\"name\": \"mix-paint\", \"parameters\": {}}");
    check_unchanged(llama, " {\"name\": \"mix-paint\", \"parameters\": {}} would do");
}

static void test_plain(void **state) {
    (void)state;
    check_unchanged(plain, " <think>a</think><tool_call>{\"name\": \"a\"}</tool_call>\n");
}

static void test_text_is_not_held_back(void **state) {
    (void)state;
    record r = {0};
    reply_parser *p = reply_parser_new(qwen3, "", 0, NULL, (reply_sink){&r, write_down});
    static const char start[] = "<think>\nHm</think>\n\nIf a < b <to";
    assert_true(reply_parser_feed(p, start, strlen(start)));
    assert_string_equal(buffer_text(&r.text), "[[Hm]]If a < b");
    reply_parser_free(p);
    buffer_free(&r.text);
}

static void test_detection(void **state) {
    (void)state;
    const struct {
        const char *source;
        reply_format format;
    } cases[] = {
        {"<|channel>thought <|tool_call>", gemma},
        {"</think> <tool_call>", qwen3},
        {"</think> <tool_call>\\n<function=", qwen35},
        {"</think> <function name=\"", minicpm},
        {"<|python_tag|>", llama},
        {"<|im_start|>", plain},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        const reply_format got = reply_format_detect(cases[i].source, NULL);
        CHECK(got.thoughts == cases[i].format.thoughts && got.calls == cases[i].format.calls, "%s", cases[i].source);
    }
    static const char *const minicpm_tokens[] = {"<function", "</function>", "<param", "</param>"};
    for (size_t i = 0; i < COUNT(minicpm_tokens); i++)
        assert_true(reply_format_reads(minicpm, minicpm_tokens[i], strlen(minicpm_tokens[i])));
    assert_false(reply_format_reads(gemma, "<pad>", strlen("<pad>")));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_gemma),     cmocka_unit_test(test_garbled_calls_stay_as_text),
        cmocka_unit_test(test_qwen3),     cmocka_unit_test(test_qwen35),
        cmocka_unit_test(test_minicpm),   cmocka_unit_test(test_llama),
        cmocka_unit_test(test_plain),     cmocka_unit_test(test_text_is_not_held_back),
        cmocka_unit_test(test_detection),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
