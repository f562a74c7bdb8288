#include "api/chat/parts.h"

#include <string.h>

#include "api/chat/tool_text.h"
#include "base/data_url.h"
#include "base/python_json.h"
#include "base/size.h"
#include "base/text.h"
#include "base/utf8.h"
#include "text/reply/shape.h"
#include "text/trim.h"

static bool has_type(const json_t *part, const char *type) { return json_is_text(json_member(part, "type"), type); }

static void append_text(buffer *out, const json_t *text) {
    buffer_append(out, json_string_value(text), json_string_length(text));
}

/* Of a part that is words alone; else NULL. */
static const json_t *words_of(const json_t *part) {
    const json_t *text =
        json_is_string(part) ? part : json_member(part, has_type(part, "refusal") ? "refusal" : "text");
    return json_is_string(text) ? text : NULL;
}

bool parts_have_words(const json_t *content) {
    for (size_t i = 0; i < json_array_size(content); i++)
        if (words_of(json_array_get(content, i))) return true;
    return !json_is_array(content);
}

/* The parts that a document or a search result holds, if it holds any. */
static const json_t *inner_parts(const json_t *part) {
    return json_member(has_type(part, "document") ? json_member(part, "source") : part, "content");
}

size_t parts_count_images(const json_t *parts) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(parts); i++)
        count += part_is_image(json_array_get(parts, i)) + parts_count_images(inner_parts(json_array_get(parts, i)));
    return count;
}

bool part_is_replayed(const json_t *part) { return json_is_true(json_member(part, "gesso_replayed")); }

static gesso_status append_image(part_reader *r, json_t *part, buffer *out, gesso_error *err) {
    if (r->replayed && r->images_to_omit) {
        r->images_to_omit--;
        buffer_append_string(out, IMAGE_NOTE);
        return GESSO_OK;
    }
    if (json_object_set_new(part, "gesso_replayed", json_boolean(r->replayed)) != 0) return error_no_memory(err);
    return image_marks_add(r->images, part, out, err);
}

/* ---- Files ---- */

/* Appends a file that came with the request, if it is text. */
static bool append_if_text(const json_t *data, bool is_base64, buffer *out) {
    data_url file = {.base64 = json_string_value(data), .base64_length = json_string_length(data)};
    if (!json_is_string(data)) return false;
    if (!is_base64) {
        append_text(out, data);
        return true;
    }
    data_url_parse(json_string_value(data), json_string_length(data), &file);
    buffer bytes = {0};
    const bool is_text = base64_append_decoded(&bytes, file.base64, file.base64_length, NULL) == GESSO_OK &&
                         !text_starts_with(buffer_text(&bytes), "%PDF") &&
                         strlen(buffer_text(&bytes)) == bytes.length &&
                         utf8_is_valid(buffer_text(&bytes), bytes.length);
    if (is_text) buffer_append(out, bytes.data, bytes.length);
    out->failed |= bytes.failed;
    buffer_free(&bytes);
    return is_text;
}

/* Anthropic's document and search_result, and OpenAI's file and input_file. */
static gesso_status append_document(part_reader *r, const json_t *part, buffer *out, gesso_error *err) {
    const json_t *file = has_type(part, "file") ? json_member(part, "file") : part,
                 *source = json_member(part, "source");
    const json_t *const headings[] = {json_member(file, "filename"), json_member(part, "title"), source,
                                      json_member(part, "context")};
    for (size_t i = 0; i < COUNT(headings); i++) {
        append_text(out, headings[i]);
        if (json_string_length(headings[i])) buffer_append_byte(out, '\n');
    }
    const json_t *inner = inner_parts(part),
                 *data = source ? json_member(source, "data") : json_member(file, "file_data");
    if (json_is_array(inner)) return parts_append(r, inner, out, err);
    if (append_if_text(inner ? inner : data, !inner && !has_type(source, "text"), out)) return GESSO_OK;
    if (!r->replayed)
        return error_set(
            err, GESSO_UNSUPPORTED,
            "a \"%s\" must be text that comes with the request; a PDF, a URL or a file id is not supported",
            json_text(part, "type"));
    buffer_append_string(out, "[A file was left out here, because the model cannot read it.]");
    return GESSO_OK;
}

/* ---- Whatever else a history holds ---- */

static bool is_opaque(const json_t *object, const char *key, const json_t *value) {
    const bool is_data = !strcmp(key, "data") && (has_type(object, "base64") || json_member(object, "format"));
    return is_data || text_starts_with(key, "encrypted_") || !strcmp(key, "signature") ||
           !strcmp(key, "cache_control") ||
           (json_is_string(value) && text_starts_with(json_string_value(value), "data:"));
}

/* Takes out what only another server could read, and the bytes of files. */
static void remove_opaque(json_t *value) {
    const char *key;
    json_t *member;
    void *next;
    for (size_t i = 0; i < json_array_size(value); i++) remove_opaque(json_array_get(value, i));
    json_object_foreach_safe(value, next, key, member) {
        if (is_opaque(value, key, member))
            json_object_del(value, key);
        else
            remove_opaque(member);
    }
}

static void announce_tool(const part_reader *r, const char *name, buffer *out) {
    const json_t *found = NULL, *tool;
    for (size_t i = 0; !found && (tool = json_array_get(r->tools, i)); i++)
        if (tool_is_deferred(tool) && json_is_text(json_member(tool_function(tool), "name"), name)) found = tool;
    tool_text_announce(name, found, out);
}

static gesso_status append_other(part_reader *r, json_t *part, size_t index, buffer *out, gesso_error *err) {
    const char *type = json_text(part, "type");
    if (!r->replayed && (!*type || text_ends_with(type, "text")))
        return error_set(err, GESSO_INVALID, "content[%zu] has no text", index);
    if (has_type(part, "document") || has_type(part, "search_result") || has_type(part, "file") ||
        has_type(part, "input_file"))
        return append_document(r, part, out, err);
    if (has_type(part, "tool_reference")) {
        announce_tool(r, json_text(part, "tool_name"), out);
    } else if (!r->replayed) {
        return error_set(err, GESSO_UNSUPPORTED, "content of type \"%.80s\" is not supported; only text and images are",
                         type);
    } else if (strstr(type, "audio") || strstr(type, "video") || strstr(type, "screenshot")) {
        buffer_printf(out, "[Content of type %.80s was left out here, because the model cannot take it.]", type);
    } else {
        remove_opaque(part);
        python_json_append(out, part, (python_style){0});
    }
    return GESSO_OK;
}

/* A template that is given parts trims each text and puts nothing around an image, so the same is done here. */
gesso_status parts_append(part_reader *r, const json_t *parts, buffer *out, gesso_error *err) {
    for (size_t i = 0; i < json_array_size(parts); i++) {
        json_t *part = json_array_get(parts, i);
        if (part_is_image(part)) {
            TRY(append_image(r, part, out, err));
            continue;
        }
        const bool after_image = i && part_is_image(json_array_get(parts, i - 1));
        if (i && !after_image) buffer_append_byte(out, '\n');
        const json_t *text = words_of(part);
        if (!text) {
            TRY(append_other(r, part, i, out, err));
            continue;
        }
        const text_range kept = text_trimmed(json_string_value(text), json_string_length(text));
        const size_t end = part_is_image(json_array_get(parts, i + 1)) ? kept.end : json_string_length(text);
        const size_t start = after_image ? kept.start : 0;
        buffer_append(out, json_string_value(text) + start, end > start ? end - start : 0);
    }
    return out->failed ? error_no_memory(err) : GESSO_OK;
}
