/* Finding a checkpoint's template and special tokens, in each place where checkpoints keep them. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "support/check.h"
#include "text/chat_template.h"

typedef struct {
    struct {
        const char *name, *text;
    } files[3];
    const char *variables;
    const char *expected; /* the output, or words of the error */
    gesso_status status;
} layout;

static gesso_status render_folder(const char *folder, const char *variables, buffer *out, gesso_error *err) {
    chat_template *template = NULL;
    json_t *parsed = NULL;
    TRY(chat_template_load(folder, NULL, &template, err));
    gesso_status status = json_parse(variables, strlen(variables), "variables", &parsed, err);
    if (status == GESSO_OK) status = chat_template_render(template, parsed, out, err);
    json_decref(parsed);
    chat_template_free(template);
    return status;
}

static void check_layout(const layout *l) {
    char folder[] = "/tmp/gesso-template-XXXXXX", paths[COUNT(l->files)][PATH_MAX];
    gesso_error err = {0};
    assert_non_null(mkdtemp(folder));
    size_t count = 0;
    for (; count < COUNT(l->files) && l->files[count].name; count++) {
        CHECK_OK(path_join(paths[count], folder, l->files[count].name, &err));
        FILE *file = fopen(paths[count], "wb");
        CHECK(file && fputs(l->files[count].text, file) >= 0 && fclose(file) == 0, "cannot write %s", paths[count]);
    }
    buffer out = {0};
    const gesso_status status = render_folder(folder, l->variables ? l->variables : "{}", &out, &err);
    while (count) unlink(paths[--count]);
    rmdir(folder);
    if (l->status == GESSO_OK)
        CHECK(status == GESSO_OK && !strcmp(buffer_text(&out), l->expected), "want \"%s\", got \"%s\" %s", l->expected,
              buffer_text(&out), err.message);
    else
        CHECK_FAILS(status, l->status, l->expected);
    buffer_free(&out);
}

#define CONFIG "tokenizer_config.json"
#define JINJA "chat_template.jinja"
#define NAMED                                                                                                          \
    "{\"chat_template\": [{\"name\": \"tool_use\", \"template\": \"T\"}, {\"name\": \"default\", \"template\": "       \
    "\"D\"}]}"

static void test_layouts(void **state) {
    (void)state;
    static const layout layouts[] = {
        {{{CONFIG, "{\"chat_template\": \"C\", \"model_max_length\": 1000000000000000019884624838656}"}},
         .expected = "C"},
        {{{CONFIG, "{\"chat_template\": \"C\"}"}, {"chat_template.json", "{\"chat_template\": \"L\"}"}},
         .expected = "L"},
        {{{CONFIG, "{\"chat_template\": \"C\"}"}, {JINJA, "J"}}, .expected = "J"},
        {{{CONFIG, NAMED}}, .expected = "D"},
        {{{CONFIG, NAMED}}, .variables = "{\"tools\": [{}]}", .expected = "T"},
        {{{JINJA, "\xEF\xBB\xBF{% if true %}\r\na\r\n{% endif %}\r\nb\r\n"}}, .expected = "a\nb"},
        {{{JINJA, "{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ bos_token is defined }}"},
          {CONFIG, "{\"bos_token\": null}"}},
         .expected = "None None False False"},
        {{{JINJA, "{{ bos_token }}{{ eos_token }}{{ boi_token }}{{ add_bos_token }}"},
          {CONFIG, "{\"bos_token\": {\"content\": \"<s>\"}, \"add_bos_token\": true, \"extra_special_tokens\": "
                   "{\"boi_token\": \"<i>\"}}"},
          {"special_tokens_map.json", "{\"eos_token\": \"</s>\"}"}},
         .expected = "<s></s><i>"},
        {{{JINJA, "{{ bos_token }}"}, {CONFIG, "{\"bos_token\": \"<s>\"}"}},
         .variables = "{\"bos_token\": \"mine\"}",
         .expected = "mine"},
        {{{CONFIG, "{}"}}, .status = GESSO_NOT_FOUND, .expected = "has no chat template"},
        {{{CONFIG, "{\"chat_template\": 1}"}}, .status = GESSO_INVALID, .expected = "must be a string"},
        {{{CONFIG, "{\"chat_template\": []}"}}, .status = GESSO_INVALID, .expected = "no template named \"default\""},
        {{{JINJA, "\n{% if %}"}}, .status = GESSO_INVALID, .expected = JINJA ":2: expected an expression"},
        {{{JINJA, "J"}}, .variables = "[]", .status = GESSO_INVALID, .expected = "must be a JSON object"},
    };
    for (size_t i = 0; i < COUNT(layouts); i++) check_layout(&layouts[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_layouts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
