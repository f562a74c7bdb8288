#include "api/framing.h"

#include "base/size.h"
#include "text/tokenizer/unicode.h"

gesso_status framing_tokenize(const gesso_model *model, const char *text, size_t length, token_list *out,
                              gesso_error *err) {
    if (!engine_sentences(model->engine)->lowercase || !utf8_is_valid(text, length))
        return tokenizer_encode(model->tokenizer, text, length, false, out, err);
    buffer lowered = {0};
    append_lowercase(&lowered, text, length);
    const gesso_status status =
        lowered.failed ? error_no_memory(err)
                       : tokenizer_encode(model->tokenizer, buffer_text(&lowered), lowered.length, false, out, err);
    buffer_free(&lowered);
    return status;
}

/* The longer text is cut first, and then both are. The longer, or else the second, keeps an odd token. */
static void cut_longest_first(size_t *first, size_t *second, size_t room) {
    size_t *shorter = *first > *second ? second : first, *longer = shorter == first ? second : first;
    *shorter = size_min(*shorter, room / 2);
    *longer = room - *shorter;
}

static void cut(token_list *text, size_t count, bool keeps_end) {
    if (keeps_end && count < text->count) text->ids += text->count - count;
    text->count = count;
}

gesso_status framing_fit(const gesso_model *model, token_list first, const token_list *second, bool truncate,
                         token_list *out, size_t *second_segment, gesso_error *err) {
    const size_t context = engine_info(model->engine)->context;
    const size_t special = tokenizer_frame_length(model->tokenizer, second != NULL);
    token_list other = second ? *second : (token_list){0};
    const size_t total = special + first.count + other.count;
    if (total > context && (!truncate || special >= context))
        return error_set(err, GESSO_INVALID, "it has %zu tokens, but the context holds %zu; " TOO_LONG_ADVICE, total,
                         context);
    size_t first_count = first.count, other_count = other.count;
    if (total > context) cut_longest_first(&first_count, &other_count, context - special);
    cut(&first, first_count, engine_sentences(model->engine)->keeps_end);
    cut(&other, other_count, engine_sentences(model->engine)->keeps_end);
    return tokenizer_frame(model->tokenizer, &first, second ? &other : NULL, out, second_segment, err);
}
