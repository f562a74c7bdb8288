#include "eval/corpus.h"

#include <stdlib.h>
#include <string.h>

#include "base/data_file.h"
#include "base/size.h"
#include "sample/shuffle.h"

struct corpus {
    const char *path;
    data_file *file;
    size_t count, capacity;
    data_place *places; /* [count]; NULL for a plain text */
    buffer text;        /* a plain text */
};

/* ---- Samples ---- */

static gesso_status index_samples(corpus *c, gesso_error *err) {
    for (;; c->count++) {
        if (!ARRAY_RESERVE(c->places, c->capacity, c->count + 1)) return error_no_memory(err);
        c->places[c->count] = data_file_tell(c->file);
        json_t *text = NULL;
        TRY(data_file_text_member(c->file, &text, err));
        if (!text) return GESSO_OK;
        json_decref(text);
    }
}

/* However it was saved, each line ends in one LF, and the text ends with its last line that is not empty. */
static gesso_status read_plain_text(corpus *c, gesso_error *err) {
    size_t filled = 0;
    for (data_line line;;) {
        TRY(data_file_line(c->file, &line, err));
        if (!line.text) break;
        buffer_append(&c->text, line.text, line.length);
        buffer_append_byte(&c->text, '\n');
        if (line.length) filled = c->text.length;
    }
    buffer_truncate(&c->text, filled);
    c->count = filled > 0;
    return c->text.failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status corpus_open(const char *path, corpus **out, gesso_error *err) {
    *out = NULL;
    corpus *c = calloc(1, sizeof *c);
    if (!c) return error_no_memory(err);
    c->path = path;
    gesso_status status = data_file_open(path, &c->file, err);
    if (status == GESSO_OK) status = path_is_jsonl(path) ? index_samples(c, err) : read_plain_text(c, err);
    if (status == GESSO_OK && !c->count) status = error_set(err, GESSO_INVALID, "%s holds no text", path);
    if (status == GESSO_OK)
        *out = c;
    else
        corpus_close(c);
    return status;
}

void corpus_close(corpus *c) {
    if (!c) return;
    data_file_close(c->file);
    free(c->places);
    buffer_free(&c->text);
    free(c);
}

static gesso_status append_sample(corpus *c, size_t index, const tokenizer *t, token_list *out, gesso_error *err) {
    if (!c->places) return tokenizer_encode_sequence(t, c->text.data, c->text.length, out, err);
    json_t *text = NULL;
    TRY(data_file_seek(c->file, c->places[index], err));
    TRY(data_file_text_member(c->file, &text, err));
    if (!text) return error_set(err, GESSO_IO, "%s changed while it was being read", c->path);
    const gesso_status status =
        tokenizer_encode_sequence(t, json_string_value(text), json_string_length(text), out, err);
    json_decref(text);
    return data_file_blame(c->file, status, err);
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

gesso_status passages_cut(const token_list *stream, int32_t bos, size_t length, size_t most, passages *out,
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

gesso_status corpus_rows(corpus *c, const tokenizer *t, size_t length, size_t most, uint32_t seed, passages *out,
                         gesso_error *err) {
    size_t *order = calloc(c->count, sizeof *order);
    if (!order) return error_no_memory(err);
    shuffle(c->count, seed, order);
    if (!most) most = SIZE_MAX;
    token_list stream = {0};
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < c->count && stream.count / length < most; i++)
        status = append_sample(c, order[i], t, &stream, err);
    if (status == GESSO_OK) status = passages_cut(&stream, tokenizer_bos(t), length, most, out, err);
    if (status == GESSO_OK && !out->count)
        status =
            error_set(err, GESSO_INVALID, "%s has %zu tokens, too few for one row of %zu; lower the sequence length",
                      c->path, stream.count, length);
    free(stream.ids);
    free(order);
    return status;
}

gesso_status corpus_openings(corpus *c, const tokenizer *t, size_t length, size_t most, passages *out,
                             gesso_error *err) {
    if (!c->places) return corpus_rows(c, t, length, most, 0, out, err);
    for (size_t i = 0; i < c->count && (!most || out->count < most); i++) {
        const size_t start = out->tokens.count;
        TRY(append_sample(c, i, t, &out->tokens, err));
        out->tokens.count = size_min(out->tokens.count, start + length);
        if (out->tokens.count > start) TRY(end_passage(out, out->tokens.count, err));
    }
    return out->count ? GESSO_OK : error_set(err, GESSO_INVALID, "%s holds no text", c->path);
}
