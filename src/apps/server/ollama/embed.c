/* POST /api/embed, and the older /api/embeddings. An empty input only loads the model. */
#include <math.h>

#include "apps/server/ollama/ollama.h"
#include "apps/server/protocols/embeddings.h"
#include "apps/server/routes.h"
#include "base/clock.h"

/* NULL if the input is empty, or the request is refused. */
static gesso_embeddings *embed(exchange *x, const char *field) {
    ollama_keep_alive(x, ollama_read_keep_alive(x));
    const json_t *input = json_member(x->body, field);
    if (!input || string_is(input, "") || (json_is_array(input) && !json_array_size(input))) return NULL;
    if (json_is_integer(json_member(x->body, "dimensions")) && !json_number(x->body, "dimensions"))
        json_object_del(x->body, "dimensions");                                                /* 0 is all of them */
    if (!json_member(x->body, "truncate")) put(&x->refusal, x->body, "truncate", json_true()); /* Ollama's default */
    return embeddings_compute(x, field);
}

static void answer_reply(exchange *x, buffer *reply) {
    if (x->refusal.status)
        buffer_free(reply);
    else
        answer_text(x, MHD_HTTP_OK, "application/json", reply);
}

/* Ollama's newer route always does this, whatever the checkpoint says. */
static void scale_to_unit_length(float *vector, size_t dimensions) {
    double squares = 0;
    for (size_t i = 0; i < dimensions; i++) squares += (double)vector[i] * vector[i];
    for (size_t i = 0; squares > 0 && i < dimensions; i++) vector[i] = (float)(vector[i] / sqrt(squares));
}

void route_ollama_embed(exchange *x) {
    gesso_embeddings *e = embed(x, "input");
    buffer reply = {0};
    buffer_append_string(&reply, "{\"model\":");
    append_json(&reply, text_json(x->served->name));
    buffer_append_string(&reply, ",\"embeddings\":[");
    for (size_t i = 0; e && i < e->count; i++) {
        if (i) buffer_append_byte(&reply, ',');
        float *vector = (float *)e->vectors + i * e->dimensions;
        scale_to_unit_length(vector, e->dimensions);
        embedding_append_array(vector, e->dimensions, &reply);
    }
    buffer_printf(&reply, "],\"total_duration\":%.0f,\"load_duration\":%.0f,\"prompt_eval_count\":%zu}",
                  (clock_ms() - x->started_ms) * 1e6, x->load_ms * 1e6, e ? e->tokens : 0);
    gesso_free(e);
    answer_reply(x, &reply);
}

void route_ollama_embeddings(exchange *x) {
    gesso_embeddings *e = field_string(&x->refusal, x->body, "prompt") ? embed(x, "prompt") : NULL;
    buffer reply = {0};
    buffer_append_string(&reply, "{\"embedding\":");
    if (e)
        embedding_append_array(e->vectors, e->dimensions, &reply);
    else
        buffer_append_string(&reply, "[]");
    buffer_append_byte(&reply, '}');
    gesso_free(e);
    answer_reply(x, &reply);
}
