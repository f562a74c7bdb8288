/* The pipeline of a tokenizer.json, whose stages are in tokenizer/:
 *
 *   text -> added tokens -> normalizer -> normalized added tokens -> pre-tokenizer -> model -> post-processor
 *
 * The model is BPE, WordPiece or Unigram. */
#include "text/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/file.h"
#include "base/gguf.h"
#include "base/model_folder.h"
#include "base/size.h"
#include "text/tokenizer/added.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/tokenizer_gguf.h"
#include "text/tokenizer/unigram.h"
#include "text/tokenizer/wordpiece.h"

struct tokenizer {
    json_t *tree; /* the stages borrow its strings */
    vocabulary vocabulary;
    added_set raw_added, normalized_added;
    normalizer normalizer;
    pre_tokenizer pre_tokenizer;
    /* One of these three is the model. */
    bpe *bpe;
    wordpiece wordpiece;
    unigram unigram;
    post_processor frames;

    json_t *added_ids;  /* by spelling */
    string_table bytes; /* of each token */
    bool *special;      /* [bytes.count] */
    size_t longest;     /* in bytes */
    bool drops_first_space;
    int32_t bos, eos, pad;
};

/* ---- Encoding ---- */

/* One call's working memory. */
typedef struct {
    const tokenizer *t;
    token_list *out;
    buffer normalized[2];
    splitting splitting;
    bpe_scratch bpe;
    buffer piece;
    unigram_lattice lattice;
} encoder;

gesso_status tokens_append(token_list *list, const int32_t *ids, size_t count, gesso_error *err) {
    size_t total = 0;
    if (!size_add(list->count, count, &total) || !ARRAY_RESERVE(list->ids, list->capacity, total))
        return error_no_memory(err);
    if (count) memcpy(list->ids + list->count, ids, count * sizeof *ids);
    list->count = total;
    return GESSO_OK;
}

static gesso_status encode_word(void *context, const char *word, size_t length, gesso_error *err) {
    encoder *e = context;
    if (length > LONGEST_WORD) return error_set(err, GESSO_INVALID, "the text is too long to tokenize");
    const tokenizer *t = e->t;
    const bool done = t->bpe              ? bpe_encode(t->bpe, word, length, &e->bpe, e->out)
                      : t->unigram.scores ? unigram_encode(&t->unigram, word, length, &e->lattice, e->out)
                                          : wordpiece_encode(&t->wordpiece, word, length, &e->piece, e->out);
    return done ? GESSO_OK : error_no_memory(err);
}

typedef gesso_status encoder_stage(encoder *e, const char *text, size_t length, bool first, gesso_error *err);

/* Takes the added tokens out of a text, and sends what lies between them on to the next stage. */
static gesso_status encode_around(encoder *e, added_search search, bool first, encoder_stage *next, gesso_error *err) {
    for (;;) {
        const added_segment segment = added_next(&search);
        if (segment.length) TRY(next(e, search.text + segment.start, segment.length, first && !segment.start, err));
        if (segment.id == NO_TOKEN) return GESSO_OK;
        TRY(tokens_append(e->out, &segment.id, 1, err));
    }
}

static gesso_status encode_normalized(encoder *e, const char *text, size_t length, bool first, gesso_error *err) {
    return splitting_run(&e->splitting, text, length, first, err);
}

static gesso_status encode_raw(encoder *e, const char *text, size_t length, bool first, gesso_error *err) {
    TRY(normalizer_apply(&e->t->normalizer, &text, &length, e->normalized, e->splitting.scratch, err));
    const added_search search = {.set = &e->t->normalized_added, .text = text, .length = length};
    return encode_around(e, search, first, encode_normalized, err);
}

static gesso_status encoder_start(encoder *e, const tokenizer *t, token_list *out, gesso_error *err) {
    *e = (encoder){
        .t = t, .out = out, .splitting = {.pre_tokenizer = &t->pre_tokenizer, .take_word = encode_word, .context = e}};
    e->splitting.scratch = pcre2_match_data_create(1, NULL);
    return e->splitting.scratch ? GESSO_OK : error_no_memory(err);
}

static void encoder_finish(encoder *e) {
    pcre2_match_data_free(e->splitting.scratch);
    splitting_free(&e->splitting);
    bpe_scratch_free(&e->bpe);
    buffer_free(&e->piece);
    free(e->lattice.nodes);
    buffer_free(&e->normalized[0]);
    buffer_free(&e->normalized[1]);
}

