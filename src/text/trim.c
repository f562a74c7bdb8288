#include "text/trim.h"

#include "base/utf8.h"
#include "text/jinja/strings.h"

text_range text_trimmed(const char *text, size_t length) {
    const size_t end = length - utf8_trailing(text, length, jinja_is_space);
    return (text_range){utf8_leading(text, end, jinja_is_space), end};
}
