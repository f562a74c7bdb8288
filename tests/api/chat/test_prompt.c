/* Raw prompts, with a tokenizer that opens every text with a BOS, as Llama's does. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api/chat/chat_model.h"
#include "base/file.h"
#include "support/check.h"

enum { BOS = 2, NEWLINE = 107 };

static tokenizer *open_with_bos(void) {
    static const char processor[] =
        "{\"type\": \"TemplateProcessing\", \"single\": [{\"SpecialToken\": {\"id\": \"<bos>\", \"type_id\": 0}}, "
        "{\"Sequence\": {\"id\": \"A\", \"type_id\": 0}}], \"pair\": [], "
        "\"special_tokens\": {\"<bos>\": {\"id\": \"<bos>\", \"ids\": [2], \"tokens\": [\"<bos>\"]}}}";
    char folder[] = "/tmp/gesso-prompt-XXXXXX", path[PATH_MAX];
    gesso_error err = {0};
    assert_non_null(mkdtemp(folder));
    CHECK_OK(path_join(path, folder, "tokenizer.json", &err));
    json_t *description = read_json("tests/models/tiny-gemma4/tokenizer.json");
    assert_int_equal(json_object_set_new(description, "post_processor", json_loads(processor, 0, NULL)), 0);
    assert_int_equal(json_dump_file(description, path, 0), 0);
    json_decref(description);
    tokenizer *t = NULL;
    CHECK_OK(tokenizer_open(folder, &t, &err));
    unlink(path);
    rmdir(folder);
    return t;
}

static void test_a_raw_prompt_has_one_bos(void **state) {
    (void)state;
    static const char *const texts[] = {"\n", "<bos>\n"};
    const gesso_model model = {.tokenizer = open_with_bos()};
    for (size_t i = 0; i < COUNT(texts); i++) {
        gesso_error err = {0};
        prompt p = {0};
        CHECK_OK(prompt_from_text(&model, texts[i], strlen(texts[i]), &p, &err));
        CHECK(p.tokens.count == 2 && p.tokens.ids[0] == BOS && p.tokens.ids[1] == NEWLINE, "text %zu", i);
        prompt_free(&p);
    }
    tokenizer_close(model.tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_a_raw_prompt_has_one_bos)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
