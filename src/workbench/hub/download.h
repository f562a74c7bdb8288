/* Downloads a repository into the cache, on the calling thread. A download that is cut short goes on from where it
 * stopped, a file enters the cache only once its digest is right, and several programs may download at once. */
#pragma once

#include "base/json.h"
#include "workbench/hub/cache.h"
#include "workbench/hub/settings.h"

typedef struct {
    const char *file;
    bool waiting;    /* for another program that is downloading this file */
    long retry_in_s; /* above 0: the Hub has asked for a pause, and nothing else here is set */
    uint64_t done_bytes, total_bytes;
    size_t done_files, total_files;
    uint64_t fetched_bytes; /* by this call */
} hub_progress;

typedef gesso_status hub_header_user(void *context, const char *path, gesso_error *err);

typedef struct {
    const char *repo;
    const char *revision; /* a branch, a tag or a commit; NULL is "main" */
    hub_parts parts;
    /* Fetches only the GGUF model with this tag. With "", HUB_MODEL takes the usual one from a repository that has no
     * safetensors. NULL never takes one. */
    const char *tag;
    /* Optional: sees config.json before any file is fetched, and may refuse the repository. */
    gesso_status (*check_config)(const json_t *config, gesso_error *err);
    hub_header_user *check_gguf; /* likewise, for the headers of a GGUF model; it gets no context */
    void (*on_progress)(void *context, const hub_progress *progress); /* optional; not called if all is cached */
    void *context;
} hub_request;

typedef struct {
    char folder[PATH_MAX]; /* or the GGUF file that was chosen */
    char commit[COMMIT_DIGITS + 1];
    uint64_t fetched_bytes;
    uint64_t bytes; /* of all its `files`; both are 0 offline */
    size_t files;
} hub_snapshot;

/* Offline, it succeeds only if the cache has those parts already. */
gesso_status hub_download(const hub_settings *settings, const hub_request *request, hub_snapshot *out,
                          gesso_error *err);

/* Fetches enough of a model to size it without downloading it: its configs, and sparse safetensors or GGUF files that
 * have only their headers. The real loader can describe it, so no second reader of headers is needed. `name` may have a
 * tag, and the revision is "main". `use` gets the model's path, which is deleted afterwards. */
gesso_status hub_with_headers(const hub_settings *settings, const char *name, hub_header_user *use, void *context,
                              gesso_error *err);
