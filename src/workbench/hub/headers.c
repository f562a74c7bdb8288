#include "workbench/hub/download.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "workbench/hub/listing.h"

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

static gesso_status fetch_file(hub_client *client, const hub_file *file, const char *folder, gesso_error *err) {
    const bool is_weights = fnmatch("*.safetensors", file->path, 0) == 0;
    const bool is_config = fnmatch("*config.json", file->path, FNM_PATHNAME) == 0 ||
                           strcmp(file->path, "model.safetensors.index.json") == 0;
    if (!is_weights && !is_config) return GESSO_OK;
    char path[PATH_MAX];
    TRY(path_join(path, folder, file->path, err));
    buffer start = {0};
    gesso_status status =
        is_weights ? fetch_header(client, file, &start, err) : hub_get_text(client, file->route, &start, err);
    if (status == GESSO_OK) status = file_replace(path, buffer_text(&start), start.length, 0600, err);
    if (status == GESSO_OK && is_weights && truncate(path, (off_t)file->bytes) != 0)
        status = error_from_errno(err, "extend", path);
    if (status != GESSO_OK) error_prefix(err, "%s", file->path);
    buffer_free(&start);
    return status;
}

gesso_status hub_fetch_headers(const hub_settings *settings, const char *repo, const char *folder, gesso_error *err) {
    TRY(hub_check_repo(repo, err));
    hub_client *client = NULL;
    hub_listing listing = {0};
    gesso_status status = hub_client_new(settings, &client, err);
    if (status == GESSO_OK) status = hub_list(client, repo, "main", HUB_MODEL, NULL, &listing, err);
    for (size_t i = 0; status == GESSO_OK && i < listing.count; i++)
        status = fetch_file(client, &listing.files[i], folder, err);
    if (status != GESSO_OK) error_prefix(err, "cannot read the headers of %s", repo);
    hub_listing_free(&listing);
    hub_client_free(client);
    return status;
}
