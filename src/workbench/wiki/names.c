#include "workbench/wiki/names.h"

#include <utf8proc.h>

#include "base/size.h"
#include "base/text.h"
#include "text/tokenizer/unicode.h"

bool is_letter_or_digit(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NO;
}

bool has_letter_or_digit(const char *text, size_t length) {
    int32_t code = ' ';
    for (size_t at = 0; at < length && !is_letter_or_digit(code);) at += utf8_decode(text + at, length - at, &code);
    return is_letter_or_digit(code);
}

/* A search folds the whole wiki, so runs of ASCII go by the shortest way. */
void append_folded(buffer *out, const char *text, size_t length) {
    for (size_t at = 0; at < length && buffer_reserve(out, length - at);) {
        char *to = out->data + out->length;
        while (at < length && (unsigned char)text[at] < 0x80) *to++ = (char)utf8_fold(text[at++]);
        *to = '\0';
        out->length = (size_t)(to - out->data);
        if (at == length) return;
        int32_t code;
        at += utf8_decode(text + at, length - at, &code);
        utf8_append(out, code < 0 ? REPLACEMENT_CHARACTER : utf8_fold(code));
    }
}

/* macOS saves file names decomposed, and keyboards type them composed. */
void append_loose_name(buffer *out, const char *text, size_t length) {
    buffer folded = {0};
    append_folded(&folded, text, length);
    for (size_t i = 0; i < folded.length; i++)
        if (folded.data[i] == ' ') folded.data[i] = '_';
    append_normal_form(out, buffer_text(&folded), folded.length, true, false);
    out->failed |= folded.failed;
    buffer_free(&folded);
}

void append_key(buffer *out, const char *text, size_t length) {
    static const char *const determiners[] = {"the_", "a_", "an_", "my_", "our_"};
    buffer loose = {0};
    append_loose_name(&loose, text, length);
    size_t at = 0;
    for (size_t i = 0; i < COUNT(determiners); i++)
        if (text_starts_with(buffer_text(&loose), determiners[i])) at = strlen(determiners[i]);
    while (at < loose.length) {
        int32_t code;
        at += utf8_decode(loose.data + at, loose.length - at, &code);
        if (is_letter_or_digit(code) || code == '+' || code == '#') utf8_append(out, code);
    }
    out->failed |= loose.failed;
    buffer_free(&loose);
}

void append_stem(buffer *out, const char *title, size_t length) {
    const size_t start = out->length;
    bool gap = false;
    for (size_t at = 0; at < length;) {
        int32_t code;
        char piece[8] = "_Sharp"; /* for "#", or C# would take the name of C */
        at += utf8_decode(title + at, length - at, &code);
        const bool first = out->length == start, mark = code > 0 && code < 0x80 && strchr("_-.+()", code);
        if (code == '\'' || code == 0x2019 || (first && code == '.')) continue;
        if (mark || is_letter_or_digit(code)) {
            piece[utf8_encode(code, piece)] = '\0';
        } else if (code != '#' || first || gap) {
            gap = !first;
            continue;
        }
        if (out->length - start + gap + strlen(piece) > STEM_BYTES_MAX) return;
        buffer_printf(out, "%s%s", gap ? "_" : "", piece);
        gap = false;
    }
}

void append_anchor(buffer *out, const char *heading, size_t length) {
    const size_t start = out->length;
    bool gap = false;
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += utf8_decode(heading + at, length - at, &code);
        const bool kept = is_letter_or_digit(code);
        if (kept && gap && out->length > start) buffer_append_byte(out, '-');
        if (kept) utf8_append(out, utf8proc_tolower(code));
        gap = !kept;
    }
}