static gesso_status encode(const tokenizer *t, added_search search, bool add_special, token_list *out,
                           gesso_error *err) {
    const char *text = search.text;
    const size_t length = search.length;
    const size_t valid = utf8_valid_prefix(text, length);
    if (valid < length)
        return error_set(err, GESSO_INVALID, "the text is not valid UTF-8 at byte %zu (0x%02X)", valid,
                         (unsigned char)text[valid]);
    const size_t balance = account_balance(), capacity = out->capacity;
    encoder e;
    search.set = &t->raw_added;
    gesso_status status = encoder_start(&e, t, out, err);
    if (status == GESSO_OK && add_special)
        status = tokens_append(out, t->frames.single.before.ids, t->frames.single.before.count, err);
    if (status == GESSO_OK) status = encode_around(&e, search, true, encode_raw, err);
    if (status == GESSO_OK && add_special)
        status = tokens_append(out, t->frames.single.after.ids, t->frames.single.after.count, err);
    encoder_finish(&e);
    account_rewind(balance + (out->capacity - capacity) * sizeof *out->ids);
    return status;
}

gesso_status tokenizer_encode(const tokenizer *t, const char *text, size_t length, bool add_special, token_list *out,
                              gesso_error *err) {
    return encode(t, (added_search){.text = text, .length = length}, add_special, out, err);
}

gesso_status tokenizer_encode_sequence(const tokenizer *t, const char *text, size_t length, token_list *out,
                                       gesso_error *err) {
    const size_t start = out->count;
    if (t->bos != NO_TOKEN) TRY(tokens_append(out, &t->bos, 1, err));
    TRY(tokenizer_encode(t, text, length, true, out, err));
    size_t surplus = 0;
    while (start + 1 + surplus < out->count && out->ids[start + 1 + surplus] == t->bos) surplus++;
    out->count -= surplus;
    if (surplus) memmove(out->ids + start, out->ids + start + surplus, (out->count - start) * sizeof *out->ids);
    return GESSO_OK;
}

gesso_status tokenizer_encode_quoting(const tokenizer *t, const char *text, size_t length, const text_range *plain,
                                      size_t plain_count, token_list *out, gesso_error *err) {
    const added_search search = {.text = text, .length = length, .plain = plain, .plain_count = plain_count};
    return encode(t, search, false, out, err);
}

/* WordPiece and Unigram may make one token, or none, of a text of any length. */
size_t tokenizer_fewest_tokens(const tokenizer *t, size_t length) {
    return t->bpe ? length / size_max(t->longest, 1) : 0;
}

/* ---- Sequences for an encoder ---- */

size_t tokenizer_frame_length(const tokenizer *t, bool is_pair) {
    const sequence_frame *frame = is_pair ? &t->frames.pair : &t->frames.single;
    return frame->before.count + frame->between.count + frame->after.count;
}

gesso_status tokenizer_frame(const tokenizer *t, const token_list *first, const token_list *second, token_list *out,
                             size_t *second_segment, gesso_error *err) {
    if (second && t->frames.refuses_pairs)
        return error_set(err, GESSO_UNSUPPORTED, "the tokenizer's template for a pair of texts is not supported");
    const sequence_frame *frame = second ? &t->frames.pair : &t->frames.single;
    const token_list *parts[] = {&frame->before, first, &frame->between, second, &frame->after};
    *second_segment = frame->has_segments ? frame->before.count + first->count + frame->first_segment_tail : 0;
    out->count = 0;
    for (size_t i = 0; i < COUNT(parts); i++)
        if (parts[i]) TRY(tokens_append(out, parts[i]->ids, parts[i]->count, err));
    return GESSO_OK;
}

/* ---- Tokens ---- */

size_t tokenizer_size(const tokenizer *t) { return t->bytes.count; }

int32_t tokenizer_find(const tokenizer *t, const char *text) {
    int32_t id;
    return read_token_id(json_member(t->added_ids, text), &id) ? id
                                                               : vocabulary_find(&t->vocabulary, text, strlen(text));
}

const char *tokenizer_bytes(const tokenizer *t, int32_t id, size_t *length) {
    return string_table_get(&t->bytes, id, length);
}

bool tokenizer_is_special(const tokenizer *t, int32_t id) {
    return id >= 0 && (size_t)id < t->bytes.count && t->special[id];
}

int32_t tokenizer_bos(const tokenizer *t) { return t->bos; }

