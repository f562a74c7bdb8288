/* The table of routes. A new route is a function, a row, and an entry in openapi.json. */
#pragma once

#include "apps/server/exchange.h"

/* What a route has to do with models. The first two wait for the model that the request names, and hold it until their
 * handler returns, or their stream ends. */
typedef enum {
    MODEL_NEEDED,   /* refused if there is none */
    MODEL_OPTIONAL, /* the exchange's `served` may be NULL */
    MODEL_BY_HAND,  /* the handler takes a survey or a hold itself */
    MODEL_UNUSED,   /* answers even while the first models load */
} model_use;

/* Who may use a route. Each level includes those below it. */
typedef enum {
    ADMIN,     /* reaches the host's files, or changes the server for everyone */
    INFERENCE, /* asks a model, or reads the server's counts */
    OPEN,      /* the probes and the fixed files: needs no key, and answers in every phase */
} access_level;

struct route {
    const char *method;
    const char *path; /* a closing "*" matches any rest, and "{id}" one part between slashes */
    access_level level;
    void (*handle)(exchange *x);
    dialect dialect;
    model_use model;
    model_task task; /* chooses the model for a request that names none that is known */
    bool any_model;  /* a model that cannot do the task will do too */
    bool exempt;     /* it loads a model or an adapter within the memory budget, so only its body is request memory */
    bool needs_no_body; /* though it is a POST; no route under /api needs one */
};

/* NULL past the table's end. */
const route *route_at(size_t index);
/* Sets the exchange's route, tail, dialect and allowed methods. The route stays NULL if there is none. */
void route_find(exchange *x, const char *method, const char *path);

/* Embeds a member of the body as /v1/embeddings does its `input`. NULL if the request is refused; else gesso_free it.
 */
gesso_embeddings *embeddings_compute(exchange *x, const char *field);

void route_chat_completions(exchange *x);
void route_completions(exchange *x);
void route_embeddings(exchange *x);
void route_rerank(exchange *x);
void route_decide(exchange *x);
void route_decisions(exchange *x);
void route_responses(exchange *x);
void route_get_response(exchange *x);
void route_delete_response(exchange *x);
void route_input_tokens(exchange *x);
void route_compact(exchange *x);
void route_messages(exchange *x);
void route_count_tokens(exchange *x);
void route_infill(exchange *x);
void route_tokenize(exchange *x);
void route_detokenize(exchange *x);
void route_apply_template(exchange *x);
void route_models(exchange *x);
void route_model(exchange *x);
void route_adapters(exchange *x);
void route_available_adapters(exchange *x);
void route_mount_adapter(exchange *x);
void route_unmount_adapter(exchange *x);
void route_health(exchange *x);
void route_ready(exchange *x);
void route_openapi(exchange *x);
void route_stats(exchange *x);
void route_metrics(exchange *x);

/* The page and its saved chats, which docs/workbench.md describes. */
void route_page(exchange *x);
void route_assistant(exchange *x);
void route_send(exchange *x);
void route_stop(exchange *x);
void route_approve(exchange *x);
void route_sessions(exchange *x);
void route_session(exchange *x);
void route_search_sessions(exchange *x);
void route_export_session(exchange *x);
void route_import_session(exchange *x);
void route_configure_session(exchange *x);
void route_show_version(exchange *x);
void route_attach(exchange *x);
void route_rename_session(exchange *x);
void route_delete_session(exchange *x);
void route_approvals(exchange *x);
