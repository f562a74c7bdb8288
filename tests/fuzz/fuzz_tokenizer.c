/* A tokenizer.json, which then encodes its own text. Its ids are within its size, and decode to UTF-8. */
#include "fuzz/fuzz.h"
#include "text/tokenizer.h"

static void round_trip(const tokenizer *t, const char *text, size_t length) {
    token_list tokens = {0};
    buffer back = {0};
    gesso_error err;
    if (went_well(tokenizer_encode(t, text, length, true, &tokens, &err), &err)) {
        for (size_t i = 0; i < tokens.count; i++) REQUIRE((size_t)tokens.ids[i] < tokenizer_size(t));
        if (went_well(tokenizer_decode(t, tokens.ids, tokens.count, &back, &err), &err))
            REQUIRE(utf8_is_valid(buffer_text(&back), back.length));
    }
    free(tokens.ids);
    buffer_free(&back);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char sample[] = "<s> ab  abab's 12345\r\n\n\xc3\xa9 e\xcc\x81\xe4\xb8\xad\xf0\x9f\x8e\xa8 </s>\0a ";
    tokenizer *t = NULL;
    gesso_error err;
    scratch_write("tokenizer.json", data, size);
    if (!went_well(tokenizer_open(scratch_folder(), &t, &err), &err)) return 0;
    round_trip(t, sample, sizeof sample - 1);
    round_trip(t, (const char *)data, size);
    tokenizer_close(t);
    return 0;
}
