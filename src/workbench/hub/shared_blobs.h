/* The store in which huggingface_hub 1.33 keeps one copy of a large file for all repositories:
 *
 *   blobs/.huggingface-shared-blobs   marks the store, and holds the layout's version
 *   blobs/<ab>/<abcd...>              a file's bytes; a repository's blobs/<id> is a relative link to it
 *   blobs/<ab>/<abcd...>.refs         lists those links, but may be out of date
 *   blobs/<ab>/<abcd...>.lock         held with flock while a link to it is made
 *
 * gesso only reads these files and frees them. It goes by the links themselves, and not by the lists. */
#pragma once

#include "base/json.h"

typedef struct {
    const char *cache;
    bool execute;  /* or else only count */
    json_t *users; /* by a blob's name, how many links lead to it; NULL if nothing may be freed */
} shared_blobs;

/* A store that is missing, of another version or not wholly readable is left alone. */
shared_blobs shared_blobs_open(const char *cache, bool execute);
void shared_blobs_close(shared_blobs *store);

/* Deletes one of a repository's blobs, and the shared blob behind it if no other link leads there. Adds the size of
 * what is freed. */
gesso_status shared_blobs_drop(shared_blobs *store, const char *path, uint64_t *bytes, gesso_error *err);
/* Deletes the shared blobs that had no link when the store was opened. */
gesso_status shared_blobs_sweep(shared_blobs *store, size_t *count, uint64_t *bytes, gesso_error *err);
