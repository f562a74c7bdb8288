#include "text/trim.h"

#include "base/utf8.h"
#include "text/jinja/strings.h"

text_range text_trimmed(const char *text, size_t length) {
    text_range kept = {0, length};
    int32_t code = 0;
    while (kept.end) {
        const size_t bytes = utf8_decode_last(text, kept.end, &code);
        if (!jinja_is_space(code)) break;
        kept.end -= bytes;
    }
    while (kept.start < kept.end) {
        const size_t bytes = utf8_decode(text + kept.start, kept.end - kept.start, &code);
        if (!jinja_is_space(code)) break;
        kept.start += bytes;
    }
    return kept;
}
