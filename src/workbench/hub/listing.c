#include "workbench/hub/listing.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/hub/tags.h"

/* Repositories often hold the same weights several times over, for other runtimes. */
static const char *const other_formats[] = {
    "*.onnx",   "*.onnx_data",          "*.gguf", "*.pt",       "*.pth",    "*.h5",    "*.msgpack",  "*.ot",
    "*.tflite", "*pytorch_model*.bin*", "onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*", "consolidated*",
};

/* A string that holds no NUL, or NULL. */
static const char *plain_string(const json_t *object, const char *key) {
    const json_t *value = json_member(object, key);
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

/* The least that a caller must ask for to get this file. */
static hub_parts part_of(const char *path) {
    for (size_t i = 0; i < COUNT(other_formats); i++)
        if (fnmatch(other_formats[i], path, 0) == 0) return HUB_EVERYTHING;
    return fnmatch("*.safetensors", path, 0) == 0 ? HUB_MODEL : HUB_TOKENIZER;
}

static gesso_status set_identity(hub_file *file, const char *id, size_t digits, int64_t bytes, gesso_error *err) {
    if (!hub_is_hex(id, digits) || bytes < 0)
        return error_set(err, GESSO_INVALID, "the Hub gave no valid digest and size for %s", file->path);
    memcpy(file->id, id, digits + 1);
    file->bytes = (uint64_t)bytes;
    return GESSO_OK;
}

static gesso_status identify(hub_client *client, const json_t *sibling, hub_file *file, gesso_error *err) {
    const json_t *large = json_member(sibling, "lfs"), *size = json_member(large ? large : sibling, "size");
    const int64_t bytes = json_is_integer(size) ? json_integer_value(size) : -1;
    if (large) return set_identity(file, plain_string(large, "sha256"), SHA256_DIGITS, bytes, err);
    if (json_member(sibling, "blobId"))
        return set_identity(file, plain_string(sibling, "blobId"), COMMIT_DIGITS, bytes, err);

    /* Mirrors list names alone, and leave the rest to each file's headers. */
    hub_file_headers headers;
    const gesso_status status = hub_head(client, file->route, &headers, err);
    if (status != GESSO_OK) error_prefix(err, "%s", file->path);
    TRY(status);
    const size_t digits = strlen(headers.etag) == SHA256_DIGITS ? SHA256_DIGITS : COMMIT_DIGITS;
    return set_identity(file, headers.etag, digits, headers.bytes, err);
}

static gesso_status refuse_tag(const name_list *paths, const char *tag, gesso_error *err) {
    buffer known = {0};
    for (size_t i = 0; i < paths->count; i++) {
        char own[NAME_MAX + 1];
        hub_tag_of(paths, paths->names[i], own);
        buffer_printf(&known, i ? ", %s" : "; it has %s", own);
    }
    error_record(err, GESSO_NOT_FOUND, "it has no GGUF file with the tag %.40s%s", *tag ? tag : "Q4_K_M",
                 buffer_text(&known));
    buffer_free(&known);
    return GESSO_NOT_FOUND;
}

/* Of a model's files; 0 from a mirror that lists no sizes. */
static double gguf_bytes(const json_t *siblings, const char *first) {
    double bytes = 0;
    for (size_t i = 0; i < json_array_size(siblings); i++) {
        const json_t *sibling = json_array_get(siblings, i);
        const char *path = plain_string(sibling, "rfilename");
        if (path && hub_is_part_of(path, first)) bytes += json_number_value(json_member(sibling, "size"));
    }
    return bytes;
}

/* The usual model among those that leave a quarter of the memory free, or if none does, among all. */
static const char *choose_fitting(const json_t *siblings, const name_list *paths) {
    name_list fitting = {0};
    for (size_t i = 0; i < paths->count; i++)
        if (gguf_bytes(siblings, paths->names[i]) <= 0.75 * (double)machine_total_bytes())
            name_list_add(&fitting, paths->names[i]);
    const char *fits = hub_choose_gguf(&fitting, ""), *chosen = hub_choose_gguf(paths, "");
    for (size_t i = 0; fits && i < paths->count; i++)
        if (strcmp(paths->names[i], fits) == 0) chosen = paths->names[i];
    name_list_free(&fitting);
    return chosen;
}

/* Leaves `first` empty if there is no tag, and the repository has safetensors or no GGUF. */
static gesso_status choose_gguf(const json_t *siblings, const char *tag, char first[PATH_MAX], gesso_error *err) {
    name_list paths = {0};
    bool has_safetensors = false, whole = true;
    for (size_t i = 0; whole && i < json_array_size(siblings); i++) {
        const char *path = plain_string(json_array_get(siblings, i), "rfilename");
        if (!path || !path_stays_inside(path) || strlen(path) >= PATH_MAX) continue;
        has_safetensors |= part_of(path) == HUB_MODEL;
        if (hub_is_gguf_model(path)) whole = name_list_add(&paths, path);
    }
    gesso_status status = whole ? GESSO_OK : error_no_memory(err);
    if (whole && (*tag || (paths.count && !has_safetensors))) {
        const char *chosen = *tag               ? hub_choose_gguf(&paths, tag)
                             : paths.count == 1 ? paths.names[0]
                                                : choose_fitting(siblings, &paths);
        if (chosen)
            snprintf(first, PATH_MAX, "%s", chosen);
        else
            status = refuse_tag(&paths, tag, err);
    }
    name_list_free(&paths);
    return status;
}

/* Whether gesso runs this GGUF model's vision tower, going by its name, or by the architecture if the Hub gives one. */
static bool takes_images(const json_t *answer, const char *first) {
    const char *architecture = json_text(json_member(answer, "gguf"), "architecture");
    return *first && (strcmp(architecture, "gemma4") == 0 || text_starts_with(architecture, "qwen35") ||
                      strcasestr(first, "gemma-4") || strcasestr(first, "qwen3.5"));
}

/* A repository has its tower in several types, and F16's name is the shortest. */
static const char *choose_tower(const json_t *siblings) {
    const char *best = "";
    for (size_t i = 0; i < json_array_size(siblings); i++) {
        const char *path = plain_string(json_array_get(siblings, i), "rfilename");
        if (path && fnmatch("*mmproj*f16*.gguf", path, FNM_CASEFOLD) == 0 && (!*best || strlen(path) < strlen(best)))
            best = path;
    }
    return best;
}

static gesso_status read_listing(hub_client *client, const char *repo, const json_t *answer, hub_parts parts,
                                 const char *tag, hub_listing *out, gesso_error *err) {
    const json_t *siblings = json_member(answer, "siblings"), *sibling;
    const char *commit = plain_string(answer, "sha");
    if (!hub_is_hex(commit, COMMIT_DIGITS) || !json_is_array(siblings))
        return error_set(err, GESSO_INVALID, "the Hub gave no valid commit and list of files");
    memcpy(out->commit, commit, sizeof out->commit);
    if (!(out->files = array_new(json_array_size(siblings) + 1, sizeof *out->files))) return error_no_memory(err);
    if (tag && (*tag || parts == HUB_MODEL)) TRY(choose_gguf(siblings, tag, out->gguf, err));
    const char *tower = takes_images(answer, out->gguf) ? choose_tower(siblings) : "";

    size_t index;
    bool listed[HUB_EVERYTHING + 1] = {0};
    json_array_foreach (siblings, index, sibling) {
        const char *path = plain_string(sibling, "rfilename");
        if (!path || !path_stays_inside(path))
            return error_set(err, GESSO_INVALID, "the Hub lists a file with the unsafe name \"%.200s\"",
                             path ? path : "");
        const hub_parts part = part_of(path);
        listed[part] = true;
        if (*out->gguf ? !hub_is_part_of(path, out->gguf) && strcmp(path, tower) != 0 : part > parts) continue;

        buffer route = {0};
        buffer_printf(&route, "/%s/resolve/%s/", repo, commit);
        url_append_escaped(&route, path, true);
        hub_file *file = &out->files[out->count++];
        *file = (hub_file){.path = account_charge(strlen(path) + 1) ? strdup(path) : NULL, .route = route.data};
        if (!file->path || route.failed) return error_no_memory(err);
        TRY(identify(client, sibling, file, err));
    }
    if (parts == HUB_MODEL && !*out->gguf && listed[HUB_EVERYTHING] && !listed[HUB_MODEL])
        return error_set(err, GESSO_UNSUPPORTED, "its weights are neither safetensors nor GGUF");
    return out->count ? GESSO_OK : error_set(err, GESSO_NOT_FOUND, "the repository holds no files that gesso reads");
}

gesso_status hub_list(hub_client *client, const char *repo, const char *revision, hub_parts parts, const char *tag,
                      hub_listing *out, gesso_error *err) {
    *out = (hub_listing){0};
    buffer route = {0};
    json_t *answer = NULL;
    buffer_printf(&route, "/api/models/%s/revision/", repo);
    url_append_escaped(&route, revision, false);
    buffer_append_string(&route, "?blobs=true");
    gesso_status status = route.failed ? error_no_memory(err) : hub_get_json(client, route.data, &answer, err);
    if (status == GESSO_OK) status = read_listing(client, repo, answer, parts, tag, out, err);
    json_decref(answer);
    buffer_free(&route);
    return status;
}

void hub_listing_free(hub_listing *listing) {
    for (size_t i = 0; i < listing->count; i++) {
        free(listing->files[i].path);
        free(listing->files[i].route);
    }
    free(listing->files);
    *listing = (hub_listing){0};
}
