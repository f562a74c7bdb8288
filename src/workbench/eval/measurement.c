#include "workbench/eval/measurement.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/mapping.h"
#include "workbench/digest.h"

enum { KEY_DIGITS = 16, FILE_DIGITS = 2 * SHA256_DIGEST_SIZE };

/* Makes the object if need be, and takes the reference to `value`. */
static gesso_status set_member(json_t **object, const char *key, json_t *value, gesso_error *err) {
    if (!*object) *object = json_object();
    return json_object_set_new(*object, key, value) == 0 ? GESSO_OK : error_no_memory(err);
}

gesso_status measurement_add_item(measurement *m, const void *content, size_t bytes, double score, gesso_error *err) {
    char key[KEY_DIGITS + 24];
    digest_bytes(&nettle_sha256, content, bytes, KEY_DIGITS, key);
    if (json_object_get(m->scores, key)) {
        const json_int_t repeat = json_number(m->repeats, key) + 1;
        TRY(set_member(&m->repeats, key, json_integer(repeat), err));
        snprintf(key + KEY_DIGITS, sizeof key - KEY_DIGITS, "+%" JSON_INTEGER_FORMAT, repeat);
    }
    m->count++;
    return set_member(&m->scores, key, json_real(score), err);
}

gesso_status measurement_add_file(measurement *m, const char *path, const char *name, gesso_error *err) {
    struct stat info;
    const bool regular = strcmp(path, "-") != 0 && stat(path, &info) == 0 && S_ISREG(info.st_mode);
    char digest[FILE_DIGITS + 1];
    if (regular) {
        mapping file;
        TRY(file_map(path, &file, err));
        digest_bytes(&nettle_sha256, file.data ? (const void *)file.data : "", file.bytes, FILE_DIGITS, digest);
        file_unmap(&file);
    }
    json_t *key = text_json(name);
    const gesso_status status =
        set_member(&m->files, json_string_value(key), regular ? json_string(digest) : json_null(), err);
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
