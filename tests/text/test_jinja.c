/* The Jinja engine against Jinja2 (see make_jinja_cases.py), and its errors and limits. */
#include <string.h>

#include "support/check.h"
#include "text/jinja/jinja.h"

static gesso_status render(const char *source, const json_t *variables, buffer *out, gesso_error *err) {
    jinja_template *template = NULL;
    TRY(jinja_parse(source, strlen(source), "t.jinja", &template, err));
    const gesso_status status = jinja_render(template, variables, 0, out, err);
    jinja_free(template);
    return status;
}

static void test_agrees_with_jinja2(void **state) {
    (void)state;
    json_t *file = read_json("tests/text/jinja_cases.json"), *c;
    size_t index, wrong = 0;
    json_array_foreach (json_member(file, "cases"), index, c) {
        const char *source = json_string_value(json_member(c, "template"));
        const char *expected = json_string_value(json_member(c, "expected"));
        gesso_error err = {0};
        buffer out = {0};
        const gesso_status status = render(source, json_member(file, "variables"), &out, &err);
        if (expected ? status != GESSO_OK || strcmp(buffer_text(&out), expected) != 0 : status != GESSO_INVALID) {
            print_error("%s\n got: %s%s\nwant: %s\n", source, buffer_text(&out), err.message,
                        expected ? expected : "an error");
            wrong++;
        }
        buffer_free(&out);
    }
    CHECK(index > 0 && wrong == 0, "%zu of %zu cases are wrong", wrong, index);
    json_decref(file);
}

static void check_refused(const char *source, const char *words) {
    json_t *variables = json_object();
    gesso_error err = {0};
    buffer out = {0};
    CHECK_FAILS(render(source, variables, &out, &err), GESSO_INVALID, words);
    assert_int_equal(out.length, 0);
    json_decref(variables);
}

static void test_errors_name_the_line(void **state) {
    (void)state;
    check_refused("a\n{# b\nc #}\n{{ x.y }}", "t.jinja:4: 'x' is undefined");
    check_refused("a\r\n{% for x in y %}\n\nb", "t.jinja:2: 'for' is not closed with 'endfor'");
    check_refused("{% if a %}\n{% endfor %}", "t.jinja:2: expected endif, found 'endfor'");
    check_refused("\n\n{{ 'a' + [] }}", "t.jinja:3: cannot apply + to a string and a list");
    check_refused("{{ 'a\nb' }}\n{{ 1 | nope }}", "t.jinja:3: there is no filter 'nope'");
    check_refused("\n{{ raise_exception(\n'Roles must alternate') }}", "t.jinja:2: Roles must alternate");
    check_refused("\n{{ a\n\n", "t.jinja:2: a tag is not closed with }}");
}

static void test_work_is_bounded(void **state) {
    (void)state;
    check_refused("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deeper than");
    check_refused("{% set n = namespace() %}{% set n.self = n %}{{ n }}", "deeper than");
    check_refused("{% set l = range(100000) | list %}{% for i in l %}{{ 0 in l }}{% endfor %}", "steps");
    check_refused("{% set n = namespace(s='ab') %}{% for i in range(64) %}{% set n.s = n.s + n.s %}{% endfor %}",
                  "memory");
    check_refused("{{ 9223372036854775807 + 1 }}", "64 bits");
    check_refused("{{ 2 ** 64 }}", "64 bits");

    static const char *const openings[] = {"(", "[", "not ", "-", "1 + ", "a if b else ", "}}{% if 1 %}{{ 1"};
    for (size_t i = 0; i < COUNT(openings); i++) {
        buffer source = {0};
        buffer_append_string(&source, i + 1 < COUNT(openings) ? "{{ " : "{{ 1");
        for (int depth = 0; depth < 5000; depth++) buffer_append_string(&source, openings[i]);
        buffer_append_string(&source, "1 }}");
        check_refused(buffer_text(&source), "deeper than");
        buffer_free(&source);
    }
}

/* Copying the text at each step would take 5 GB. */
static void test_text_accumulates_in_place(void **state) {
    (void)state;
    json_t *variables = json_object();
    gesso_error err = {0};
    buffer out = {0};
    CHECK_OK(render("{% set n = namespace(s='') %}{% for i in range(100000) %}{% set n.s = n.s + 'x' %}{% endfor %}"
                    "{{ n.s | length }}",
                    variables, &out, &err));
    assert_string_equal(buffer_text(&out), "100000");
    buffer_free(&out);
    json_decref(variables);
}

/* Cutting a template anywhere gives an error or an output, and under the sanitizers nothing worse. */
static void test_cut_templates(void **state) {
    (void)state;
    json_t *file = read_json("tests/text/jinja_cases.json"), *c;
    size_t index;
    json_array_foreach (json_member(file, "cases"), index, c) {
        const json_t *source = json_member(c, "template");
        for (size_t length = 0; length < json_string_length(source); length++) {
            gesso_error err = {0};
            jinja_template *template = NULL;
            const gesso_status status = jinja_parse(json_string_value(source), length, "t.jinja", &template, &err);
            CHECK(status == GESSO_OK || (status == GESSO_INVALID && strstr(err.message, "t.jinja:")), "%s",
                  err.message);
            jinja_free(template);
        }
    }
    json_decref(file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_agrees_with_jinja2), cmocka_unit_test(test_errors_name_the_line),
        cmocka_unit_test(test_work_is_bounded),    cmocka_unit_test(test_text_accumulates_in_place),
        cmocka_unit_test(test_cut_templates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
