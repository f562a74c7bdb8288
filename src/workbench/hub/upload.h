/* Publishes a folder as one commit to a repository's main branch, on the calling thread. Nothing shows on the Hub but
 * the empty repository until that commit, and large files that an earlier try stored are not sent again. */
#pragma once

#include "workbench/hub/settings.h"

typedef struct {
    const char *folder; /* all its files but those with a part of their path that starts with a dot */
    const char *repo;
    bool is_dataset;
    bool is_private;                                                  /* if the repository has to be made */
    const char *summary;                                              /* the commit's message; NULL for a plain one */
    void (*on_file)(void *context, const char *path, uint64_t bytes); /* optional; before a large file is sent */
    void *context;
} hub_upload_request;

typedef struct {
    char url[1536]; /* the repository's page */
    char commit[80];
    size_t files;
    uint64_t bytes;
} hub_uploaded;

/* What can be known to fail before there is anything to send: a bad id, no token, or no calls allowed. */
gesso_status hub_check_upload(const hub_settings *settings, const char *repo, gesso_error *err);
gesso_status hub_upload(const hub_settings *settings, const hub_upload_request *request, hub_uploaded *out,
                        gesso_error *err);
