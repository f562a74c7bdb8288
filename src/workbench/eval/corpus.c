#include "workbench/eval/corpus.h"

#include <stdlib.h>
#include <string.h>

#include "api/chat/chat_model.h"
#include "base/size.h"
#include "runtime/sample/random.h"
#include "runtime/sample/shuffle.h"
#include "workbench/data/example.h"

/* ---- Samples ---- */

/* A row with no text, such as a spreadsheet's that has only a remark, is dropped: it would score just separators. */
static gesso_status check_samples(data_file *c, gesso_error *err) {
    size_t kept = 0;
    for (size_t i = 0; i < c->count; i++) {
        json_t *text = NULL;
        TRY(example_read_text(c, i, &text, err));
        if (strspn(json_string_value(text), "\n") < json_string_length(text)) c->rows[kept++] = c->rows[i];
        json_decref(text);
    }
    c->count = kept;
    return c->count ? GESSO_OK : error_set(err, GESSO_INVALID, "%s holds no text", c->name);
}

gesso_status corpus_open(const char *path, const data_options *options, data_file **out, gesso_error *err) {
    TRY(data_file_open(path, options, DATA_TEXT, out, err));
    const gesso_status status = check_samples(*out, err);
    if (status == GESSO_OK) return GESSO_OK;
    data_file_close(*out);
    *out = NULL;
    return status;
}

static gesso_status append_sample(data_file *c, size_t index, const tokenizer *t, token_list *out, gesso_error *err) {
    json_t *text = NULL;
    TRY(example_read_text(c, index, &text, err));
    const gesso_status status =
        tokenizer_encode_sequence(t, json_string_value(text), json_string_length(text), out, err);
    json_decref(text);
    return data_file_blame(c, index, status, err);
}

/* Tokenizing takes many times a text's memory, so of a plain text it takes only a start that has well over `wanted`
 * tokens. Those near the cut may differ from the whole text's, and lie beyond the ones that are used. */
static gesso_status encode_start(const data_file *c, const tokenizer *t, size_t wanted, token_list *out,
                                 gesso_error *err) {
    enum { MARGIN_TOKENS = 4096 };
    const size_t enough = size_min(wanted, SIZE_MAX / 8) + MARGIN_TOKENS, whole = c->text.length;
    for (size_t bytes = 4 * enough;; bytes *= 2) {
        const size_t length = bytes < whole ? utf8_valid_prefix(c->text.data, bytes) : whole;
        out->count = 0;
        TRY(data_file_blame(c, 0, tokenizer_encode_sequence(t, c->text.data, length, out, err), err));
        if (length == whole || out->count >= enough) return GESSO_OK;
    }
}

/* ---- Passages ---- */

static gesso_status end_passage(passages *p, size_t end, gesso_error *err) {
    if (!ARRAY_RESERVE(p->ends, p->capacity, p->count + 1)) return error_no_memory(err);
    p->ends[p->count++] = end;
    return GESSO_OK;
}

void passages_free(passages *p) {
    free(p->tokens.ids);
    free(p->ends);
    *p = (passages){0};
}

/* Cuts a stream into at most `most` rows of just `length` tokens, 2 or more. Each row is a sequence of its own, and so
 * starts with `bos` unless that is NO_TOKEN. */
static gesso_status passages_cut(const token_list *stream, int32_t bos, size_t length, size_t most, passages *out,
                                 gesso_error *err) {
    token_list *tokens = &out->tokens;
    for (size_t at = 0; at < stream->count && out->count < most;) {
        const bool needs_bos = bos != NO_TOKEN && stream->ids[at] != bos;
        const size_t taken = length - needs_bos;
        if (taken > stream->count - at) break;
        if (!ARRAY_RESERVE(tokens->ids, tokens->capacity, tokens->count + length)) return error_no_memory(err);
        if (needs_bos) tokens->ids[tokens->count++] = bos;
        memcpy(tokens->ids + tokens->count, stream->ids + at, taken * sizeof *tokens->ids);
        tokens->count += taken;
        at += taken;
        TRY(end_passage(out, tokens->count, err));
    }
    return GESSO_OK;
}

gesso_status corpus_rows(data_file *c, const tokenizer *t, size_t length, size_t most, uint32_t seed, passages *out,
                         gesso_error *err) {
    size_t *order = calloc(c->count, sizeof *order);
    if (!order) return error_no_memory(err);
    shuffle(c->count, seed, order);
    if (!most) most = SIZE_MAX;
    token_list stream = {0};
    gesso_status status = GESSO_OK;
    size_t wanted = 0;
    if (!size_mul(length, most, &wanted)) wanted = SIZE_MAX;
    if (c->options.format == DATA_TEXT)
        status = encode_start(c, t, wanted, &stream, err);
    else
        for (size_t i = 0; status == GESSO_OK && i < c->count && stream.count < wanted; i++)
            status = append_sample(c, order[i], t, &stream, err);
    if (status == GESSO_OK) status = passages_cut(&stream, tokenizer_bos(t), length, most, out, err);
    if (status == GESSO_OK && !out->count)
        status =
            error_set(err, GESSO_INVALID, "%s has %zu tokens, too few for one row of %zu; lower the sequence length",
                      c->name, stream.count, length);
    free(stream.ids);
    free(order);
    return status;
}

gesso_status corpus_openings(data_file *c, const gesso_model *model, size_t length, size_t most, passages *out,
                             gesso_error *err) {
    const tokenizer *t = model->tokenizer;
    if (c->options.format == DATA_TEXT) return corpus_rows(c, t, length, most, 0, out, err);
    for (size_t i = 0; i < c->count && (!most || out->count < most); i++) {
        const size_t start = out->tokens.count;
        TRY(append_sample(c, i, t, &out->tokens, err));
        out->tokens.count = size_min(out->tokens.count, start + length);
        if (out->tokens.count > start) TRY(end_passage(out, out->tokens.count, err));
    }
    return out->count ? GESSO_OK : error_set(err, GESSO_INVALID, "%s holds no text", c->name);
}

void corpus_random(uint64_t seed, size_t vocabulary, size_t count, int32_t *ids) {
    random_integers(random_seed(seed), vocabulary, count, ids);
}
