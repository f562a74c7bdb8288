/* Each scorer, on replies that must pass and replies that must fail. JSON is written here with ' for ". */
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "workbench/eval/task.h"
#include "workbench/eval/tasks/instructions.h"

static gesso_error err;

static json_t *parse(const char *text) {
    char *copy = strdup(text);
    for (char *c = copy; (c = strchr(c, '\''));) *c = '"';
    json_t *value = NULL;
    CHECK_OK(json_parse(copy, strlen(copy), text, &value, &err));
    free(copy);
    return value;
}

/* Takes both references. */
static json_t *verdict_of(const task *t, json_t *row, json_t *reply) {
    json_t *verdict = NULL;
    CHECK_OK(t->judge(row, reply, &verdict, &err));
    json_decref(row);
    json_decref(reply);
    return verdict;
}

static void test_gsm8k(void **state) {
    (void)state;
    static const struct {
        const char *answer, *reply;
        bool correct;
    } cases[] = {
        {"2+2=<<2+2=4>>4\n#### 1,234", "So 5 in all.\n#### 1234", true},
        {"#### 1234", "#### $1,234.00, or 7 each", true},
        {"#### 18", "#### 18\n#### 19", true},
        {"#### 18", "#### 19\n#### 18", false},
        {"#### 18", "It is 18.\n#### 20", false},
        {"#### 18", "\\boxed{18} after 3 steps", true},
        {"#### 18", "\\boxed{\\$17} or 18", false},
        {"#### 18", "First 3, then 18.", true},
        {"#### 18", "First 18, then 3.", false},
        {"#### 18", "It is 18 ####", true},
        {"#### 18", "18\nQ: And 4 more?\nA: #### 22", true},
        {"#### 18", "17\nQ: And 1 more?\nA: #### 18", false},
        {"#### -3", "It falls to -3", true},
        {"#### -3", "It falls to 3", false},
        {"#### 0.5", "0.5004", true},
        {"#### 0.5", "0.502", false},
        {"#### 0", "I cannot say.", false},
        {"#### 0", "", false},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        json_t *verdict = verdict_of(&task_gsm8k, json_pack("{ss}", "answer", cases[i].answer),
                                     json_pack("{ss}", "reply", cases[i].reply));
        CHECK(json_is_true(json_member(verdict, "correct")) == cases[i].correct, "%s", cases[i].reply);
        json_decref(verdict);
    }
}

/* Takes the reference to `reply`. A `fault` of "" is none. */
static void check_call(const char *accepted, json_t *reply, const char *fault, const char *label) {
    json_t *verdict = verdict_of(&task_bfcl, json_pack("{s{so}}", "expected", "math.area", parse(accepted)), reply);
    const char *got = slice_of_json(json_member(verdict, "fault")).text;
    CHECK(strcmp(got, fault) == 0 && json_is_true(json_member(verdict, "correct")) == !*fault, "%s: \"%s\"", label,
          got);
    json_decref(verdict);
}

static void test_bfcl_arguments(void **state) {
    (void)state;
    static const struct {
        const char *accepted, *right, *wrong;
    } cases[] = {
        {"{'a': [3]}", "{'a': 3.0}", "{'a': 4}"},
        {"{'a': [3]}", "{'a': ' 3 '}", "{'a': 'three'}"},
        {"{'a': [1]}", "{'a': 1}", "{'a': true}"},
        {"{'a': [3]}", "{'a': 3}", "{'a': 3, 'b': 1}"},
        {"{'a': [3], 'b': [1, '']}", "{'a': 3}", "{'b': 1}"},
        {"{'a': [3], 'b': [1, '']}", "{'a': 3, 'b': 1}", "{'a': 3, 'b': 2}"},
        {"{'a': ['Zürich', 'ZRH']}", "{'a': ' zÜRICH '}", "{'a': 'Zurich'}"},
        {"{'a': [true]}", "{'a': 'True'}", "{'a': 'false'}"},
        {"{'a': [[1, 'x']]}", "{'a': [1.0, 'X']}", "{'a': ['x', 1]}"},
        {"{'a': [[1, 2]]}", "{'a': '[1, 2]'}", "{'a': [1, 2, 3]}"},
        {"{'a': [{'k': [1, 2], 'm': ['']}]}", "{'a': {'k': 2}}", "{'a': {'k': 2, 'z': 0}}"},
        {"{'a': [[{'k': ['v']}]]}", "{'a': [{'k': 'V'}]}", "{'a': [{}]}"},
        {"{}", "{}", "[]"},
    };
    for (size_t i = 0; i < 2 * COUNT(cases); i++) {
        const char *arguments = i % 2 ? cases[i / 2].wrong : cases[i / 2].right;
        json_t *reply = json_pack("{s[{ss so}]}", "tool_calls", "name", "math.area", "arguments", parse(arguments));
        check_call(cases[i / 2].accepted, reply, i % 2 ? "wrong_args" : "", arguments);
    }
}

