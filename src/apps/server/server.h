/* The HTTP server. It listens as soon as it starts, so that a taken port is found and /health answers while the model
 * still loads. Each connection has a thread of its own. These functions are for one thread, the server's owner. */
#pragma once

#include <limits.h>

#include "base/json.h"
#include "workbench/chats/tools.h"

typedef struct server server;

/* The server owns the model and the arguments. */
typedef struct {
    gesso_model *model;
    const char *name;       /* what clients are told */
    const char *given_name; /* what the operator said, by which a saved chat's model is found again */
    gesso_request_options defaults;
    bool fixed_seed;            /* the operator chose the default one */
    json_t *template_arguments; /* an object, or NULL */
} served_model;

/* Opens each model that the server is to serve, with the operator's settings. Any thread may call these. */
typedef struct {
    /* The result's path is `folder`, and its other strings last as long as the server. */
    gesso_status (*options)(void *context, const char *folder, gesso_model_options *out, gesso_error *err);
    /* Fills in all of `out` but the names. The server releases what a failure leaves there. */
    gesso_status (*open)(void *context, const char *name, const gesso_model_options *options, served_model *out,
                         gesso_error *err);
    void *context;
} model_opener;

enum { MODELS_MAX = 32 }; /* that the operator may list */

typedef struct {
    const char *name;
    char folder[PATH_MAX];
} named_model;

/* Strings and lists are borrowed until server_stop. */
typedef struct {
    const char *host;
    size_t port;                        /* 0: any that is free */
    const char *api_key, *admin_key;    /* for inference; for everything. Either may be NULL */
    const char *const *allowed_origins; /* each may be a list with commas; "*" allows all */
    size_t allowed_origin_count;
    const char *const *allowed_hosts; /* likewise */
    size_t allowed_host_count;
    size_t max_body_bytes, max_connections;
    size_t request_memory;   /* the bytes of host memory that all requests together may hold */
    size_t max_reply_tokens; /* whatever a request asks for; 0: the context is the limit */
    size_t read_timeout_s, idle_timeout_s, drain_timeout_s;
    void (*log)(const char *line); /* called on any thread; or NULL */
    bool log_requests;             /* all of them, and not only those that went wrong */
    bool log_as_json;
    size_t response_store_bytes;
    toolbox tools;             /* of the page's chat */
    const named_model *models; /* with none, a server on loopback loads any downloaded model that is asked for */
    size_t model_count;
    model_opener opener;
    gesso_model_options model_settings; /* those that the opener uses, for predicting what would fit */
    char *const *job_command;           /* starts a job's child process; see workbench/jobs/runner.h */
} server_options;

server_options server_default_options(void);
/* Whether a listener on `host` could be reached from this machine alone. */
gesso_status server_host_is_loopback(const char *host, bool *loopback, gesso_error *err);

gesso_status server_start(const server_options *options, server **out, gesso_error *err);
/* Such as http://127.0.0.1:8080. */
const char *server_url(const server *s);
/* Loads the options' models, as many as fit together, and begins to take requests. Called once. */
gesso_status server_serve(server *s, gesso_error *err);
/* Call it every second. It unloads the models whose time is up, and fails once a model's device is lost, which only a
 * new process can mend. */
gesso_status server_tend(server *s, gesso_error *err);
/* Refuses new work, lets what is under way finish within the drain timeout, ends the rest with an error, and frees
 * the server. Accepts NULL. */
void server_stop(server *s);
