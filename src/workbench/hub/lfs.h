/* Storing large files through Git LFS's batch API, ahead of the commit that names them. */
#pragma once

#include "workbench/hub/client.h"
#include "workbench/hub/names.h"

typedef struct {
    const char *name;
    const unsigned char *data;
    size_t bytes;
    char oid[SHA256_DIGITS + 1];
} lfs_object;

/* Works out the object's oid, and stores it unless the Hub has it. `repo_route` is such as "/datasets/owner/name". */
gesso_status lfs_store(hub_client *client, const char *repo_route, lfs_object *object, gesso_error *err);
