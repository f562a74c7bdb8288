/* A GGUF file. From a second "GGUF" on, the input is the file of its vision tower. */
#include "fuzz/matrices.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *tower = size ? memmem(data + 1, size - 1, "GGUF", 4) : NULL;
    const size_t own = tower ? (size_t)(tower - data) : size;
    scratch_write("mmproj.gguf", tower, size - own);
    const char *path = scratch_write("model.gguf", data, own);
    read_model(path);

    gesso_error err;
    tokenizer *words = NULL;
    if (went_well(tokenizer_open(path, &words, &err), &err)) REQUIRE(tokenizer_size(words) <= size);
    tokenizer_close(words);

    chat_template *template = NULL;
    went_well(chat_template_load(path, NULL, &template, &err), &err);
    chat_template_free(template);
    return 0;
}
