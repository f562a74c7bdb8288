/* Published chat templates against transformers' renderings of them. They are other people's files, so they are not
 * kept here: GESSO_TEMPLATE_CASES names a folder that holds NAME.jinja and its cases in NAME.json. */
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "support/check.h"
#include "text/chat_template.h"

static time_t case_time(const json_t *c) {
    const char *now = json_string_value(json_member(c, "now"));
    struct tm local = {.tm_isdst = -1};
    return now && strptime(now, "%Y-%m-%dT%H:%M:%S", &local) ? mktime(&local) : 0;
}

static void check_case(const chat_template *template, const char *path, const json_t *c) {
    const char *name = json_string_value(json_member(c, "name"));
    json_t *variables = json_pack("{sOsO*}", "messages", json_member(c, "messages"), "tools", json_member(c, "tools"));
    json_object_update(variables, json_member(c, "kwargs"));
    gesso_error err = {0};
    buffer out = {0};
    const gesso_status status = chat_template_render_at(template, variables, case_time(c), &out, &err);
    const json_t *expected = json_member(c, "expected");
    if (expected) {
        CHECK(status == GESSO_OK, "%s, %s: %s", path, name, err.message);
        CHECK(out.length == json_string_length(expected) && !strcmp(buffer_text(&out), json_string_value(expected)),
              "%s, %s: got\n%s\nwant\n%s", path, name, buffer_text(&out), json_string_value(expected));
    } else {
        const char *message = json_is_true(json_member(c, "raised")) ? json_string_value(json_member(c, "error")) : "";
        CHECK(status == GESSO_INVALID && strstr(err.message, message), "%s, %s: got \"%s\"", path, name, err.message);
    }
    buffer_free(&out);
    json_decref(variables);
}

static void test_every_case(void **state) {
    gesso_error err = {0};
    char pattern[PATH_MAX];
    CHECK_OK(path_join(pattern, *state, "*.jinja", &err));
    glob_t found;
    CHECK(glob(pattern, 0, NULL, &found) == 0, "nothing matches %s", pattern);
    size_t total = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *path = found.gl_pathv[i];
        buffer cases_path = {0};
        buffer_printf(&cases_path, "%.*s.json", (int)(strlen(path) - strlen(".jinja")), path);
        json_t *cases = read_json(cases_path.data);
        CHECK(json_array_size(cases) > 0, "%s has no cases", cases_path.data);
        chat_template *template = NULL;
        CHECK_OK(chat_template_load(NULL, path, &template, &err));
        for (size_t j = 0; j < json_array_size(cases); j++, total++)
            check_case(template, path, json_array_get(cases, j));
        chat_template_free(template);
        json_decref(cases);
        buffer_free(&cases_path);
    }
    print_message("%zu cases of %zu templates\n", total, found.gl_pathc);
    globfree(&found);
}

int main(void) {
    char *folder = getenv("GESSO_TEMPLATE_CASES");
    if (!folder || !*folder) {
        print_message("skipped: GESSO_TEMPLATE_CASES names no folder of published templates\n");
        return EXIT_SKIPPED;
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(test_every_case, folder)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
