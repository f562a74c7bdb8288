/* TypeSafe's SDK sends images as `assets`, each named by a placeholder in the request's texts. */
#include <string.h>

#include "api/decide/decision.h"

/* Changes the strings inside `value`, which nothing else refers to. */
static bool replace(json_t *value, const char *placeholder, size_t number) {
    bool done = true;
    const char *key = NULL;
    json_t *member = NULL;
    json_object_foreach (value, key, member) done &= replace(member, placeholder, number);
    for (size_t i = 0; i < json_array_size(value); i++) done &= replace(json_array_get(value, i), placeholder, number);
    if (!json_is_string(value) || !*placeholder) return done;

    const char *rest = json_string_value(value), *end = rest + json_string_length(value);
    buffer text = {0};
    for (const char *at; (at = memmem(rest, (size_t)(end - rest), placeholder, strlen(placeholder)));) {
        buffer_append(&text, rest, (size_t)(at - rest));
        buffer_printf(&text, "[image %zu]", number);
        rest = at + strlen(placeholder);
    }
    buffer_append(&text, rest, (size_t)(end - rest));
    done = !text.failed && json_string_setn(value, buffer_text(&text), text.length) == 0;
    buffer_free(&text);
    return done;
}

json_t *assets_as_images(json_t *body) {
    if (!json_object_size(json_member(body, "assets"))) return json_incref(body);
    json_t *copy = json_deep_copy(body), *asset = NULL, *given = NULL;
    bool done = json_member(copy, "images") || json_object_set_new(copy, "images", json_array()) == 0;
    json_t *images = json_member(copy, "images");
    const char *name = NULL, *id = NULL;
    json_object_foreach (json_member(copy, "assets"), name, asset) {
        /* The stated type is only a formality: a file is known by its content. */
        done &= json_array_append_new(images, json_pack("{ss sO}", "content_type", "image/png", "base64",
                                                        json_member(asset, "data_base64"))) == 0;
        done &= replace(json_member(copy, "state"), name, json_array_size(images));
        json_object_foreach (json_member(copy, "questions"), id, given)
            done &= replace(json_member(given, "instructions"), name, json_array_size(images)) &&
                    replace(json_member(given, "criteria"), name, json_array_size(images));
    }
    if (!done) json_keep_if_ok(GESSO_NO_MEMORY, &copy);
    return copy;
}
