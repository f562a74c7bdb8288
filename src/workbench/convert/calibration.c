#include "workbench/convert/calibration.h"

#include "runtime/model/forward.h"

static const char built_in_text[] =
    "The ferry left at six, before the fog had lifted from the harbour. Most of the passengers slept, but a girl by "
    "the window counted the buoys and wrote each number in a notebook. When her father asked why, she said that "
    "somebody ought to know if one went missing.\n\n"
    "Water expands when it freezes because its molecules settle into an open lattice. Ice is therefore about 9% less "
    "dense than the liquid, and a lake freezes from the top down, which lets fish survive the winter beneath it.\n\n"
    "def median(values):\n"
    "    ordered = sorted(values)\n"
    "    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n"
    "        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n\n"
    "Question: A train covers 180 km in 2 hours and 15 minutes. What is its average speed?\n"
    "Answer: 2 hours and 15 minutes is 2.25 hours, and 180 / 2.25 = 80, so it travels at 80 km/h.\n\n"
    "Le marché ouvre tous les samedis matin, sur la place devant la mairie. Der Zug nach Hamburg hat heute zehn "
    "Minuten Verspätung. La biblioteca cierra a las ocho.\n\n"
    "{\"order\": 1042, \"items\": [{\"name\": \"kettle\", \"quantity\": 1}], \"paid\": true}\n\n"
    "To repot a plant, water it the day before, loosen the roots gently, and choose a pot only a little wider than the "
    "old one. Do not bury the stem deeper than it was. The committee met on Tuesday and agreed, after some argument, "
    "to repair the bridge rather than replace it, since the money for a new one would not arrive for three more "
    "years.\n";

gesso_status calibration_open(plan *p, gesso_error *err) {
    const convert_options *o = p->options;
    if (o->calibration) return corpus_open(o->calibration, &o->reading, &p->calibration, err);
    buffer text = {0};
    buffer_append_string(&text, built_in_text);
    return data_file_from_bytes("the calibration text", &text, &(data_options){.format = DATA_TEXT}, DATA_TEXT,
                                &p->calibration, err);
}

gesso_status calibration_read(const plan *p, size_t usual, passages *rows, gesso_error *err) {
    const size_t most = p->options->calibration_rows ? p->options->calibration_rows : usual;
    tokenizer *t = NULL;
    TRY(tokenizer_open(p->options->source, &t, err));
    const gesso_status status = corpus_rows(p->calibration, t, CALIBRATION_TOKENS, most, 0, rows, err);
    tokenizer_close(t);
    TRY(status);
    for (const int32_t *id = rows->tokens.ids; id < rows->tokens.ids + rows->tokens.count; id++)
        if ((size_t)*id >= p->m->vocabulary)
            return error_set(err, GESSO_INVALID, "the tokenizer's id %d is outside the model's vocabulary", *id);
    return GESSO_OK;
}

gesso_status calibration_run(const model *m, kv_cache *pages, const int32_t *row, float *logits, gesso_error *err) {
    kv_sequence held = {0};
    span s = {.tokens = row, .rows = CALIBRATION_TOKENS, .outputs = CALIBRATION_TOKENS, .sampling.divisor = 1};
    s.logits = logits;
    gesso_status status = kv_cache_prepare(pages, &held, 0, s.rows, err);
    kv_cache_attach(&held, &s);
    if (status == GESSO_OK) status = model_forward(m, &(batch){.spans = &s, .count = 1}, err);
    kv_cache_release(pages, &held);
    return status;
}
