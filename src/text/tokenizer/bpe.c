#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

enum {
    DIRECT_CHARACTERS = 0x500, /* found without hashing: Latin, Greek, Cyrillic, and the byte-level alphabet */
    SEAM_BITS_LOG2 = 21,
    SHORT_RUN = 48, /* up to here, scanning for the best pair beats a heap */
    MERGE_BATCH = 32,
};

#define NO_MERGE UINT32_MAX

typedef struct {
    int32_t left, right;
    uint32_t rank;
    int32_t result;
} merge;

struct bpe {
    const vocabulary *vocabulary;
    merge *merges; /* [merge_mask + 1], open addressing; an empty slot has the rank NO_MERGE */
    size_t merge_mask;
    /* A bit for each (last character of a left part, first of its right part), hashed. A collision only costs a cut. */
    uint64_t seams[(1 << SEAM_BITS_LOG2) / 64];
    int32_t character_ids[DIRECT_CHARACTERS];
    int32_t byte_ids[256]; /* <0x00> to <0xFF>; NO_TOKEN without byte fallback */
    int32_t unknown_id;
    bool fuse_unknown, ignore_merges;
};

struct bpe_symbol {
    int32_t id;
    uint32_t rank;          /* of its merge with the next symbol */
    int32_t result;         /* of that merge */
    int32_t previous, next; /* in long runs only; -1 at either end */
};

static uint64_t hash_pair(int32_t left, int32_t right) {
    return hash_mix((uint64_t)(uint32_t)left << 32 | (uint32_t)right);
}

static size_t merge_home(const bpe *model, int32_t left, int32_t right) {
    return hash_pair(left, right) >> 32 & model->merge_mask;
}

/* The pair's slot, or the empty one where it belongs. */
static merge *find_merge(const bpe *model, int32_t left, int32_t right) {
    for (size_t i = merge_home(model, left, right);; i = (i + 1) & model->merge_mask) {
        merge *slot = &model->merges[i];
        if ((slot->left == left && slot->right == right) || slot->rank == NO_MERGE) return slot;
    }
}

static size_t seam_bit(int32_t before, int32_t after) { return hash_pair(before, after) >> (64 - SEAM_BITS_LOG2); }

static int32_t first_character(const char *text, size_t length) {
    int32_t code = 0;
    if (length) utf8_decode(text, length, &code);
    return code;
}

static int32_t last_character(const char *text, size_t length) {
    int32_t code = 0;
    if (length) utf8_decode_last(text, length, &code);
    return code;
}

/* ---- Loading ---- */

static gesso_status resolve_merge(bpe *model, const char *text, struct merge_lengths lengths, size_t rank, merge *out,
                                  gesso_error *err) {
    const char *right = text + lengths.left;
    *out = (merge){.left = vocabulary_find(model->vocabulary, text, lengths.left),
                   .right = vocabulary_find(model->vocabulary, right, lengths.right),
                   .result = vocabulary_find(model->vocabulary, text, lengths.left + lengths.right),
                   .rank = (uint32_t)rank};
    if (out->left == NO_TOKEN || out->right == NO_TOKEN || out->result == NO_TOKEN)
        return error_set(err, GESSO_INVALID,
                         "merge %zu, of \"%.*s\" and \"%.*s\", needs a token that the vocabulary lacks", rank + 1,
                         (int)size_min(lengths.left, 80), text, (int)size_min(lengths.right, 80), right);
    const size_t bit = seam_bit(last_character(text, lengths.left), first_character(right, lengths.right));
    model->seams[bit / 64] |= (uint64_t)1 << bit % 64;
    return GESSO_OK;
}

static gesso_status index_merges(bpe *model, const merge_list *merges, gesso_error *err) {
    const size_t slots = hash_slots_for(merges->count);
    if (!(model->merges = malloc(slots * sizeof(merge)))) return error_no_memory(err);
    memset(model->merges, 0xFF, slots * sizeof(merge));
    model->merge_mask = slots - 1;

    /* The table is far larger than the caches, so a batch's slots are fetched while the rest of it is resolved. */
    const char *text = buffer_text(&merges->text);
    for (size_t first = 0; first < merges->count; first += MERGE_BATCH) {
        merge batch[MERGE_BATCH];
        const size_t count = size_min(MERGE_BATCH, merges->count - first);
        for (size_t i = 0; i < count; i++) {
            const struct merge_lengths lengths = merges->lengths[first + i];
            TRY(resolve_merge(model, text, lengths, first + i, &batch[i], err));
            __builtin_prefetch(&model->merges[merge_home(model, batch[i].left, batch[i].right)], 1);
            text += lengths.left + lengths.right;
        }
        for (size_t i = 0; i < count; i++) *find_merge(model, batch[i].left, batch[i].right) = batch[i];
    }
    return GESSO_OK;
}

