#include "text/slice.h"

#include "base/size.h"
#include "text/trim.h"

slice slice_from(slice s, size_t offset) {
    offset = size_min(offset, s.length);
    return (slice){s.text + offset, s.length - offset};
}

slice slice_trimmed(slice s) {
    const text_range kept = text_trimmed(s.text, s.length);
    return (slice){s.text + kept.start, kept.end - kept.start};
}

slice slice_next(slice *rest, char separator) {
    const char *end = memchr(rest->text, separator, rest->length);
    const slice part = {rest->text, end ? (size_t)(end - rest->text) : rest->length};
    *rest = slice_from(*rest, part.length + 1);
    return part;
}
