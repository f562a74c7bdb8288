/* A template, rendered for one chat. It gives UTF-8, or nothing and an error. */
#include "fuzz/fuzz.h"
#include "text/jinja/jinja.h"

static const char chat[] =
    "{\"messages\": [{\"role\": \"system\", \"content\": \" Be brief. \"},"
    " {\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"Gr\\u00fc\\u00df \\ud83c\\udfa8\"}]},"
    " {\"role\": \"assistant\", \"content\": null,"
    "  \"tool_calls\": [{\"function\": {\"name\": \"f\", \"arguments\": {\"x\": [1, -2.5, true]}}}]}],"
    " \"tools\": [{\"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {\"x\": {\"type\": \"array\"}}}}}],"
    " \"bos_token\": \"<s>\", \"add_generation_prompt\": true, \"n\": 9223372036854775807}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static json_t *variables;
    if (!variables) REQUIRE(variables = json_loads(chat, 0, NULL));
    jinja_template *template = NULL;
    gesso_error err;
    if (!went_well(jinja_parse((const char *)data, size, "template", &template, &err), &err)) return 0;
    buffer text = {0};
    const bool whole = went_well(jinja_render(template, variables, 0, &text, &err), &err);
    REQUIRE(whole ? utf8_is_valid(buffer_text(&text), text.length) : !text.length);
    buffer_free(&text);
    jinja_free(template);
    return 0;
}
