#include "api/chat/images.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/data_url.h"
#include "base/random.h"
#include "runtime/image/fetch.h"

bool part_is_image(const json_t *part) {
    const char *type = json_string_value(json_member(part, "type"));
    return type && (!strcmp(type, "image") || !strcmp(type, "image_url") || !strcmp(type, "input_image"));
}

/* ---- Marks ---- */

gesso_status image_marks_add(image_marks *marks, json_t *part, buffer *text, gesso_error *err) {
    if (!marks->parts) {
        marks->parts = json_array();
        snprintf(marks->mark, sizeof marks->mark, "[image %016" PRIx64 " ", random_fresh_seed());
    }
    const size_t index = json_array_size(marks->parts);
    if (index == CHAT_IMAGES_MAX)
        return error_set(err, GESSO_INVALID, "a chat may have at most %d images", CHAT_IMAGES_MAX);
    buffer_printf(text, "%s%zu]", marks->mark, index);
    return json_array_append(marks->parts, part) == 0 ? GESSO_OK : error_no_memory(err);
}

gesso_status image_marks_resolve(const image_marks *marks, const char *spelling, size_t spelling_length, buffer *text,
                                 image_range **ranges, size_t *count, gesso_error *err) {
    const size_t mark_length = strlen(marks->mark);
    const char *rest = buffer_text(text), *end = rest + text->length;
    buffer resolved = {0};
    size_t capacity = 0;
    for (const char *mark; (mark = memmem(rest, (size_t)(end - rest), marks->mark, mark_length));) {
        char *close = NULL;
        json_t *part = json_array_get(marks->parts, strtoul(mark + mark_length, &close, 10));
        buffer_append(&resolved, rest, (size_t)(mark - rest));
        rest = close + (*close == ']');
        if ((resolved.failed |= !ARRAY_RESERVE(*ranges, capacity, *count + 1))) break;
        (*ranges)[(*count)++] = (image_range){part, resolved.length, resolved.length + spelling_length};
        buffer_append(&resolved, spelling, spelling_length);
    }
    buffer_append(&resolved, rest, (size_t)(end - rest));
    buffer_free(text);
    *text = resolved;
    return text->failed ? error_no_memory(err) : GESSO_OK;
}

/* ---- Files ---- */

/* OpenAI's chat has image_url.url, its Responses image_url, Anthropic source.url, and transformers url or image. */
static const json_t *url_of(const json_t *part) {
    static const char *const keys[] = {"image_url", "source", "url", "image", NULL};
    for (const char *const *key = keys; *key; key++) {
        const json_t *value = json_member(part, *key);
        if (json_is_object(value)) value = json_member(value, "url");
        if (json_is_string(value)) return value;
    }
    return NULL;
}

static gesso_status read_file(const json_t *part, gesso_fetching fetching, buffer *out, gesso_error *err) {
    const json_t *base64 = json_member(json_member(part, "source"), "data"), *url = url_of(part);
    if (json_is_string(base64))
        return base64_append_decoded(out, json_string_value(base64), json_string_length(base64), err);
    if (!url) return error_set(err, GESSO_INVALID, "it has neither a URL nor base64 data; file ids are not supported");
    const char *text = json_string_value(url);
    data_url inline_file;
    if (data_url_parse(text, json_string_length(url), &inline_file))
        return base64_append_decoded(out, inline_file.base64, inline_file.base64_length, err);
    if (strncasecmp(text, "http://", strlen("http://")) != 0 && strncasecmp(text, "https://", strlen("https://")) != 0)
        return error_set(err, GESSO_INVALID, "its URL must have the form data:<type>;base64,<data>");
    if (fetching != GESSO_FETCH_PUBLIC && fetching != GESSO_FETCH_ANY)
        return error_set(err, GESSO_UNSUPPORTED, "fetching is off; send a data: URL, or set --fetch-images");
    return image_fetch(text, fetching == GESSO_FETCH_ANY ? NULL : address_is_public, out, err);
}

gesso_status image_from_part(const json_t *part, gesso_fetching fetching, image_budget budget, const image **out,
                             gesso_error *err) {
    buffer file = {0};
    gesso_status status = read_file(part, fetching, &file, err);
    if (status == GESSO_OK) status = image_new(buffer_text(&file), file.length, budget, out, err);
    buffer_free(&file);
    return status;
}
