#include "base/data_url.h"

#include <nettle/base64.h>
#include <string.h>
#include <strings.h>

bool data_url_parse(const char *text, size_t length, data_url *out) {
    static const char scheme[] = "data:", encoding[] = ";base64";
    const char *comma = memchr(text, ',', length);
    if (!comma || (size_t)(comma - text) < strlen(scheme) + strlen(encoding)) return false;
    if (strncasecmp(text, scheme, strlen(scheme)) != 0 ||
        strncasecmp(comma - strlen(encoding), encoding, strlen(encoding)) != 0)
        return false;
    const char *type = text + strlen(scheme);
    *out = (data_url){type, comma + 1, strcspn(type, ";"), length - (size_t)(comma + 1 - text)};
    return true;
}

gesso_status base64_append_decoded(buffer *out, const char *text, size_t length, gesso_error *err) {
    if (!buffer_reserve(out, BASE64_DECODE_LENGTH(length))) return error_no_memory(err);
    struct base64_decode_ctx context;
    (memchr(text, '-', length) || memchr(text, '_', length) ? base64url_decode_init : base64_decode_init)(&context);
    size_t decoded = 0;
    const bool valid = base64_decode_update(&context, &decoded, (uint8_t *)out->data + out->length, length, text);
    out->length += valid ? decoded : 0;
    out->data[out->length] = '\0';
    return valid ? GESSO_OK : error_set(err, GESSO_INVALID, "the data is not valid base64");
}

void base64_append(buffer *out, const void *bytes, size_t length) {
    if (!buffer_reserve(out, BASE64_ENCODE_RAW_LENGTH(length))) return;
    base64_encode_raw(out->data + out->length, length, bytes);
    out->length += BASE64_ENCODE_RAW_LENGTH(length);
    out->data[out->length] = '\0';
}

void data_url_append(buffer *out, const char *type, const void *bytes, size_t length) {
    buffer_printf(out, "data:%s;base64,", type);
    base64_append(out, bytes, length);
}