static gesso_status read_options(bpe *model, const json_t *options, gesso_error *err) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT(affixes); i++)
        if (json_string_length(json_member(options, affixes[i])))
            return error_set(err, GESSO_UNSUPPORTED, "BPE with %s is not supported", affixes[i]);
    if (json_figure(options, "dropout") != 0)
        return error_set(err, GESSO_UNSUPPORTED, "BPE with dropout is not supported");

    const vocabulary *v = model->vocabulary;
    const json_t *unknown = json_member(options, "unk_token");
    model->unknown_id = json_is_string(unknown)
                            ? vocabulary_find(v, json_string_value(unknown), json_string_length(unknown))
                            : NO_TOKEN;
    model->fuse_unknown = member_flag(options, "fuse_unk", false);
    model->ignore_merges = member_flag(options, "ignore_merges", false);
    const bool byte_fallback = member_flag(options, "byte_fallback", false);
    char spelling[8];
    for (unsigned byte = 0; byte < COUNT(model->byte_ids); byte++) {
        const int length = snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        model->byte_ids[byte] = byte_fallback ? vocabulary_find(v, spelling, (size_t)length) : NO_TOKEN;
    }
    for (int32_t code = 0; code < DIRECT_CHARACTERS; code++)
        model->character_ids[code] = vocabulary_find(v, spelling, utf8_encode(code, spelling));
    return GESSO_OK;
}

gesso_status bpe_new(const json_t *model, const vocabulary *v, const merge_list *merges, bpe **out, gesso_error *err) {
    if (!(*out = calloc(1, sizeof **out))) return error_no_memory(err);
    (*out)->vocabulary = v;
    gesso_status status = read_options(*out, model, err);
    if (status == GESSO_OK) status = index_merges(*out, merges, err);
    if (status == GESSO_OK) return GESSO_OK;
    bpe_free(*out);
    *out = NULL;
    return status;
}

void bpe_free(bpe *model) {
    if (model) free(model->merges);
    free(model);
}

void bpe_scratch_free(bpe_scratch *scratch) {
    free(scratch->symbols);
    merge_queue_free(&scratch->queue);
    *scratch = (bpe_scratch){0};
}

/* ---- Merging a run of symbols ---- */

typedef struct bpe_symbol symbol;

static void pair_up(const bpe *model, symbol *left, int32_t right_id) {
    const merge *found = right_id != NO_TOKEN ? find_merge(model, left->id, right_id) : &(merge){.rank = NO_MERGE};
    left->rank = found->rank;
    left->result = found->result;
}

/* Both ways of merging leave the tokens at the start of the symbols, and their number in symbol_count. */
static void merge_short_run(const bpe *model, bpe_scratch *scratch) {
    symbol *symbols = scratch->symbols;
    size_t count = scratch->symbol_count;
    for (; count > 1; count--) {
        size_t best = 0;
        for (size_t i = 1; i + 1 < count; i++) best = symbols[i].rank < symbols[best].rank ? i : best;
        if (symbols[best].rank == NO_MERGE) break;
        symbols[best].id = symbols[best].result;
        memmove(&symbols[best + 1], &symbols[best + 2], (count - best - 2) * sizeof *symbols);
        if (best) pair_up(model, &symbols[best - 1], symbols[best].id);
        pair_up(model, &symbols[best], best + 2 < count ? symbols[best + 1].id : NO_TOKEN);
    }
    scratch->symbol_count = count;
}

static void offer(bpe_scratch *scratch, int32_t position) {
    const uint32_t rank = scratch->symbols[position].rank;
    if (rank != NO_MERGE) merge_queue_push(&scratch->queue, (candidate){rank, position});
}

