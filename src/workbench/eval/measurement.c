#include "workbench/eval/measurement.h"

#include <nettle/base16.h>
#include <nettle/sha2.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"

enum { KEY_DIGITS = 16 };

typedef struct {
    char text[2 * SHA256_DIGEST_SIZE + 1];
} hex_digest;

static hex_digest finish_digest(struct sha256_ctx *context) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    hex_digest hex = {0};
    sha256_digest(context, sizeof digest, digest);
    base16_encode_update(hex.text, sizeof digest, digest);
    return hex;
}

/* Makes the object if need be, and takes the reference to `value`. */
static gesso_status set_member(json_t **object, const char *key, json_t *value, gesso_error *err) {
    if (!*object) *object = json_object();
    return json_object_set_new(*object, key, value) == 0 ? GESSO_OK : error_no_memory(err);
}

gesso_status measurement_add_item(measurement *m, const void *content, size_t bytes, double score, gesso_error *err) {
    struct sha256_ctx context;
    sha256_init(&context);
    sha256_update(&context, bytes, content);
    hex_digest key = finish_digest(&context);
    key.text[KEY_DIGITS] = '\0';
    if (json_object_get(m->scores, key.text)) {
        const json_int_t repeat = json_number(m->repeats, key.text) + 1;
        TRY(set_member(&m->repeats, key.text, json_integer(repeat), err));
        snprintf(key.text + KEY_DIGITS, sizeof key.text - KEY_DIGITS, "+%" JSON_INTEGER_FORMAT, repeat);
    }
    m->count++;
    return set_member(&m->scores, key.text, json_real(score), err);
}

static gesso_status digest_file(const char *path, hex_digest *out, gesso_error *err) {
    FILE *file = fopen(path, "rbe");
    if (!file) return error_from_errno(err, "open", path);
    struct sha256_ctx context;
    sha256_init(&context);
    uint8_t chunk[1 << 14];
    for (size_t length; (length = fread(chunk, 1, sizeof chunk, file));) sha256_update(&context, length, chunk);
    const gesso_status status = ferror(file) ? error_from_errno(err, "read", path) : GESSO_OK;
    fclose(file);
    *out = finish_digest(&context);
    return status;
}

gesso_status measurement_add_file(measurement *m, const char *path, const char *name, gesso_error *err) {
    struct stat info;
    const bool regular = strcmp(path, "-") != 0 && stat(path, &info) == 0 && S_ISREG(info.st_mode);
    hex_digest digest = {0};
    if (regular) TRY(digest_file(path, &digest, err));
    json_t *key = text_json(name);
    const gesso_status status =
        set_member(&m->files, json_string_value(key), regular ? json_string(digest.text) : json_null(), err);
    json_decref(key);
    return status;
}

gesso_status measurement_report(measurement *m, json_t *figures, gesso_error *err) {
    if (!m->report) m->report = json_object();
    return json_object_update_new(m->report, figures) == 0 ? GESSO_OK : error_no_memory(err);
}

void measurement_free(measurement *m) {
    json_decref(m->report);
    json_decref(m->files);
    json_decref(m->scores);
    json_decref(m->repeats);
    *m = (measurement){0};
}
