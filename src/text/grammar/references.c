/* JSON Schema's `$ref`, within one document. */
#include "text/grammar/schema.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static json_t *follow_pointer(json_t *place, const char *at) {
    buffer key = {0};
    while (place && *at == '/') {
        buffer_truncate(&key, 0);
        for (at++; *at && *at != '/'; at++) {
            char byte = *at;
            if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
                byte = *++at == '0' ? '~' : '/';
            } else if (byte == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
                byte = (char)strtol((const char[]){at[1], at[2], '\0'}, NULL, 16);
                at += 2;
            }
            buffer_append_byte(&key, byte);
        }
        const char *name = buffer_text(&key);
        place = json_is_array(place) ? json_array_get(place, strtoul(name, NULL, 10)) : json_object_get(place, name);
    }
    if (*at || key.failed) place = NULL;
    buffer_free(&key);
    return place;
}

/* An id may be relative to the document's, or the reference to the id's folder, so one need only end in the other. */
static bool is_named(const char *id, const char *name, size_t length) {
    size_t own = strlen(id);
    own -= own && id[own - 1] == '#';
    if (own == length) return memcmp(id, name, length) == 0;
    const size_t shorter = own < length ? own : length;
    const char *own_end = id + own - shorter, *name_end = name + length - shorter;
    return shorter && memcmp(own_end, name_end, shorter) == 0 && (own > length ? own_end : name_end)[-1] == '/';
}

static json_t *find_named(json_t *value, const char *name, size_t length, size_t *work) {
    ++*work;
    const char *anchor = json_text_or_null(value, "$anchor");
    if (is_named(json_text(value, "$id"), name, length) || is_named(json_text(value, "id"), name, length) ||
        (anchor && *name == '#' && strcmp(anchor, name + 1) == 0))
        return value;
    json_t *found = NULL;
    for (size_t i = 0; i < json_array_size(value) && !found; i++)
        found = find_named(json_array_get(value, i), name, length, work);
    for (void *at = json_object_iter(value); at && !found; at = json_object_iter_next(value, at))
        found = find_named(json_object_iter_value(at), name, length, work);
    return found;
}

json_t *schema_resolve(json_t *root, const char *reference, size_t *work) {
    if (!reference) return NULL;
    size_t uncounted = 0;
    if (!work) work = &uncounted;
    const size_t length = strcspn(reference, "#");
    const char *fragment = reference + length;
    json_t *document = length ? find_named(root, reference, length, work) : root;
    if (!document || !*fragment) return document;
    if (!fragment[1] || fragment[1] == '/') return follow_pointer(document, fragment + 1);
    return find_named(document, fragment, strlen(fragment), work);
}