int32_t tokenizer_eos(const tokenizer *t) { return t->eos; }

int32_t tokenizer_pad(const tokenizer *t) { return t->pad; }

/* ---- Decoding ---- */

void detokenizer_push(detokenizer *d, int32_t id, buffer *out) {
    size_t length;
    const char *bytes = tokenizer_bytes(d->tokenizer, id, &length);
    if (!length) return;
    const bool dropped = !d->started && d->tokenizer->drops_first_space && bytes[0] == ' ';
    d->started = true;
    utf8_stream_push(&d->stream, bytes + dropped, length - dropped, out);
}

void detokenizer_flush(detokenizer *d, buffer *out) { utf8_stream_flush(&d->stream, out); }

gesso_status tokenizer_decode(const tokenizer *t, const int32_t *ids, size_t count, buffer *out, gesso_error *err) {
    detokenizer d = {.tokenizer = t};
    for (size_t i = 0; i < count; i++) {
        if (ids[i] < 0 || (size_t)ids[i] >= t->bytes.count)
            return error_set(err, GESSO_INVALID, "there is no token %d; ids run from 0 to %zu", ids[i],
                             t->bytes.count - 1);
        detokenizer_push(&d, ids[i], out);
    }
    detokenizer_flush(&d, out);
    return buffer_reserve(out, 0) ? GESSO_OK : error_no_memory(err);
}

/* ---- Opening ---- */

/* The oldest files name no type, and are told apart by their members. */
static const char *model_type(const json_t *model) {
    if (json_text_or_null(model, "type")) return json_text_or_null(model, "type");
    return json_member(model, "unk_id")                     ? "Unigram"
           : json_member(model, "max_input_chars_per_word") ? "WordPiece"
                                                            : "BPE";
}

static gesso_status read_model(tokenizer *t, const merge_list *merges, gesso_error *err) {
    const json_t *model = json_member(t->tree, "model");
    const char *type = model_type(model);
    TRY(vocabulary_index(&t->vocabulary, err));
    if (strcmp(type, "WordPiece") == 0) return wordpiece_read(model, &t->vocabulary, &t->wordpiece, err);
    if (strcmp(type, "Unigram") == 0) return unigram_read(model, &t->vocabulary, &t->unigram, err);
    if (strcmp(type, "BPE") != 0)
        return error_set(err, GESSO_UNSUPPORTED, "the model %.80s is not supported; BPE, WordPiece and Unigram are",
                         type);
    if (!t->vocabulary.spellings.count || !json_is_array(json_member(model, "merges")))
        return error_set(err, GESSO_INVALID, "there is no BPE model with a vocab and merges");
    return bpe_new(model, &t->vocabulary, merges, &t->bpe, err);
}

static gesso_status read_added_token(tokenizer *t, encoder *e, const json_t *given, token_list *special,
                                     gesso_error *err) {
    const char *text;
    size_t length;
    TRY(member_text(given, "content", &text, &length, err));
    if (!length) return GESSO_OK;
    added_token token = {.id = vocabulary_find(&t->vocabulary, text, length),
                         .single_word = member_flag(given, "single_word", false),
                         .lstrip = member_flag(given, "lstrip", false),
                         .rstrip = member_flag(given, "rstrip", false)};
    if (token.id == NO_TOKEN && !read_token_id(json_member(given, "id"), &token.id))
        return error_set(err, GESSO_INVALID, "the added token %.80s has no valid id", text);
    if (!string_table_set(&t->vocabulary.spellings, token.id, text, length) ||
        json_object_set_new(t->added_ids, text, json_integer(token.id)) != 0)
        return error_no_memory(err);

    token.special = member_flag(given, "special", false);
    if (token.special) TRY(tokens_append(special, &token.id, 1, err));
    if (!member_flag(given, "normalized", !token.special))
        return added_set_add(&t->raw_added, token, text, length, err);
    TRY(normalizer_apply(&t->normalizer, &text, &length, e->normalized, e->splitting.scratch, err));
    return length ? added_set_add(&t->normalized_added, token, text, length, err) : GESSO_OK;
}

