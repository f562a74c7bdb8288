#include "apps/server/body_encoding.h"

#include <microhttpd.h>
#include <string.h>
#include <strings.h>
#include <zstd.h>

#include "base/account.h"
#include "base/data_url.h"

enum { WINDOW_BITS_MAX = 23 /* RFC 9659 */, BOUNDARY_MAX = 70 /* RFC 2046 */, PARTS_MAX = 8 };

void body_decompress(refusal *r, const char *encoding, size_t most, buffer *body) {
    if (!encoding || !strcasecmp(encoding, "identity")) return;
    if (strcasecmp(encoding, "zstd") != 0) {
        refuse(r, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE, "the Content-Encoding \"%.40s\" is not supported; zstd is",
               encoding);
        return;
    }
    const size_t window_bytes = (size_t)1 << WINDOW_BITS_MAX;
    ZSTD_DCtx *context = account_charge(window_bytes) ? ZSTD_createDCtx() : NULL;
    buffer plain = {.failed = !context || body->failed};
    if (context) ZSTD_DCtx_setParameter(context, ZSTD_d_windowLogMax, WINDOW_BITS_MAX);
    ZSTD_inBuffer in = {body->data, body->length, 0};
    for (size_t owed = 1;
         (owed || in.pos < in.size) && plain.length <= most && buffer_reserve(&plain, ZSTD_DStreamOutSize());) {
        ZSTD_outBuffer out = {plain.data + plain.length, ZSTD_DStreamOutSize(), 0};
        owed = ZSTD_decompressStream(context, &out, &in);
        plain.data[plain.length += out.pos] = '\0';
        if (!ZSTD_isError(owed) && (!owed || in.pos < in.size || out.pos == out.size)) continue;
        refuse(r, MHD_HTTP_BAD_REQUEST, "the request's body is not valid zstd: %s",
               ZSTD_isError(owed) ? ZSTD_getErrorName(owed) : "it is cut short");
        break;
    }
    if (context) account_credit(window_bytes);
    ZSTD_freeDCtx(context);
    buffer_free(body);
    *body = plain;
}

/* ---- Forms ---- */

typedef struct {
    const char *start, *end;
} extent;

static const char *find(extent within, const char *text) {
    return memmem(within.start, (size_t)(within.end - within.start), text, strlen(text));
}

/* The content of the part with this name; its start is NULL if there is none. */
static extent find_part(const buffer *form, const char *delimiter, const char *name) {
    char wanted[128];
    snprintf(wanted, sizeof wanted, "; name=\"%s\"", name);
    const char *end = buffer_text(form) + form->length;
    const char *part = find((extent){buffer_text(form), end}, delimiter + strlen("\r\n"));
    for (const char *next; part && (next = find((extent){part + 1, end}, delimiter)); part = next) {
        const char *content = find((extent){part, next}, "\r\n\r\n");
        if (content && find((extent){part, content}, wanted)) return (extent){content + strlen("\r\n\r\n"), next};
    }
    return (extent){0};
}

static void fill_asset(refusal *r, json_t *asset, const buffer *form, const char *delimiter) {
    const char *name = json_string_value(json_member(asset, "part"));
    const extent part = name ? find_part(form, delimiter, name) : (extent){0};
    if (name && !part.start) refuse(r, MHD_HTTP_BAD_REQUEST, "the form has no part \"%.80s\"", name);
    if (!part.start) return;
    buffer base64 = {0};
    base64_append(&base64, part.start, (size_t)(part.end - part.start));
    put(r, asset, "data_base64", base64.failed ? NULL : buffer_json(&base64));
    buffer_free(&base64);
}

json_t *parse_body_or_form(refusal *r, const char *content_type, buffer *body) {
    static const char form_type[] = "multipart/form-data", key[] = "boundary=";
    const bool is_form = content_type && !strncasecmp(content_type, form_type, strlen(form_type));
    const char *boundary = is_form ? strcasestr(content_type, key) : NULL;
    if (!boundary) return parse_any_body(r, body);
    boundary += strlen(key) + (boundary[strlen(key)] == '"');
    char delimiter[BOUNDARY_MAX + sizeof "\r\n--"];
    snprintf(delimiter, sizeof delimiter, "\r\n--%.*s", (int)strcspn(boundary, "\";"), boundary);

    const extent part = find_part(body, delimiter, "request");
    if (!part.start) refuse(r, MHD_HTTP_BAD_REQUEST, "the form has no part \"request\"");
    buffer text = {0};
    if (part.start) buffer_append(&text, part.start, (size_t)(part.end - part.start));
    json_t *request = part.start ? parse_any_body(r, &text) : NULL, *assets = json_member(request, "assets"),
           *asset = NULL;
    buffer_free(&text);
    const char *placeholder = NULL;
    if (json_object_size(assets) > PARTS_MAX)
        refuse(r, MHD_HTTP_BAD_REQUEST, "at most %d images per request", PARTS_MAX);
    json_object_foreach (assets, placeholder, asset)
        if (!r->status) fill_asset(r, asset, body, delimiter);
    if (!r->status) return request;
    json_decref(request);
    return NULL;
}
