/* POST /api/pull: starts a download from the Hub, and reports on it. The download goes on if the client leaves. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "apps/server/client_watch.h"
#include "apps/server/models/survey.h"
#include "apps/server/ollama/ollama.h"
#include "apps/server/workbench/workbench.h"
#include "base/text.h"
#include "workbench/catalog/catalog.h"
#include "workbench/hub/tags.h"

enum { REPORT_MS = 200 };

typedef struct {
    exchange *exchange;
    char repo[NAME_MAX + 1];
    bool done, ended; /* the download; the stream */
    buffer out;
} pull;

/* A repository may download without a fault, and leave nothing to serve. */
static void check_result(pull *p) {
    local_model found;
    json_t *row = NULL;
    gesso_error err;
    if (catalog_find_downloaded(p->repo, &found, &err) != GESSO_OK)
        refuse(&p->exchange->refusal, MHD_HTTP_BAD_REQUEST,
               "%s has no config.json with safetensors weights, and no GGUF", p->repo);
    else if (catalog_describe(found.folder, &row, &err) != GESSO_OK)
        refuse_error(&p->exchange->refusal, &err);
    else if (!json_is_true(json_member(row, "supported")))
        refuse(&p->exchange->refusal, MHD_HTTP_BAD_REQUEST, "%s is downloaded, but cannot be served: %s", p->repo,
               json_text(row, "unsupported_reason"));
    json_decref(row);
}

/* Waits a moment, and gives the next report. A refusal of the exchange takes its place. */
static json_t *next_report(pull *p) {
    exchange *x = p->exchange;
    if (p->done) return json_pack("{ss}", "status", "success");
    poll(&(struct pollfd){.fd = x->socket, .events = POLLRDHUP}, 1, REPORT_MS);
    client_watch client = client_watch_of(x);
    if (!client_is_waiting(&client, 0, 1)) client_refuse(&client, &x->refusal, NULL);

    json_t *downloads = hub_downloads_json(x->server->downloads), *latest = NULL, *row;
    if (!downloads) refuse_no_memory(&x->refusal);
    for (size_t i = 0; (row = json_array_get(downloads, i)); i++)
        if (string_is(json_member(row, "repoId"), p->repo)) latest = row;
    if (json_member(latest, "error")) refuse(&x->refusal, MHD_HTTP_BAD_REQUEST, "%s", json_text(latest, "error"));
    if ((p->done = !string_is(json_member(latest, "state"), "active"))) check_result(p);
    json_t *report =
        json_pack("{ss+ so sI sI}", "status", "pulling ", p->repo, "digest", ollama_digest_json("sha256:", p->repo),
                  "total", json_number(latest, "totalBytes"), "completed", json_number(latest, "receivedBytes"));
    json_decref(downloads);
    return report;
}

static bool refill(void *context) {
    pull *p = context;
    const refusal *r = &p->exchange->refusal;
    if (p->ended) return true;
    p->ended = p->done;
    json_t *report = next_report(p);
    if (r->status) {
        json_decref(report);
        report = refusal_json(r, DIALECT_API);
        p->ended = true;
    }
    append_json_line(&p->out, report);
    return true;
}

static void release(void *context) {
    pull *p = context;
    buffer_free(&p->out);
    free(p);
}

/* A name with no owner is of Ollama's own registry. */
static void start(pull *p, const char *name) {
    exchange *x = p->exchange;
    name = hub_skip_host(name);
    const size_t length = strlen(name) - (text_ends_with(name, ":latest") ? strlen(":latest") : 0);
    snprintf(p->repo, sizeof p->repo, "%.*s", (int)length, name);
    gesso_error err;
    if (strchr(p->repo, '/')) {
        const gesso_status status = hub_downloads_start(x->server->downloads, p->repo, NULL, &err);
        if (status != GESSO_OK && status != GESSO_BUSY) refuse_outcome(x, &err, MHD_HTTP_NOT_FOUND);
        return;
    }
    model_survey found;
    p->done = survey_named(&x->server->models, name, x->sees_downloads, &found, &err) == GESSO_OK;
    survey_free(&found);
    if (!p->done)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND,
               "gesso pulls from the Hugging Face Hub, so give \"%.100s\" by its id there, as in Qwen/Qwen3-0.6B",
               name);
}

void route_ollama_pull(exchange *x) {
    const bool streamed = field_flag(&x->refusal, x->body, "stream", true);
    const char *name = ollama_read_name(x);
    pull *p = name ? calloc(1, sizeof *p) : NULL;
    if (!p) {
        refuse_no_memory(&x->refusal);
        return;
    }
    p->exchange = x;
    start(p, name);
    if (streamed && !x->refusal.status) {
        append_json_line(&p->out, json_pack("{ss}", "status", "pulling manifest"));
        answer_events(x, (event_stream){refill, release, p, .out = &p->out, .json_lines = true});
        return;
    }
    while (!p->done && !x->refusal.status) json_decref(next_report(p));
    answer_unless_refused(x, x->refusal.status ? NULL : next_report(p));
    release(p);
}