static gesso_status read_added_tokens(tokenizer *t, gesso_error *err) {
    const json_t *tokens = json_member(t->tree, "added_tokens");
    token_list special = {0};
    encoder e;
    gesso_status status = encoder_start(&e, t, NULL, err);
    t->added_ids = json_object();
    for (size_t i = 0; i < json_array_size(tokens) && status == GESSO_OK; i++)
        status = read_added_token(t, &e, json_array_get(tokens, i), &special, err);
    added_set_sort(&t->raw_added);
    added_set_sort(&t->normalized_added);
    json_object_del(t->tree, "added_tokens"); /* thousands of small objects, and nothing borrows from them */

    if (status == GESSO_OK && !(t->special = calloc(t->vocabulary.spellings.count, sizeof *t->special)))
        status = error_no_memory(err);
    for (size_t i = 0; i < special.count && status == GESSO_OK; i++) t->special[special.ids[i]] = true;
    free(special.ids);
    encoder_finish(&e);
    return status;
}

static gesso_status read_stages(tokenizer *t, const merge_list *merges, gesso_error *err) {
    TRY(read_model(t, merges, err));
    TRY(normalizer_read(t->tree, &t->normalizer, err));
    TRY(pre_tokenizer_read(t->tree, &t->pre_tokenizer, err));
    TRY(read_added_tokens(t, err));
    TRY(post_processor_read(t->tree, t->vocabulary.spellings.count, &t->frames, err));
    TRY(decode_spellings(t->tree, &t->vocabulary.spellings, &t->bytes, &t->drops_first_space, err));
    for (size_t id = 0, length = 0; id < t->bytes.count; id++) {
        tokenizer_bytes(t, (int32_t)id, &length);
        t->longest = size_max(t->longest, length);
    }
    return GESSO_OK;
}

static int32_t named_token(const tokenizer *t, const json_t *token) {
    const char *spelling = json_string_value(json_is_object(token) ? json_member(token, "content") : token);
    return spelling ? tokenizer_find(t, spelling) : NO_TOKEN;
}

/* That a config names a bos_token says nothing: Qwen and SmolLM2 were trained without theirs. Gemma was trained with
 * <bos> and writes nonsense without it, but Gemma 4's tokenizer.json leaves it to the chat template. */
static int32_t find_bos(const tokenizer *t, const json_t *config) {
    if (t->frames.single.before.count) return t->frames.single.before.ids[0];
    if (member_flag(config, "add_bos_token", false)) return named_token(t, json_member(config, "bos_token"));
    const int32_t gemma_bos = tokenizer_find(t, "<bos>");
    return tokenizer_is_special(t, gemma_bos) ? gemma_bos : NO_TOKEN;
}

static gesso_status read_named_tokens(tokenizer *t, const char *folder, gesso_error *err) {
    json_t *config;
    TRY(gguf_is_file(folder) ? tokenizer_gguf_config(folder, &config, err)
                             : json_read_optional(folder, model_tokenizer_config_file(folder), &config, err));
    t->bos = find_bos(t, config);
    t->eos = named_token(t, json_member(config, "eos_token"));
    t->pad = named_token(t, json_member(config, "pad_token"));
    json_decref(config);
    return GESSO_OK;
}

gesso_status tokenizer_open(const char *folder, tokenizer **out, gesso_error *err) {
    *out = NULL;
    char path[PATH_MAX];
    const bool gguf = gguf_is_file(folder);
    if (gguf)
        gguf_first_path(folder, path);
    else
        TRY(path_join(path, folder, model_tokenizer_file(folder), err));
    tokenizer *t = calloc(1, sizeof *t);
    if (!t) return error_no_memory(err);

    merge_list merges = {0};
    gesso_status status =
        (gguf ? tokenizer_gguf_read : tokenizer_json_read)(path, &t->tree, &t->vocabulary, &merges, err);
    if (status == GESSO_OK && (status = read_stages(t, &merges, err)) != GESSO_OK) error_prefix(err, "%s", path);
    if (status == GESSO_OK) status = read_named_tokens(t, folder, err);
    merge_list_free(&merges);
    if (status == GESSO_OK) {
        *out = t;
    } else {
        tokenizer_close(t);
    }
    return status;
}

void tokenizer_close(tokenizer *t) {
    if (!t) return;
    free(t->special);
    string_table_free(&t->bytes);
    json_decref(t->added_ids);
    post_processor_free(&t->frames);
    bpe_free(t->bpe);
    pre_tokenizer_free(&t->pre_tokenizer);
    normalizer_free(&t->normalizer);
    added_set_free(&t->raw_added);
    added_set_free(&t->normalized_added);
    vocabulary_free(&t->vocabulary);
    json_decref(t->tree);
    free(t);
}
