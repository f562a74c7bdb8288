/* GET /api/tags, /api/ps and /api/version, and POST /api/show. None of them loads a model. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "apps/server/models/survey.h"
#include "apps/server/ollama/ollama.h"
#include "base/clock.h"

/* Clients decide from this what they may ask for, so it is that of the Ollama whose API these routes follow. */
static const char API_VERSION[] = "0.33.0";
static const double CENTURY_MS = 100 * 365 * 24 * 36e5; /* the API has no word for "never" */

void route_ollama_version(exchange *x) {
    answer_json(x, MHD_HTTP_OK, json_pack("{ss ss}", "version", API_VERSION, "gesso", gesso_version()));
}

/* `name` is the model's own, or an adapter's. */
static json_t *details_json(const model_status *m, const char *name) {
    const model_profile *p = &m->profile;
    const double count = (double)p->parameters;
    json_t *size = count < 1e9 ? json_sprintf("%.2fM", count / 1e6) : json_sprintf("%.1fB", count / 1e9);
    return json_pack("{so ss ss s[s] so so so so}", "parent_model", text_json(strcmp(name, m->name) ? m->name : ""),
                     "format", "safetensors", "family", p->family, "families", p->family, "parameter_size", size,
                     "quantization_level", p->bits ? json_sprintf("Q%zu", p->bits) : json_string(""), "context_length",
                     count_json(p->context), "embedding_length", count_json(p->hidden_size));
}

static json_t *row_json(const model_status *m, const char *name, uint64_t bytes) {
    char identity[PATH_MAX + 64];
    snprintf(identity, sizeof identity, "%s %" PRIu64 " %jd", name, m->profile.file_bytes,
             (intmax_t)m->profile.modified_at);
    return json_pack("{so so so sI so so}", "name", text_json(name), "model", text_json(name), "modified_at",
                     ollama_time_json((int64_t)m->profile.modified_at * 1000), "size", (json_int_t)bytes, "digest",
                     ollama_digest_json("", identity), "details", details_json(m, name));
}

void route_ollama_tags(exchange *x) {
    refusal *r = &x->refusal;
    model_survey offered;
    gesso_error err;
    if (survey_offered(&x->server->models, x->sees_downloads, &offered, &err) != GESSO_OK) refuse_error(r, &err);
    json_t *rows = json_array();
    for (const model_status *m = offered.models; m < offered.models + offered.count; m++) {
        push(r, rows, row_json(m, m->name, m->profile.file_bytes));
        for (size_t i = 0; i < m->adapters.count; i++)
            if (strcmp(m->adapters.names[i], m->name) != 0)
                push(r, rows, row_json(m, m->adapters.names[i], m->profile.file_bytes));
    }
    survey_free(&offered);
    answer_unless_refused(x, json_pack("{so}", "models", rows));
}

void route_ollama_ps(exchange *x) {
    refusal *r = &x->refusal;
    model_survey served;
    gesso_error err;
    if (survey_served(&x->server->models, &served, &err) != GESSO_OK) refuse_error(r, &err);
    json_t *rows = json_array();
    for (const model_status *m = served.models; m < served.models + served.count; m++) {
        if (!m->loaded) continue;
        json_t *row = row_json(m, m->name, status_bytes(m));
        put(r, row, "expires_at", ollama_time_json(clock_epoch_ms() + (int64_t)fmin(m->expires_in_ms, CENTURY_MS)));
        put(r, row, "size_vram", count_json(m->gpu_bytes));
        put(r, row, "context_length", count_json(m->profile.context));
        push(r, rows, row);
    }
    survey_free(&served);
    answer_unless_refused(x, json_pack("{so}", "models", rows));
}

static json_t *capabilities_json(const server *s, const model_status *m) {
    const model_opener *opener = &s->options.opener;
    gesso_model_options options;
    const bool generates = model_does(&m->profile, TASK_GENERATE);
    bool chats = false, thinks = false;
    if (generates && (opener->options(opener->context, m->folder, &options, NULL) != GESSO_OK ||
                      catalog_read_template(&options, &chats, &thinks, NULL) != GESSO_OK))
        return NULL;
    return json_pack("[s* s* s* s* s* s*]", generates ? "completion" : NULL, chats ? "tools" : NULL,
                     thinks ? "thinking" : NULL, m->profile.takes_images ? "vision" : NULL,
                     m->infills ? "insert" : NULL, model_does(&m->profile, TASK_EMBED) ? "embedding" : NULL);
}

/* In GGUF's names, where clients look for the context. */
static json_t *model_info_json(const model_profile *p) {
    return json_pack("{ss so s+o s+o}", "general.architecture", p->family, "general.parameter_count",
                     count_json(p->parameters), p->family, ".context_length", count_json(p->context), p->family,
                     ".embedding_length", count_json(p->hidden_size));
}

/* Clients pull a model that this does not find, so here an unknown name is an error. */
void route_ollama_show(exchange *x) {
    const char *name = ollama_read_name(x);
    if (!name) return;
    model_survey found;
    gesso_error err;
    if (survey_named(&x->server->models, name, x->sees_downloads, &found, &err) != GESSO_OK) {
        refuse_error(&x->refusal, &err);
    } else {
        const model_status *m = found.models;
        answer_json(x, MHD_HTTP_OK,
                    json_pack("{so so so so}", "modified_at", ollama_time_json((int64_t)m->profile.modified_at * 1000),
                              "details", details_json(m, m->name), "model_info", model_info_json(&m->profile),
                              "capabilities", capabilities_json(x->server, m)));
    }
    survey_free(&found);
}
