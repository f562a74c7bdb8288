#include "workbench/hub/upload.h"

#include <stdlib.h>
#include <string.h>

#include "base/data_url.h"
#include "base/folder.h"
#include "base/size.h"
#include "base/utf8.h"
#include "workbench/hub/lfs.h"

enum { FILES_A_CALL = 256, SAMPLE_BYTES = 512 };

typedef struct {
    const hub_upload_request *request;
    hub_client *client;
    char root[PATH_MAX], cache[PATH_MAX]; /* without links; the cache may be empty */
    char repo[NAME_MAX + 1];              /* with its owner */
    char page[NAME_MAX + 16];             /* the route of its page */
    name_list paths;
    buffer commit; /* a line of JSON for the header, and one for each file */
    hub_uploaded *result;
} upload;

/* ---- The files ---- */

static gesso_status add_path(void *context, const folder_entry *entry, gesso_error *err) {
    upload *u = context;
    if (S_ISDIR(entry->info.st_mode) || *entry->relative == '.' || strstr(entry->relative, "/.")) return GESSO_OK;
    if (!path_stays_inside(entry->relative) || !utf8_is_valid(entry->relative, strlen(entry->relative)))
        return error_set(err, GESSO_INVALID, "the Hub cannot take the name of %s; rename it", entry->path);
    char target[PATH_MAX];
    struct stat info;
    if (!realpath(entry->path, target) || stat(target, &info) != 0) return error_from_errno(err, "read", entry->path);
    if (!path_is_below(target, u->root) && !(*u->cache && path_is_below(target, u->cache)))
        return error_set(err, GESSO_INVALID, "%s is a link out of the folder; copy the file in, or remove the link",
                         entry->path);
    if (!S_ISREG(info.st_mode)) return error_set(err, GESSO_INVALID, "%s is not a regular file", entry->path);
    return name_list_add(&u->paths, entry->relative) ? GESSO_OK : error_no_memory(err);
}

static gesso_status find_files(upload *u, const char *cache, gesso_error *err) {
    if (!realpath(u->request->folder, u->root)) return error_from_errno(err, "open", u->request->folder);
    if (!realpath(cache, u->cache)) *u->cache = '\0';
    TRY(folder_walk(u->root, add_path, u, err));
    return u->paths.count ? GESSO_OK : error_set(err, GESSO_INVALID, "%s holds no files", u->request->folder);
}

static gesso_status map_file(const upload *u, const char *name, mapping *out, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, u->root, name, err));
    return file_map(path, out, err);
}

static json_t *base64_json(const unsigned char *data, size_t bytes) {
    buffer text = {0};
    base64_append(&text, data, bytes);
    json_t *string = text.failed ? NULL : json_stringn_nocheck(buffer_text(&text), text.length);
    buffer_free(&text);
    return string;
}

/* ---- The calls ---- */

static const char *repo_type(const upload *u) { return u->request->is_dataset ? "dataset" : "model"; }

/* A name without an owner is the token's owner's, whom the other calls must name. */
static gesso_status find_owner(upload *u, gesso_error *err) {
    const char *repo = u->request->repo;
    snprintf(u->repo, sizeof u->repo, "%s", repo);
    if (strchr(repo, '/')) return GESSO_OK;
    json_t *account = NULL;
    TRY(hub_get_json(u->client, "/api/whoami-v2", &account, err));
    snprintf(u->repo, sizeof u->repo, "%s/%s", json_text(account, "name"), repo);
    json_decref(account);
    if (hub_check_repo(u->repo, NULL) == GESSO_OK) return GESSO_OK;
    return error_set(err, GESSO_IO, "the Hub did not say whose the token is; name the repository as OWNER/NAME");
}

static gesso_status create_repo(upload *u, gesso_error *err) {
    const size_t owner_length = strcspn(u->repo, "/");
    json_t *body =
        json_pack("{ss ss% ss ss}", "name", u->repo + owner_length + 1, "organization", u->repo, owner_length, "type",
                  repo_type(u), "visibility", u->request->is_private ? "private" : "public");
    hub_reply reply = {0};
    gesso_error refusal;
    const gesso_status status =
        hub_post_json(u->client, (hub_message){.address = "/api/repos/create", .reply = &reply}, body, NULL, &refusal);
    if (status == GESSO_OK || reply.status == 409) return GESSO_OK;
    /* A token may write to a repository that exists and yet not make any. */
    char route[PATH_MAX];
    json_t *existing = NULL;
    snprintf(route, sizeof route, "/api/%ss/%s", repo_type(u), u->repo);
    const bool exists =
        reply.status >= 401 && reply.status <= 403 && hub_get_json(u->client, route, &existing, NULL) == GESSO_OK;
    json_decref(existing);
    return exists ? GESSO_OK : error_set(err, status, "%s", refusal.message);
}

/* Takes the reference to `value`. */
static gesso_status add_to_commit(upload *u, const char *key, json_t *value, gesso_error *err) {
    append_json(&u->commit, json_pack("{ss so}", "key", key, "value", value));
    buffer_append_byte(&u->commit, '\n');
    return u->commit.failed ? error_no_memory(err) : GESSO_OK;
}

static gesso_status add_large_file(upload *u, const char *name, mapping file, gesso_error *err) {
    lfs_object object = {.name = name, .data = file.data, .bytes = file.bytes};
    if (u->request->on_file) u->request->on_file(u->request->context, name, file.bytes);
    TRY(lfs_store(u->client, u->page, &object, err));
    return add_to_commit(
        u, "lfsFile",
        json_pack("{ss ss ss sI}", "path", name, "algo", "sha256", "oid", object.oid, "size", (json_int_t)file.bytes),
        err);
}

