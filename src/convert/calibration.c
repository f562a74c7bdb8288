#include "convert/calibration.h"

#include <stdlib.h>

enum { USUAL_ROWS = 2 };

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

static gesso_status read_file(const char *path, const tokenizer *t, size_t most, passages *out, gesso_error *err) {
    corpus *c = NULL;
    TRY(corpus_open(path, &c, err));
    const gesso_status status = corpus_rows(c, t, CALIBRATION_TOKENS, most, 0, out, err);
    corpus_close(c);
    return status;
}

static gesso_status read_built_in(const tokenizer *t, size_t most, passages *out, gesso_error *err) {
    token_list stream = {0};
    gesso_status status = tokenizer_encode_sequence(t, built_in_text, sizeof built_in_text - 1, &stream, err);
    if (status == GESSO_OK) status = passages_cut(&stream, tokenizer_bos(t), CALIBRATION_TOKENS, most, out, err);
    free(stream.ids);
    return status;
}

gesso_status calibration_read(const convert_options *o, token_list *rows, gesso_error *err) {
    const size_t most = o->calibration_rows ? o->calibration_rows : USUAL_ROWS;
    tokenizer *t = NULL;
    TRY(tokenizer_open(o->source, &t, err));
    passages found = {0};
    const gesso_status status =
        o->calibration ? read_file(o->calibration, t, most, &found, err) : read_built_in(t, most, &found, err);
    tokenizer_close(t);
    *rows = found.tokens;
    found.tokens = (token_list){0};
    passages_free(&found);
    TRY(status);
    return rows->count ? GESSO_OK
                       : error_set(err, GESSO_INVALID, "the calibration text is under %d tokens", CALIBRATION_TOKENS);
}
