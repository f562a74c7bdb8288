/* The file tools, which reach one folder and nothing outside it. `root` is that folder, as workspace_open gives it.
 * Each appends what the model is to be told. */
#pragma once

#include "base/file.h"
#include "base/json.h"

gesso_status workspace_open(const char *folder, char root[PATH_MAX], gesso_error *err);

gesso_status workspace_list(const char *root, const json_t *arguments, buffer *out, gesso_error *err);
gesso_status workspace_read(const char *root, const json_t *arguments, buffer *out, gesso_error *err);
gesso_status workspace_write(const char *root, const json_t *arguments, buffer *out, gesso_error *err);
gesso_status workspace_edit(const char *root, const json_t *arguments, buffer *out, gesso_error *err);
