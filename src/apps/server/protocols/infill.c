/* POST /infill: llama.cpp's route for fill-in-the-middle, which editors' plug-ins use. */
#include "apps/server/protocols/infill.h"

#include <stdlib.h>
#include <string.h>

#include "apps/server/protocols/openai.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"

void infill_add_stops(generation *g) {
    const size_t count = g->options.stop_id_count;
    if (g->options.ignore_eos || g->refusal.status) return;
    int32_t *ids = calloc(count + INFILL_ENDS_MAX, sizeof *ids);
    if (!ids) {
        refuse_no_memory(&g->refusal);
        return;
    }
    if (count) memcpy(ids, g->options.stop_ids, count * sizeof *ids);
    free(g->stop_ids);
    g->options.stop_ids = g->stop_ids = ids;
    g->options.stop_id_count += infill_ends(g->server->served.model, ids + count);
}

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    settings_read(g);
    settings_read_stops(g, "stop");
    infill_add_stops(g);
    const infill parts = {required(r, "input_prefix", field_string(r, g->body, "input_prefix")),
                          required(r, "input_suffix", field_string(r, g->body, "input_suffix")),
                          field_string(r, g->body, "prompt"), field_array(r, g->body, "input_extra")};
    for (size_t i = 0; i < json_array_size(parts.files); i++)
        required(r, "input_extra[].text", field_string(r, json_array_get(parts.files, i), "text"));
    prompt p = generation_new_prompt(g);
    gesso_error err;
    if (!r->status && prompt_from_infill(g->server->served.model, &parts, &p, &err) != GESSO_OK)
        generation_refuse_prompt(g, &p, &err);
    generation_submit(g, &p);
    prompt_free(&p);
}

/* Takes the reference. */
static json_t *ending_json(generation *g, json_t *content) {
    const gesso_end *end = &g->choices->end;
    const char *why = end->finish == GESSO_FINISH_LENGTH ? "limit" : end->stop_string ? "word" : "eos";
    json_t *timings = json_pack("{so so sf so sf}", "cache_n", count_json(end->cached_tokens), "prompt_n",
                                count_json(end->prompt_tokens - end->cached_tokens), "prompt_ms", end->prefill_ms,
                                "predicted_n", count_json(end->generated_tokens), "predicted_ms", end->decode_ms);
    return json_pack("{so sb ss ss so sb so so so so}", "content", content, "stop", true, "stop_type", why,
                     "stopping_word", end->stop_string ? end->stop_string : "", "model", generation_model_json(g),
                     "truncated", false, "tokens_predicted", count_json(end->generated_tokens), "tokens_evaluated",
                     count_json(end->prompt_tokens), "tokens_cached", count_json(end->cached_tokens), "timings",
                     timings);
}

/* A raw reply is not split, so it has one part at most. */
static json_t *whole(generation *g) {
    return ending_json(g, g->choices->part_count ? buffer_json(&g->choices->parts->text) : json_string(""));
}

static void extend_part(generation *g, const choice *c, const part *p, json_t *text) {
    (void)c;
    (void)p;
    generation_send(g, NULL, json_pack("{so sb}", "content", text, "stop", false));
}

static void draft(generation *g, json_t *canvas) {
    generation_send(g, NULL, json_pack("{ss sb so}", "content", "", "stop", false, "draft", canvas));
}

static void finish(generation *g) { generation_send(g, NULL, ending_json(g, json_string(""))); }

void route_infill(exchange *x) {
    static const protocol infilling = {.read = read_request,
                                       .whole = whole,
                                       .extend_part = extend_part,
                                       .draft = draft,
                                       .finish = finish,
                                       .fail = openai_fail};
    generation_run(x, &infilling);
}
