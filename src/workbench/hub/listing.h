/* The files of one revision of a repository, as the Hub lists them. Every name in it has been checked. */
#pragma once

#include "workbench/hub/cache.h"
#include "workbench/hub/client.h"

typedef struct {
    char *path;
    char *route; /* that serves it */
    /* Its digest, which names its blob: the SHA-256 of a large file, else git's SHA-1 of "blob <size>\0" and its bytes.
     */
    char id[SHA256_DIGITS + 1];
    uint64_t bytes;
} hub_file;

typedef struct {
    char commit[COMMIT_DIGITS + 1];
    hub_file *files;
    size_t count;
    char gguf[PATH_MAX]; /* if the files are one GGUF model, its first; else empty */
} hub_listing;

/* Lists the files that make up `parts`, or the GGUF model that `tag` chooses, as in hub_request.
 * Call hub_listing_free whether or not this succeeds. */
gesso_status hub_list(hub_client *client, const char *repo, const char *revision, hub_parts parts, const char *tag,
                      hub_listing *out, gesso_error *err);
void hub_listing_free(hub_listing *listing);