static bool merge_long_run(const bpe *model, bpe_scratch *scratch) {
    symbol *symbols = scratch->symbols;
    const int32_t count = (int32_t)scratch->symbol_count;
    /* A candidate for each symbol, and at most two more for each merge. */
    if (!merge_queue_reset(&scratch->queue, 3 * scratch->symbol_count)) return false;
    for (int32_t i = 0; i < count; i++) {
        symbols[i].previous = i - 1;
        symbols[i].next = i + 1 < count ? i + 1 : -1;
        offer(scratch, i);
    }
    for (candidate best; merge_queue_pop(&scratch->queue, &best);) {
        const int32_t at = best.position;
        symbol *left = &symbols[at];
        if (left->rank != best.rank) continue; /* one of the pair has been merged since */
        left->id = left->result;
        symbols[left->next].rank = NO_MERGE;
        left->next = symbols[left->next].next;
        if (left->next >= 0) symbols[left->next].previous = at;
        pair_up(model, left, left->next >= 0 ? symbols[left->next].id : NO_TOKEN);
        offer(scratch, at);
        if (left->previous < 0) continue;
        pair_up(model, &symbols[left->previous], left->id);
        offer(scratch, left->previous);
    }
    scratch->symbol_count = 0;
    for (int32_t at = 0; at >= 0; at = symbols[at].next) symbols[scratch->symbol_count++].id = symbols[at].id;
    return true;
}

/* ---- Cutting a word into runs ---- */

typedef struct {
    const bpe *model;
    bpe_scratch *scratch;
    token_list *out;
    int32_t last_character; /* of the run's last symbol */
    bool failed;
} word_encoder;

static void finish_run(word_encoder *e) {
    bpe_scratch *scratch = e->scratch;
    symbol *symbols = scratch->symbols;
    const size_t count = scratch->symbol_count;
    for (size_t i = 0; i < count; i++) pair_up(e->model, &symbols[i], i + 1 < count ? symbols[i + 1].id : NO_TOKEN);
    if (count <= SHORT_RUN) {
        merge_short_run(e->model, scratch);
    } else {
        e->failed |= !merge_long_run(e->model, scratch);
    }
    for (size_t i = 0; i < scratch->symbol_count; i++) e->failed |= !token_list_append(e->out, symbols[i].id);
    scratch->symbol_count = 0;
}

/* `first` and `last` are the characters at the ends of the token's spelling. */
static void add_symbol(word_encoder *e, int32_t id, int32_t first, int32_t last) {
    bpe_scratch *scratch = e->scratch;
    const size_t bit = seam_bit(e->last_character, first);
    if (scratch->symbol_count && !(e->model->seams[bit / 64] >> bit % 64 & 1)) finish_run(e);
    if (scratch->symbol_count == scratch->symbol_capacity &&
        !ARRAY_RESERVE(scratch->symbols, scratch->symbol_capacity, scratch->symbol_count + 1)) {
        e->failed = true;
        return;
    }
    scratch->symbols[scratch->symbol_count++].id = id;
    e->last_character = last;
}

static void add_unknown(word_encoder *e) {
    size_t length;
    const char *spelling = string_table_get(&e->model->vocabulary->spellings, e->model->unknown_id, &length);
    add_symbol(e, e->model->unknown_id, first_character(spelling, length), last_character(spelling, length));
}

static bool add_as_bytes(word_encoder *e, const char *character, size_t width) {
    const unsigned char *bytes = (const unsigned char *)character;
    for (size_t i = 0; i < width; i++)
        if (e->model->byte_ids[bytes[i]] == NO_TOKEN) return false;
    for (size_t i = 0; i < width; i++) add_symbol(e, e->model->byte_ids[bytes[i]], '<', '>');
    return true;
}

bool bpe_encode(const bpe *model, const char *word, size_t length, bpe_scratch *scratch, token_list *out) {
    const int32_t whole = model->ignore_merges ? vocabulary_find(model->vocabulary, word, length) : NO_TOKEN;
    if (whole != NO_TOKEN) return token_list_append(out, whole);

    word_encoder e = {.model = model, .scratch = scratch, .out = out};
    bool unknown_waits = false;
    for (size_t at = 0, width; at < length && !e.failed; at += width) {
        int32_t code = (unsigned char)word[at];
        width = code < 0x80 ? 1 : utf8_decode(word + at, length - at, &code);
        const int32_t id = (uint32_t)code < DIRECT_CHARACTERS ? model->character_ids[code]
                                                              : vocabulary_find(model->vocabulary, word + at, width);
        if (id != NO_TOKEN) {
            if (unknown_waits) add_unknown(&e);
            unknown_waits = false;
            add_symbol(&e, id, code, code);
        } else if (!add_as_bytes(&e, word + at, width) && model->unknown_id != NO_TOKEN) {
            if (unknown_waits && !model->fuse_unknown) add_unknown(&e);
            unknown_waits = true;
        }
    }
    if (unknown_waits) add_unknown(&e);
    finish_run(&e);
    return !e.failed;
}
