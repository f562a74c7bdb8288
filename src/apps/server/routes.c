#include "apps/server/routes.h"

#include <stdio.h>
#include <string.h>

#include "apps/server/ollama/ollama.h"
#include "apps/server/workbench/workbench.h"
#include "base/size.h"
#include "base/text.h"

static const route routes[] = {
    {"POST", "/v1/chat/completions", INFERENCE, .handle = route_chat_completions},
    {"POST", "/v1/completions", INFERENCE, .handle = route_completions},
    {"POST", "/v1/embeddings", INFERENCE, .handle = route_embeddings, .task = TASK_EMBED},
    {"POST", "/v1/rerank", INFERENCE, .handle = route_rerank, .task = TASK_RERANK},
    {"POST", "/v1/responses", INFERENCE, .handle = route_responses},
    {"POST", "/v1/responses/input_tokens", INFERENCE, .handle = route_input_tokens},
    {"POST", "/v1/responses/compact", INFERENCE, .handle = route_compact},
    {"GET", "/v1/responses/*", INFERENCE, .handle = route_get_response, .model = MODEL_UNUSED},
    {"DELETE", "/v1/responses/*", INFERENCE, .handle = route_delete_response, .model = MODEL_UNUSED},
    {"POST", "/v1/messages", INFERENCE, .handle = route_messages, .dialect = DIALECT_ANTHROPIC},
    {"POST", "/v1/messages/count_tokens", INFERENCE, .handle = route_count_tokens, .dialect = DIALECT_ANTHROPIC},
    {"POST", "/v1/infill", INFERENCE, .handle = route_infill},
    {"POST", "/v1/tokenize", INFERENCE, .handle = route_tokenize, .any_model = true},
    {"POST", "/v1/detokenize", INFERENCE, .handle = route_detokenize, .any_model = true},
    {"POST", "/v1/apply-template", INFERENCE, .handle = route_apply_template},
    {"POST", "/v1/systemone", INFERENCE, .handle = route_decide, .dialect = DIALECT_TYPESAFE, .model = MODEL_OPTIONAL,
     .task = TASK_DECIDE},
    {"POST", "/v1/decisions", INFERENCE, .handle = route_decisions, .task = TASK_DECIDE},
    {"GET", "/v1/models", INFERENCE, .handle = route_models, .model = MODEL_BY_HAND},
    {"GET", "/v1/models/*", INFERENCE, .handle = route_model, .model = MODEL_BY_HAND},
    {"GET", "/v1/adapters", INFERENCE, .handle = route_adapters, .model = MODEL_BY_HAND},
    {"GET", "/v1/adapters/available", ADMIN, .handle = route_available_adapters, .model = MODEL_BY_HAND},
    {"POST", "/v1/adapters", ADMIN, .handle = route_mount_adapter, .exempt = true, .any_model = true},
    {"DELETE", "/v1/adapters/*", ADMIN, .handle = route_unmount_adapter, .model = MODEL_BY_HAND},
    {"GET", "/health", OPEN, .handle = route_health, .model = MODEL_UNUSED},
    {"GET", "/ready", OPEN, .handle = route_ready, .model = MODEL_UNUSED},
    {"GET", "/openapi.json", OPEN, .handle = route_openapi, .model = MODEL_UNUSED},
    {"GET", "/stats", INFERENCE, .handle = route_stats, .model = MODEL_BY_HAND},
    {"GET", "/metrics", INFERENCE, .handle = route_metrics, .model = MODEL_UNUSED},

    {"POST", "/api/chat", INFERENCE, .handle = route_ollama_chat, .model = MODEL_BY_HAND},
    {"POST", "/api/generate", INFERENCE, .handle = route_ollama_generate, .model = MODEL_BY_HAND},
    {"POST", "/api/embed", INFERENCE, .handle = route_ollama_embed, .task = TASK_EMBED},
    {"POST", "/api/embeddings", INFERENCE, .handle = route_ollama_embeddings, .task = TASK_EMBED},
    {"GET", "/api/tags", INFERENCE, .handle = route_ollama_tags, .model = MODEL_BY_HAND},
    {"POST", "/api/show", INFERENCE, .handle = route_ollama_show, .model = MODEL_BY_HAND},
    {"GET", "/api/ps", INFERENCE, .handle = route_ollama_ps, .model = MODEL_BY_HAND},
    {"GET", "/api/version", INFERENCE, .handle = route_ollama_version, .model = MODEL_UNUSED},
    {"POST", "/api/pull", ADMIN, .handle = route_ollama_pull, .model = MODEL_BY_HAND},

    {"GET", "/", OPEN, .handle = route_page, .model = MODEL_UNUSED},
    {"GET", "/web/*", OPEN, .handle = route_page, .model = MODEL_UNUSED},
    {"GET", "/api/assistant", INFERENCE, .handle = route_assistant, .model = MODEL_OPTIONAL, .any_model = true},
    {"POST", "/api/sessions/send", ADMIN, .handle = route_send, .model = MODEL_BY_HAND},
    {"POST", "/api/sessions/stop", ADMIN, .handle = route_stop, .model = MODEL_UNUSED},
    {"POST", "/api/sessions/approve", ADMIN, .handle = route_approve, .model = MODEL_UNUSED},
    {"GET", "/api/sessions", ADMIN, .handle = route_sessions, .model = MODEL_UNUSED},
    {"GET", "/api/sessions/get", ADMIN, .handle = route_session, .model = MODEL_UNUSED},
    {"GET", "/api/sessions/search", ADMIN, .handle = route_search_sessions, .model = MODEL_UNUSED},
    {"GET", "/api/sessions/export", ADMIN, .handle = route_export_session, .model = MODEL_UNUSED},
    {"POST", "/api/sessions/import", ADMIN, .handle = route_import_session, .model = MODEL_UNUSED},
    {"POST", "/api/sessions/attach", ADMIN, .handle = route_attach, .model = MODEL_UNUSED},
    {"POST", "/api/sessions/configure", ADMIN, .handle = route_configure_session, .model = MODEL_UNUSED},
    {"POST", "/api/sessions/version", ADMIN, .handle = route_show_version, .model = MODEL_UNUSED},
    {"POST", "/api/sessions/rename", ADMIN, .handle = route_rename_session, .model = MODEL_UNUSED},
    {"POST", "/api/sessions/delete", ADMIN, .handle = route_delete_session, .model = MODEL_UNUSED},
    {"GET", "/api/settings/tool-approvals", ADMIN, .handle = route_approvals, .model = MODEL_UNUSED},
    {"DELETE", "/api/settings/tool-approvals", ADMIN, .handle = route_approvals, .model = MODEL_UNUSED},

    {"GET", "/library", ADMIN, .handle = route_library, .model = MODEL_UNUSED},
    {"GET", "/fit", ADMIN, .handle = route_fit, .model = MODEL_UNUSED},
    {"GET", "/downloads", ADMIN, .handle = route_downloads, .model = MODEL_UNUSED},
    {"GET", "/api/hub/local", ADMIN, .handle = route_local_models, .model = MODEL_UNUSED},
    {"GET", "/api/hub/search", ADMIN, .handle = route_search, .model = MODEL_UNUSED},
    {"POST", "/api/hub/download", ADMIN, .handle = route_download, .model = MODEL_UNUSED},
    {"POST", "/api/hub/serve", ADMIN, .handle = route_serve, .model = MODEL_UNUSED, .exempt = true},
    {"POST", "/api/hub/remove", ADMIN, .handle = route_remove_model, .model = MODEL_UNUSED},
    {"GET", "/api/gc/plan", ADMIN, .handle = route_gc_plan, .model = MODEL_UNUSED},
    {"POST", "/api/gc/execute", ADMIN, .handle = route_gc_execute, .model = MODEL_UNUSED},
    {"GET", "/api/settings/hf-token", ADMIN, .handle = route_has_token, .model = MODEL_UNUSED},
    {"POST", "/api/settings/hf-token", ADMIN, .handle = route_save_token, .model = MODEL_UNUSED},
    {"POST", "/api/quantize/inspect", ADMIN, .handle = route_inspect_model, .model = MODEL_UNUSED},
    {"POST", "/api/quantize/submit", ADMIN, .handle = route_submit, .model = MODEL_UNUSED},
    {"POST", "/api/quantize/push", ADMIN, .handle = route_push, .model = MODEL_UNUSED},
    {"POST", "/api/finetune/inspect-dataset", ADMIN, .handle = route_inspect_dataset, .model = MODEL_UNUSED},
    {"POST", "/api/finetune/upload", ADMIN, .handle = route_upload_dataset, .model = MODEL_UNUSED},
    {"GET", "/api/finetune/options", ADMIN, .handle = route_finetune_options, .model = MODEL_UNUSED},
    {"POST", "/api/finetune/submit", ADMIN, .handle = route_submit, .model = MODEL_UNUSED},
    {"POST", "/api/finetune/merge", ADMIN, .handle = route_merge_adapters, .model = MODEL_UNUSED},
    {"POST", "/api/finetune/push", ADMIN, .handle = route_push, .model = MODEL_UNUSED},
    {"GET", "/api/dataset/templates", ADMIN, .handle = route_dataset_templates, .model = MODEL_UNUSED},
    {"POST", "/api/dataset/submit", ADMIN, .handle = route_submit, .model = MODEL_UNUSED},
    {"POST", "/api/dataset/push", ADMIN, .handle = route_push, .model = MODEL_UNUSED},
    {"GET", "/api/jobs", ADMIN, .handle = route_jobs, .model = MODEL_UNUSED},
    {"GET", "/api/jobs/{id}", ADMIN, .handle = route_job, .model = MODEL_UNUSED},
    {"GET", "/api/jobs/{id}/stream", ADMIN, .handle = route_job_stream, .model = MODEL_UNUSED},
    {"POST", "/api/jobs/{id}/cancel", ADMIN, .handle = route_cancel_job, .model = MODEL_UNUSED},
    {"POST", "/api/jobs/{id}/resume", ADMIN, .handle = route_resume_job, .model = MODEL_UNUSED},

    {"GET", "/api/memory/status", ADMIN, .handle = route_wiki_view, .model = MODEL_UNUSED},
    {"GET", "/api/memory/list", ADMIN, .handle = route_wiki_view, .model = MODEL_UNUSED},
    {"GET", "/api/memory/search", ADMIN, .handle = route_wiki_view, .model = MODEL_UNUSED},
    {"GET", "/api/memory/article", ADMIN, .handle = route_wiki_view, .model = MODEL_UNUSED},
    {"GET", "/api/memory/links", ADMIN, .handle = route_wiki_view, .model = MODEL_UNUSED},
    {"GET", "/api/memory/history", ADMIN, .handle = route_wiki_view, .model = MODEL_UNUSED},
    {"GET", "/api/memory/diff", ADMIN, .handle = route_wiki_view, .model = MODEL_UNUSED},
    {"POST", "/api/memory/init", ADMIN, .handle = route_wiki_init, .model = MODEL_UNUSED},
    {"GET", "/v1/memory/synthesize", ADMIN, .handle = route_synthesize, .model = MODEL_UNUSED},
    {"POST", "/v1/memory/synthesize", ADMIN, .handle = route_synthesize, .model = MODEL_UNUSED, .needs_no_body = true},
};