static const json_t *verdict_on(const json_t *answer, const char *name) {
    size_t index;
    const json_t *verdict;
    json_array_foreach (json_member(answer, "files"), index, verdict)
        if (strcmp(json_text(verdict, "path"), name) == 0) return verdict;
    return NULL;
}

static gesso_status add_file(upload *u, const char *name, const json_t *verdict, gesso_error *err) {
    const char *mode = json_text(verdict, "uploadMode");
    if (strcmp(mode, "lfs") != 0 && strcmp(mode, "regular") != 0)
        return error_set(err, GESSO_IO, "the Hub did not say how to send %s", name);
    if (json_is_true(json_member(verdict, "shouldIgnore"))) return GESSO_OK;
    mapping file = {0};
    TRY(map_file(u, name, &file, err));
    u->result->files++;
    u->result->bytes += file.bytes;
    gesso_status status = file.bytes && strcmp(mode, "lfs") == 0
                              ? add_large_file(u, name, file, err)
                              : add_to_commit(u, "file",
                                              json_pack("{ss so ss}", "path", name, "content",
                                                        base64_json(file.data, file.bytes), "encoding", "base64"),
                                              err);
    if (status == GESSO_OK) status = mapping_check(&file, name, err);
    file_unmap(&file);
    return status;
}

static gesso_status add_sample(const upload *u, const char *name, json_t *samples, gesso_error *err) {
    mapping file = {0};
    TRY(map_file(u, name, &file, err));
    json_t *sample = json_pack("{ss sI so}", "path", name, "size", (json_int_t)file.bytes, "sample",
                               base64_json(file.data, size_min(file.bytes, SAMPLE_BYTES)));
    file_unmap(&file);
    return json_array_append_new(samples, sample) == 0 ? GESSO_OK : error_no_memory(err);
}

/* The Hub chooses, from a sample of each file, whether it goes in the commit itself or through LFS. */
static gesso_status add_files(upload *u, char *const *names, size_t count, gesso_error *err) {
    char route[PATH_MAX];
    snprintf(route, sizeof route, "/api/%ss/%s/preupload/main", repo_type(u), u->repo);
    json_t *samples = json_array(), *answer = NULL;
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < count; i++) status = add_sample(u, names[i], samples, err);
    if (status == GESSO_OK)
        status = hub_post_json(u->client, (hub_message){.address = route}, json_pack("{sO}", "files", samples), &answer,
                               err);
    for (size_t i = 0; status == GESSO_OK && i < count; i++)
        status = add_file(u, names[i], verdict_on(answer, names[i]), err);
    json_decref(answer);
    json_decref(samples);
    return status;
}

static gesso_status commit(upload *u, gesso_error *err) {
    char route[PATH_MAX];
    snprintf(route, sizeof route, "/api/%ss/%s/commit/main", repo_type(u), u->repo);
    const hub_message message = {.method = "POST",
                                 .address = route,
                                 .type = "application/x-ndjson",
                                 .body = u->commit.data,
                                 .bytes = u->commit.length};
    json_t *answer = NULL;
    TRY(hub_send(u->client, &message, &answer, err));
    const char *oid = json_text_or_null(answer, "commitOid");
    if (hub_is_hex(oid, COMMIT_DIGITS)) snprintf(u->result->commit, sizeof u->result->commit, "%s", oid);
    json_decref(answer);
    return *u->result->commit ? GESSO_OK : error_set(err, GESSO_IO, "the Hub did not confirm the commit");
}

static gesso_status publish(upload *u, const hub_settings *settings, gesso_error *err) {
    TRY(find_files(u, settings->cache, err));
    TRY(hub_client_new(settings, &u->client, err));
    TRY(find_owner(u, err));
    snprintf(u->page, sizeof u->page, "%s/%s", u->request->is_dataset ? "/datasets" : "", u->repo);
    TRY(create_repo(u, err));
    const char *summary = u->request->summary ? u->request->summary : "Upload with gesso";
    TRY(add_to_commit(u, "header", json_pack("{so ss}", "summary", text_json(summary), "description", ""), err));
    for (size_t first = 0; first < u->paths.count; first += FILES_A_CALL)
        TRY(add_files(u, u->paths.names + first, size_min(FILES_A_CALL, u->paths.count - first), err));
    snprintf(u->result->url, sizeof u->result->url, "%s%s", settings->endpoint, u->page);
    return commit(u, err);
}

gesso_status hub_check_upload(const hub_settings *settings, const char *repo, gesso_error *err) {
    TRY(hub_check_repo(repo, err));
    if (!*settings->token)
        return error_set(err, GESSO_INVALID,
                         "uploading needs a Hugging Face token that may write; save one, or set HF_TOKEN");
    return settings->offline ? error_set(err, GESSO_IO, "HF_HUB_OFFLINE forbids uploads") : GESSO_OK;
}

gesso_status hub_upload(const hub_settings *settings, const hub_upload_request *request, hub_uploaded *out,
                        gesso_error *err) {
    *out = (hub_uploaded){0};
    TRY(hub_check_upload(settings, request->repo, err));
    upload u = {.request = request, .result = out};
    int pin = folder_pin(request->folder);
    const gesso_status status = publish(&u, settings, err);
    if (status != GESSO_OK) error_prefix(err, "cannot upload to %s", request->repo);
    folder_unlock(&pin);
    hub_client_free(u.client);
    name_list_free(&u.paths);
    buffer_free(&u.commit);
    return status;
}
