/* Image files, as a chat holds them. */
#pragma once

#include "base/json.h"

/* Gives the file as a data: URL. It is also decoded here, so that a fault is reported with the file's name. */
gesso_status image_file_read(const char *path, json_t **out, gesso_error *err);