const route *route_at(size_t index) { return index < COUNT(routes) ? &routes[index] : NULL; }

/* What follows the route's own part of the path, or NULL if they do not match. */
static const char *match(const char *pattern, const char *path) {
    static const char placeholder[] = "{id}";
    const size_t length = strcspn(pattern, "*{");
    if (strncmp(pattern, path, length) != 0) return NULL;
    const char *tail = path + length;
    if (!pattern[length]) return !*tail || !strcmp(tail, "/") ? tail : NULL;
    if (pattern[length] == '*') return *tail ? tail : NULL;
    const size_t id_length = strcspn(tail, "/");
    return id_length && match(pattern + length + strlen(placeholder), tail + id_length) ? tail : NULL;
}

void route_find(exchange *x, const char *method, const char *path) {
    if (strcmp(method, "HEAD") == 0) method = "GET"; /* libmicrohttpd leaves the body out */
    if (exchange_header(x, "anthropic-version")) x->dialect = DIALECT_ANTHROPIC;
    if (exchange_header(x, "x-typesafe-sdk")) x->dialect = DIALECT_TYPESAFE;
    if (strncmp(path, "/api/", strlen("/api/")) == 0) x->dialect = DIALECT_API;
    for (const route *r = routes; r < routes + COUNT(routes); r++) {
        const char *tail = match(r->path, path);
        /* Clients differ on whether a base URL holds the version. */
        if (!tail && r->level == INFERENCE && text_starts_with(r->path, "/v1/"))
            tail = match(r->path + strlen("/v1"), path);
        if (!tail) continue;
        const size_t used = strlen(x->allowed_methods);
        snprintf(x->allowed_methods + used, sizeof x->allowed_methods - used, "%s%s", used ? ", " : "", r->method);
        if (r->dialect != DIALECT_OPENAI) x->dialect = r->dialect;
        if (strcmp(r->method, method) != 0) continue;
        x->route = r;
        x->tail = tail;
        snprintf(x->id, sizeof x->id, "%.*s", (int)strcspn(tail, "/"), tail);
    }
}
