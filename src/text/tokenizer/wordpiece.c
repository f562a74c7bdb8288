#include "text/tokenizer/wordpiece.h"

#include "base/size.h"

gesso_status wordpiece_read(const json_t *model, const vocabulary *v, wordpiece *out, gesso_error *err) {
    const char *unknown;
    size_t length;
    TRY(member_text(model, "unk_token", &unknown, &length, err));
    *out = (wordpiece){.vocabulary = v, .unknown = vocabulary_find(v, unknown, length)};
    if (out->unknown == NO_TOKEN) return error_set(err, GESSO_INVALID, "the vocab lacks the unk_token %.80s", unknown);
    const json_int_t most = json_number(model, "max_input_chars_per_word");
    if (most < 1) return error_set(err, GESSO_INVALID, "\"max_input_chars_per_word\" must be a whole number above 0");
    out->most_characters = (size_t)most;
    return member_text(model, "continuing_subword_prefix", &out->prefix, &out->prefix_length, err);
}

/* The longest token that starts the text and is longer than `least` bytes, or NO_TOKEN. *length becomes its length. */
static int32_t longest_token(const vocabulary *v, const char *text, size_t least, size_t *length) {
    for (size_t end = size_min(*length, v->longest); end > least; end--) {
        const int32_t id = end < *length && utf8_is_continuation(text[end]) ? NO_TOKEN : vocabulary_find(v, text, end);
        if (id == NO_TOKEN) continue;
        *length = end;
        return id;
    }
    return NO_TOKEN;
}

bool wordpiece_encode(const wordpiece *model, const char *word, size_t length, buffer *scratch, token_list *out) {
    if (utf8_count(word, length) > model->most_characters) return token_list_append(out, model->unknown);
    const size_t first = out->count;
    for (size_t at = 0; at < length;) {
        const size_t prefix = at ? model->prefix_length : 0;
        buffer_truncate(scratch, 0);
        buffer_append(scratch, model->prefix, prefix);
        buffer_append(scratch, word + at, size_min(length - at, model->vocabulary->longest + 1));
        if (scratch->failed) return false;
        size_t taken = scratch->length;
        const int32_t id = longest_token(model->vocabulary, scratch->data, prefix, &taken);
        if (id == NO_TOKEN) {
            out->count = first;
            return token_list_append(out, model->unknown);
        }
        if (!token_list_append(out, id)) return false;
        at += taken - prefix;
    }
    return true;
}