static void test_bfcl_calls_in_text(void **state) {
    (void)state;
#define CALL(name) "<tool_call>{\"name\": \"" name "\", \"arguments\": {\"a\": 3}}</tool_call>"
    static const char *const cases[][2] = {
        {"Sure. " CALL("math.area"), ""},
        {CALL("math.area") CALL("other"), ""},
        {CALL("other") CALL("math.area"), "wrong_name"},
        {CALL("Math.area"), "wrong_name"},
        {"<tool_call>{broken", "no_call"},
        {"The area is 3.", "no_call"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        check_call("{'a': [3]}", json_pack("{ss}", "reply", cases[i][0]), cases[i][1], cases[i][0]);
}

static void test_each_instruction(void **state) {
    (void)state;
    static const struct {
        const char *id, *arguments, *passes, *fails;
    } cases[] = {
        {"keywords:existence", "{'keywords': ['c++', 'ÉTÉ']}", "C++ in l'été", "ccc in l'été"},
        {"keywords:forbidden_words", "{'forbidden_words': ['cat']}", "A catalog.", "A CAT."},
        {"keywords:frequency", "{'keyword': 'ab', 'frequency': 2, 'relation': 'at least'}", "ABab", "aab"},
        {"keywords:frequency", "{'keyword': 'ab', 'frequency': 2.0, 'relation': 'less than'}", "ab", "ab ab"},
        {"keywords:letter_frequency", "{'letter': '#', 'let_frequency': 2, 'let_relation': 'at least'}", "#a #b", "#a"},
        {"language:response_language", "{'language': 'hi'}", "नमस्ते दुनिया, ok", "Hello world, जी"},
        {"language:response_language", "{'language': 'ja'}", "日本語です。", "123"},
        {"length_constraints:number_words", "{'num_words': 4, 'relation': 'less than'}", "a-b नमस्ते", "it's a-b"},
        {"length_constraints:number_sentences", "{'num_sentences': 3, 'relation': 'at least'}", "A. B?! C",
         "A 3.5. B. "},
        {"length_constraints:number_paragraphs", "{'num_paragraphs': 2}", "***a\n***\nb***", "a *** *** b"},
        {"length_constraints:nth_paragraph_first_word", "{'num_paragraphs': 2, 'nth_paragraph': 2, 'first_word': 'so'}",
         "a\n\n\"So, yes", "So\n\nSoon"},
        {"detectable_content:number_placeholders", "{'num_placeholders': 2}", "[a] []", "[a] [b\nc]"},
        {"detectable_content:postscript", "{'postscript_marker': 'P.S.'}", "Bye.\np. s. more", "Bye. PS more"},
        {"detectable_content:postscript", "{'postscript_marker': 'P.P.S'}", "P. P. S more", "P.S. more"},
        {"detectable_format:number_bullet_lists", "{'num_bullets': 2}", "**Hi**\n * a\n- b", "* a\n* b\n* c"},
        {"detectable_format:number_highlighted_sections", "{'num_highlights': 2}", "*a* **b**", "*a* * * *b\nc*"},
        {"detectable_format:multiple_sections", "{'section_spliter': 'Part', 'num_sections': 2}", "Part 1 Part2",
         "Part 1 part 2"},
        {"detectable_format:constrained_response", "{}", "Well. My answer is maybe.", "my answer is yes."},
        {"detectable_format:json_format", "{}", "```json\n{\"a\": [1]}\n```", "Here: {\"a\": 1}"},
        {"detectable_format:title", "{}", "<<Rain>>\ntext", "<< >>\n<<a\nb>>"},
        {"combination:two_responses", "{}", "a\n******\nb", "a ****** a"},
        {"combination:repeat_prompt", "{'prompt_to_repeat': 'Why (not)? '}", "\nwhy (NOT)? So.", "So. Why (not)?"},
        {"startend:end_checker", "{'end_phrase': 'Any more?'}", "\"Done. any MORE?\" ", "Any more?\nBye"},
        {"startend:quotation", "{}", " \"a\"\n", "\""},
        {"change_case:english_capital", "{}", "ÉH, 2 BIG", "ALMOSt"},
        {"change_case:english_lowercase", "{}", "all small 2", "123"},
        {"change_case:capital_word_frequency", "{'capital_frequency': 3, 'capital_relation': 'less than'}",
         "X-RAY IT'S Not A-ok", "I AM OK"},
        {"punctuation:no_comma", "{}", "None here.", "One, here."},
        {"punctuation:no_comma", "{}", "a", " \n"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        json_t *arguments = parse(cases[i].arguments);
        searcher s = {0};
        CHECK_OK(instruction_check(cases[i].id, arguments, &err));
        CHECK(instruction_is_met(&s, cases[i].id, arguments, slice_of(cases[i].passes)), "%s must pass: %s",
              cases[i].id, cases[i].passes);
        CHECK(!instruction_is_met(&s, cases[i].id, arguments, slice_of(cases[i].fails)), "%s must fail: %s",
              cases[i].id, cases[i].fails);
        CHECK_OK(searcher_status(&s, &err));
        json_decref(arguments);
    }
}

static void test_loose_forgives_outer_lines_and_stars(void **state) {
    (void)state;
    static const struct {
        const char *reply;
        bool strict, loose;
    } cases[] = {
        {"\"a\"", true, true},    {"Sure:\n\"a\"\nBye", false, true},    {"**\"a\"**", false, true},
        {"\"a,\"", false, false}, {"Sure:\nHere:\n\"a\"", false, false},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        json_t *row =
            parse("{'instruction_id_list': ['startend:quotation', 'punctuation:no_comma'], 'kwargs': [{}, {}]}");
        json_t *verdict = verdict_of(&task_ifeval, row, json_pack("{ss}", "reply", cases[i].reply));
        CHECK(json_is_true(json_member(verdict, "correct")) == cases[i].strict, "%s", cases[i].reply);
        CHECK(json_is_true(json_member(verdict, "loose")) == cases[i].loose, "%s", cases[i].reply);
        json_decref(verdict);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_gsm8k),
        cmocka_unit_test(test_bfcl_arguments),
        cmocka_unit_test(test_bfcl_calls_in_text),
        cmocka_unit_test(test_each_instruction),
        cmocka_unit_test(test_loose_forgives_outer_lines_and_stars),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
