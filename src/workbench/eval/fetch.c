/* Downloads a task's files from where their authors publish them. */
#include "workbench/eval/task.h"

#include <stdlib.h>

#include "base/folder.h"
#include "workbench/hub/client.h"

static bool is_present(const char *folder, const task_file *file) {
    char path[PATH_MAX];
    return task_find_file(folder, file->name, path, NULL) != GESSO_OK || path_exists(path);
}

bool task_needs_fetching(const task *t, const char *folder) { return t->files->route && !is_present(folder, t->files); }

/* GitHub is called with the Hub's client, for its retries and certificates, but never gets the Hub's token. */
static gesso_status download(const task_file *file, buffer *out, gesso_error *err) {
    hub_settings settings;
    TRY(hub_settings_from_environment(&settings, err));
    if (file->on_github) {
        const char *mirror = getenv("GESSO_GITHUB_ENDPOINT");
        snprintf(settings.endpoint, sizeof settings.endpoint, "%s",
                 mirror && *mirror ? mirror : "https://raw.githubusercontent.com");
        *settings.token = '\0';
    }
    hub_client *client = NULL;
    TRY(hub_client_new(&settings, &client, err));
    const gesso_status status = hub_get_text(client, file->route, out, err);
    hub_client_free(client);
    return status;
}

/* A proxy's page in place of the data would otherwise stay, and fail every later run. */
static gesso_status check_download(const task_file *file, const buffer *bytes, gesso_error *err) {
    buffer copy = {0};
    buffer_append(&copy, bytes->data, bytes->length);
    data_file *rows = NULL;
    TRY(data_file_from_bytes(file->route, &copy, NULL, DATA_JSON, &rows, err));
    gesso_status status = rows->count ? GESSO_OK : error_set(err, GESSO_IO, "%s is empty", file->route);
    for (size_t i = 0; status == GESSO_OK && i < rows->count; i++) {
        json_t *row = NULL;
        status = data_file_row(rows, i, &row, err);
        json_decref(row);
    }
    data_file_close(rows);
    return status;
}

static gesso_status fetch_file(const char *folder, const task_file *file, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, file->name, err));
    buffer bytes = {0};
    gesso_status status = download(file, &bytes, err);
    if (status == GESSO_OK) status = check_download(file, &bytes, err);
    if (status == GESSO_OK) status = file_replace(path, bytes.data, bytes.length, 0666, err);
    buffer_free(&bytes);
    return status;
}

/* The questions come last, so that a fetch that was cut short is taken up again. */
gesso_status task_fetch(const task *t, const char *folder, gesso_error *err) {
    gesso_status status = GESSO_OK;
    for (size_t i = TASK_FILES_MAX; status == GESSO_OK && i--;)
        if (t->files[i].route && !is_present(folder, &t->files[i])) status = fetch_file(folder, &t->files[i], err);
    if (status != GESSO_OK) error_prefix(err, "cannot fetch %s, which %s lacks", t->files->name, folder);
    return status;
}
