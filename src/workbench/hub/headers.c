#include "workbench/hub/headers.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/gguf.h"
#include "base/optional.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/hub/tags.h"

enum {
    FIRST_READ_BYTES = 1 << 16, /* holds most headers whole */
    LONGEST_HEADER = 64 << 20,
};

static gesso_status fetch_header(hub_client *client, const hub_file *file, buffer *out, gesso_error *err) {
    uint64_t length = 0;
    if (file->bytes <= sizeof length) return error_set(err, GESSO_INVALID, "this is not a safetensors file");
    TRY(hub_get_start(client, file->route, size_min(file->bytes, FIRST_READ_BYTES), out, err));
    memcpy(&length, out->data, sizeof length);
    if (length > LONGEST_HEADER || length > file->bytes - sizeof length)
        return error_set(err, GESSO_INVALID, "this is not a safetensors file");
    return sizeof length + length <= out->length ? GESSO_OK
                                                 : hub_get_start(client, file->route, sizeof length + length, out, err);
}

/* A GGUF file does not say how long its header is, so ever more is fetched until the reader, which has a limit, is
 * content. Any other fault is left for the loader to name. */
static gesso_status fetch_gguf_header(hub_client *client, const hub_file *file, const char *path, buffer *out,
                                      gesso_error *err) {
    for (size_t bytes = FIRST_READ_BYTES;; bytes *= 4) {
        TRY(hub_get_start(client, file->route, size_min(file->bytes, bytes), out, err));
        TRY(file_replace(path, buffer_text(out), out->length, 0600, err));
        gguf_file f;
        const gesso_status status = if_readable(gguf_open(&f, path, NULL), err);
        const bool wants_more = f.cut_short && bytes < file->bytes;
        gguf_close(&f);
        if (status != GESSO_OK || !wants_more) return status;
    }
}

static gesso_status fetch_file(hub_client *client, const hub_file *file, const char *folder, gesso_error *err) {
    const bool is_gguf = fnmatch("*.gguf", file->path, 0) == 0;
    const bool is_weights = is_gguf || fnmatch("*.safetensors", file->path, 0) == 0;
    const bool is_config = fnmatch("*config.json", file->path, FNM_PATHNAME) == 0 ||
                           strcmp(file->path, "model.safetensors.index.json") == 0;
    if (!is_weights && !is_config) return GESSO_OK;
    char path[PATH_MAX];
    TRY(path_join(path, folder, file->path, err));
    buffer start = {0};
    gesso_status status = is_gguf      ? fetch_gguf_header(client, file, path, &start, err)
                          : is_weights ? fetch_header(client, file, &start, err)
                                       : hub_get_text(client, file->route, &start, err);
    if (status == GESSO_OK && !is_gguf) status = file_replace(path, buffer_text(&start), start.length, 0600, err);
    if (status == GESSO_OK && is_weights && truncate(path, (off_t)file->bytes) != 0)
        status = error_from_errno(err, "extend", path);
    if (status != GESSO_OK) error_prefix(err, "%s", file->path);
    buffer_free(&start);
    return status;
}

gesso_status hub_with_listed_headers(hub_client *client, const hub_listing *listing, hub_header_user *use,
                                     void *context, gesso_error *err) {
    char folder[PATH_MAX], file[PATH_MAX];
    const char *temporary = getenv("TMPDIR");
    TRY(path_join(folder, temporary && *temporary ? temporary : "/tmp", "gesso-headers-XXXXXX", err));
    if (!mkdtemp(folder)) return error_from_errno(err, "make the folder", folder);
    gesso_status status = path_join(file, folder, listing->gguf, err);
    for (size_t i = 0; status == GESSO_OK && i < listing->count; i++)
        status = fetch_file(client, &listing->files[i], folder, err);
    if (status == GESSO_OK) status = use(context, *listing->gguf ? file : folder, err);
    /* The loader names a GGUF file by its path, which means nothing to the user. */
    if (status != GESSO_OK && err && *listing->gguf && text_starts_with(err->message, folder))
        memmove(err->message, err->message + strlen(folder) + 1, strlen(err->message + strlen(folder)));
    folder_remove(folder, NULL);
    return status;
}

gesso_status hub_with_headers(const hub_settings *settings, const char *name, hub_header_user *use, void *context,
                              gesso_error *err) {
    char repo[PATH_MAX];
    const char *tag = hub_split_tag(name, repo);
    TRY(hub_check_repo(repo, err));
    hub_client *client = NULL;
    hub_listing listing = {0};
    gesso_status status = hub_client_new(settings, &client, err);
    if (status == GESSO_OK) status = hub_list(client, repo, "main", HUB_MODEL, tag, &listing, err);
    const bool listed = status == GESSO_OK;
    if (listed) status = hub_with_listed_headers(client, &listing, use, context, err);
    if (status != GESSO_OK) error_prefix(err, listed ? "%s" : "cannot read the headers of %s", name);
    hub_listing_free(&listing);
    hub_client_free(client);
    return status;
}
