/* POST /infill: llama.cpp's route for fill-in-the-middle, which editors' plug-ins use. */
#include <stdlib.h>

#include "apps/server/protocols/openai.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"

static void read_request(generation *g) {
    refusal *r = &g->refusal;
    settings_read(g);
    settings_read_stops(g, "stop");
    const json_t *prefix = required(r, "input_prefix", field_string(r, g->body, "input_prefix"));
    const json_t *suffix = required(r, "input_suffix", field_string(r, g->body, "input_suffix"));
    const json_t *middle = field_string(r, g->body, "prompt"), *extra = field_array(r, g->body, "input_extra");
    gesso_file *files = NULL;
    size_t capacity = 0;
    if (!ARRAY_RESERVE(files, capacity, json_array_size(extra))) refuse_no_memory(r);
    for (size_t i = 0; files && i < json_array_size(extra); i++) {
        const json_t *file = json_array_get(extra, i),
                     *text = required(r, "input_extra[].text", field_string(r, file, "text"));
        files[i] = (gesso_file){json_text(file, "filename"), json_string_value(text)};
    }
    generation_submit_new(
        g, GESSO_PROMPT_OPTIONS(.text = json_string_value(prefix), .text_length = json_string_length(prefix),
                                .suffix = json_string_value(suffix), .suffix_length = json_string_length(suffix),
                                .middle = json_string_value(middle), .middle_length = json_string_length(middle),
                                .files = files, .file_count = json_array_size(extra)));
    free(files);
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
