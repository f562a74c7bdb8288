/* GGUF keeps a tokenizer's vocabulary and merges, but of its other stages only a name. */
#include "text/tokenizer/tokenizer_gguf.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/gguf.h"
#include "base/size.h"
#include "base/utf8.h"
#include "text/slice.h"
#include "text/tokenizer/gguf_encoder_stages.h"
#include "text/tokenizer/scored_merges.h"

#define KEY(name) "tokenizer.ggml." name

/* ---- Stages ---- */

#define CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define WORDS(letters, digits)                                                                                         \
    CONTRACTIONS "|[^\\r\\n\\p{L}\\p{N}]?[" letters "]+|" digits "| ?[^\\s" letters "\\p{N}]+[\\r\\n]*|" SPACES

#define CAPITALS "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define SMALL "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED_WORDS(ending, digits)                                                                                    \
    "[^\\r\\n\\p{L}\\p{N}]?" CAPITALS "*" SMALL "+" ending "|[^\\r\\n\\p{L}\\p{N}]?" CAPITALS "+" SMALL "*" ending     \
    "|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES

/* A byte-level BPE tokenizer, by the name in tokenizer.ggml.pre. */
typedef struct {
    const char *name;
    const char *first_split; /* a pattern that is isolated before words are; may be NULL */
    const char *words;       /* NULL: GPT-2's pattern */
    bool nfc, ignore_merges;
    bool adds_bos;     /* where the file does not say */
    const char *frame; /* an encoder's post-processor */
} byte_level;

static const byte_level byte_levels[] = {
    {"gpt-2", .words = NULL},
    {"roberta-bpe", .frame = "RobertaProcessing"},
    {"modern-bert", .nfc = true, .frame = "BertProcessing"},
    {"smollm", .first_split = "\\p{N}"},
    {"llama-bpe", .words = WORDS("\\p{L}", "\\p{N}{1,3}"), .ignore_merges = true, .adds_bos = true},
    {"llama3", .words = WORDS("\\p{L}", "\\p{N}{1,3}"), .ignore_merges = true, .adds_bos = true},
    {"llama-v3", .words = WORDS("\\p{L}", "\\p{N}{1,3}"), .ignore_merges = true, .adds_bos = true},
    {"smaug-bpe", .words = WORDS("\\p{L}", "\\p{N}{1,3}"), .ignore_merges = true}, /* SmolLM3 */
    {"minicpm5", "\\p{N}{1,3}", WORDS("\\p{L}", "\\p{N}+"), .ignore_merges = true},
    {"lfm2", .words = WORDS("\\p{L}", "\\p{N}{1,3}"), .ignore_merges = true, .adds_bos = true},
    {"tekken", .words = CASED_WORDS("", "\\p{N}"), .ignore_merges = true, .adds_bos = true},
    {"pixtral", .words = CASED_WORDS("", "\\p{N}"), .ignore_merges = true, .adds_bos = true},
    {"gpt-4o", .words = CASED_WORDS(CONTRACTIONS "?", "\\p{N}{1,3}")}, /* gpt-oss, Phi-4-mini */
    {"dbrx", .words = WORDS("\\p{L}", "\\p{N}{1,3}")},                 /* Phi-4 */
    {"qwen2", .words = WORDS("\\p{L}", "\\p{N}"), .nfc = true},
    {"deepseek-r1-qwen", .words = WORDS("\\p{L}", "\\p{N}"), .nfc = true},
    {"qwen35", .words = WORDS("\\p{L}\\p{M}", "\\p{N}"), .nfc = true},
};

static json_t *isolate(const char *pattern) {
    return json_pack("{ss s{ss} ss}", "type", "Split", "pattern", "Regex", pattern, "behavior", "Isolated");
}

static json_t *byte_level_stages(const byte_level *b) {
    json_t *steps = json_array();
    if (b->first_split) json_push(&steps, isolate(b->first_split));
    if (b->words) json_push(&steps, isolate(b->words));
    json_push(&steps, json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space", false, "use_regex", !b->words));
    return json_pack("{s{ss s[] sb} so s{ss so} s{ss}}", "model", "type", "BPE", "merges", "ignore_merges",
                     b->ignore_merges, "normalizer", b->nfc ? json_pack("{ss}", "type", "NFC") : json_null(),
                     "pre_tokenizer", "type", "Sequence", "pretokenizers", steps, "decoder", "type", "ByteLevel");
}

static json_t *replace(const char *from, const char *to) {
    return json_pack("{ss s{ss} ss}", "type", "Replace", "pattern", "String", from, "content", to);
}

static json_t *gemma_stages(void) {
    return json_pack("{s{ss s[] sb} so s{ss s[o {ss} {ss}]}}", "model", "type", "BPE", "merges", "byte_fallback", true,
                     "normalizer", replace(" ", "▁"), "decoder", "type", "Sequence", "decoders", replace("▁", " "),
                     "type", "ByteFallback", "type", "Fuse");
}

/* Whether the vocabulary starts with a control token of this name. */
static bool has_early_token(const gguf_file *f, const char *name) {
    gguf_list tokens = gguf_find_list(f, KEY("tokens"));
    slice token;
    for (int i = 0; i < 16 && gguf_next_text(&tokens, &token.text, &token.length); i++)
        if (slice_equal(token, slice_of(name))) return true;
    return false;
}

/* Llama 2 and Phi-3 put a space after every added token, and Mistral only at the start of a text that has none there.
 * The file says only that there is such a space. */
static json_t *sentencepiece_stages(const gguf_file *f) {
    json_t *tree = gemma_stages();
    if (!member_flag(f->metadata, KEY("add_space_prefix"), true)) return tree;
    const bool mistral = strcasestr(json_text(f->metadata, "general.name"), "mistral") || has_early_token(f, "[INST]");
    json_t *spaces = mistral ? json_pack("{sn s{ss ss ss sb}}", "normalizer", "pre_tokenizer", "type", "Metaspace",
                                         "replacement", "▁", "prepend_scheme", "first", "split", false)
                             : json_pack("{s{ss s[{ss ss} o]}}", "normalizer", "type", "Sequence", "normalizers",
                                         "type", "Prepend", "prepend", "▁", replace(" ", "▁"));
    json_t *strip = json_pack("{ss ss si si}", "type", "Strip", "content", " ", "start", 1, "stop", 0);
    const bool stripped = json_array_append_new(json_member(json_member(tree, "decoder"), "decoders"), strip) == 0;
    if (json_object_update_new(tree, spaces) != 0 || !stripped) json_keep_if_ok(GESSO_NO_MEMORY, &tree);
    return tree;
}

/* Puts a token before or after a text, if `id` is not NULL. */
static json_t *post_processor(json_t *bos, json_t *eos) {
    json_t *single = json_array();
    if (bos) json_push(&single, json_pack("{s{ss}}", "SpecialToken", "id", "bos"));
    json_push(&single, json_pack("{s{ss}}", "Sequence", "id", "A"));
    if (eos) json_push(&single, json_pack("{s{ss}}", "SpecialToken", "id", "eos"));
    return json_pack("{ss so s{s{s[O*]} s{s[O*]}}}", "type", "TemplateProcessing", "single", single, "special_tokens",
                     "bos", "ids", bos, "eos", "ids", eos);
}

static bool is_gemma(const gguf_file *f) { return member_is(f->metadata, KEY("model"), "gemma4"); }

static bool is_sentencepiece(const gguf_file *f) { return member_is(f->metadata, KEY("model"), "llama"); }

static bool is_wordpiece(const gguf_file *f) { return member_is(f->metadata, KEY("model"), "bert"); }
static bool is_unigram(const gguf_file *f) { return member_is(f->metadata, KEY("model"), "t5"); }

static gesso_status add_frame(const gguf_file *f, bool adds_bos, json_t *tree, gesso_error *err) {
    json_t *bos = json_member(f->metadata, KEY("bos_token_id")), *eos = json_member(f->metadata, KEY("eos_token_id"));
    json_t *frame = post_processor(member_flag(f->metadata, KEY("add_bos_token"), adds_bos) ? bos : NULL,
                                   member_flag(f->metadata, KEY("add_eos_token"), false) ? eos : NULL);
    return json_object_set_new(tree, "post_processor", frame) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status read_stages(const gguf_file *f, json_t **tree, gesso_error *err) {
    if (!gguf_find_list(f, KEY("tokens")).left) return error_set(err, GESSO_NOT_FOUND, "it has no tokenizer");
    /* The converter sets add_bos_token for Gemma, whose own tokenizer leaves that to the chat template. */
    if (is_gemma(f)) return json_give(gemma_stages(), tree, err);
    if (is_wordpiece(f)) return json_give(gguf_wordpiece_stages(f), tree, err);
    if (is_unigram(f)) return json_give(gguf_unigram_stages(f), tree, err);
    if (is_sentencepiece(f)) {
        TRY(json_give(sentencepiece_stages(f), tree, err));
        return add_frame(f, true, *tree, err);
    }
    if (!member_is(f->metadata, KEY("model"), "gpt2"))
        return error_set(err, GESSO_UNSUPPORTED,
                         "the tokenizer \"%.40s\" is not supported; gpt2, llama, gemma4, bert and t5 are",
                         json_text(f->metadata, KEY("model")));
    const byte_level *b = byte_levels;
    while (b < byte_levels + COUNT(byte_levels) && !member_is(f->metadata, KEY("pre"), b->name)) b++;
    if (b == byte_levels + COUNT(byte_levels))
        return error_set(err, GESSO_UNSUPPORTED, "the pre-tokenizer \"%.40s\" (" KEY("pre") ") is not supported",
                         json_text(f->metadata, KEY("pre")));
    TRY(json_give(byte_level_stages(b), tree, err));
    if (!b->frame) return add_frame(f, b->adds_bos, *tree, err);
    return json_object_set_new(*tree, "post_processor", gguf_cls_and_sep(f, b->frame)) == 0 ? GESSO_OK
                                                                                            : error_no_memory(err);
}

/* ---- Tokens and merges ---- */

/* The converter marks these as ordinary added tokens, so that llama.cpp's parser of replies sees them. */
static bool is_gemma_marker(slice token) {
    static const char *const markers[] = {"<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
                                          "<|tool_response>", "<tool_response|>", "<|\"|>"};
    for (size_t i = 0; i < COUNT(markers); i++)
        if (slice_equal(token, slice_of(markers[i]))) return true;
    return false;
}

/* Phi-3's chat markers take in the white space after them, which the file does not record. */
static bool strips_right(const gguf_file *f, slice token) {
    return is_sentencepiece(f) && member_is(f->metadata, "general.architecture", "phi3") &&
           !slice_equal(token, slice_of("<|endoftext|>")) &&
           (slice_starts_with(token, "<|") || slice_equal(token, slice_of("</s>")));
}

/* The converter marks the pieces that start a word with "▁", where WordPiece marks the others with "##". */
static bool set_wordpiece(string_table *spellings, int32_t id, int64_t type, slice *token) {
    const bool starts = slice_starts_with(*token, "▁");
    if (starts) *token = slice_from(*token, strlen("▁"));
    buffer piece = {0};
    if (!starts && type < GGUF_TOKEN_UNKNOWN) buffer_append_string(&piece, "##");
    buffer_append(&piece, token->text, token->length);
    const bool set = !piece.failed && string_table_set(spellings, id, buffer_text(&piece), piece.length);
    buffer_free(&piece);
    return set;
}

static gesso_status read_tokens(const gguf_file *f, json_t *tree, vocabulary *words, gesso_error *err) {
    gguf_list tokens = gguf_find_list(f, KEY("tokens")), types = gguf_find_list(f, KEY("token_type"));
    if (tokens.left > MOST_TOKENS) return error_set(err, GESSO_UNSUPPORTED, "it has over %d tokens", MOST_TOKENS);
    json_t *added = json_array();
    if (json_object_set_new(tree, "added_tokens", added) != 0) return error_no_memory(err);
    const bool wordpiece = is_wordpiece(f);
    slice token;
    for (int32_t id = 0; gguf_next_text(&tokens, &token.text, &token.length); id++) {
        const int64_t type = gguf_next_integer(&types);
        if (type == GGUF_TOKEN_UNUSED && slice_starts_with(token, "[PAD")) continue; /* a spare row of the embeddings */
        if (!utf8_is_valid(token.text, token.length)) return error_set(err, GESSO_INVALID, "token %d is not UTF-8", id);
        if (!(wordpiece ? set_wordpiece(&words->spellings, id, type, &token)
                        : string_table_set(&words->spellings, id, token.text, token.length)))
            return error_no_memory(err);
        if (type < GGUF_TOKEN_UNKNOWN || type > GGUF_TOKEN_USER_DEFINED) continue;
        const bool special = type != GGUF_TOKEN_USER_DEFINED || (is_gemma(f) && is_gemma_marker(token));
        if (json_array_append_new(added,
                                  json_pack("{so si sb sb sb}", "content", slice_json(token), "id", id, "special",
                                            special, "normalized", false, "rstrip", strips_right(f, token))) != 0)
            return error_no_memory(err);
    }
    return GESSO_OK;
}

/* A merge is its two tokens with a space between them. */
static gesso_status read_merges(const gguf_file *f, merge_list *merges, gesso_error *err) {
    gguf_list list = gguf_find_list(f, KEY("merges"));
    for (slice right; gguf_next_text(&list, &right.text, &right.length);) {
        const char *space = memchr(right.text, ' ', right.length);
        if (!space) return error_set(err, GESSO_INVALID, "merge %zu is not a pair of tokens", merges->count);
        const slice left = {right.text, (size_t)(space - right.text)};
        right = slice_from(right, left.length + 1);
        if (!merge_list_add(merges, left, right)) return error_no_memory(err);
    }
    return GESSO_OK;
}

static gesso_status derive_merges(const gguf_file *f, const vocabulary *words, merge_list *merges, gesso_error *err) {
    gguf_list scores = gguf_find_list(f, KEY("scores")), types = gguf_find_list(f, KEY("token_type"));
    scored_token *tokens = calloc(words->spellings.count + 1, sizeof *tokens);
    if (!tokens) return error_no_memory(err);
    size_t count = 0;
    for (int32_t id = 0; (size_t)id < words->spellings.count; id++) {
        const float score = gguf_next_float(&scores);
        if (gguf_next_integer(&types) < GGUF_TOKEN_UNKNOWN) tokens[count++] = (scored_token){id, score};
    }
    const gesso_status status = merges_from_scores(&words->spellings, tokens, count, merges, err);
    free(tokens);
    return status;
}

static gesso_status read_scores(const gguf_file *f, vocabulary *words, gesso_error *err) {
    gguf_list scores = gguf_find_list(f, KEY("scores"));
    if (!ARRAY_RESERVE(words->scores, words->score_capacity, words->spellings.count + 1)) return error_no_memory(err);
    for (size_t id = 0; id < words->spellings.count; id++)
        if (!isfinite(words->scores[id] = gguf_next_float(&scores)))
            return error_set(err, GESSO_INVALID, "token %zu's score is not finite", id);
    return GESSO_OK;
}

static gesso_status read_tokenizer(const gguf_file *f, json_t **tree, vocabulary *words, merge_list *merges,
                                   gesso_error *err) {
    TRY(read_stages(f, tree, err));
    TRY(read_tokens(f, *tree, words, err));
    if (is_unigram(f)) return read_scores(f, words, err);
    return is_sentencepiece(f) ? derive_merges(f, words, merges, err) : read_merges(f, merges, err);
}

static gesso_status open_first(gguf_file *f, const char *path, gesso_error *err) {
    char first[PATH_MAX];
    gguf_first_path(path, first);
    return gguf_open(f, first, err);
}

gesso_status tokenizer_gguf_read(const char *path, json_t **tree, vocabulary *words, merge_list *merges,
                                 gesso_error *err) {
    gguf_file f;
    gesso_status status = open_first(&f, path, err);
    if (status == GESSO_OK && (status = read_tokenizer(&f, tree, words, merges, err)) != GESSO_OK)
        error_prefix(err, "%s", path);
    gguf_close(&f);
    return status;
}

gesso_status tokenizer_gguf_check(const char *path, gesso_error *err) {
    gguf_file f;
    json_t *tree = NULL;
    gesso_status status = open_first(&f, path, err);
    if (status == GESSO_OK) status = read_stages(&f, &tree, err);
    json_decref(tree);
    gguf_close(&f);
    return status;
}

/* ---- The config ---- */

/* NULL if the key names no token. */
static json_t *named_token(const gguf_file *f, const char *key) {
    int32_t wanted;
    if (!read_token_id(json_member(f->metadata, key), &wanted)) return NULL;
    gguf_list tokens = gguf_find_list(f, KEY("tokens"));
    slice token;
    for (int32_t id = 0; gguf_next_text(&tokens, &token.text, &token.length); id++)
        if (id == wanted) return json_repaired(token.text, token.length);
    return NULL;
}

static json_t *config_of(const gguf_file *f) {
    json_t *plain = json_member(f->metadata, "tokenizer.chat_template");
    json_t *tool_use = json_member(f->metadata, "tokenizer.chat_template.tool_use");
    json_t *templates = plain && tool_use ? json_pack("[{ss sO} {ss sO}]", "name", "default", "template", plain, "name",
                                                      "tool_use", "template", tool_use)
                                          : json_incref(plain);
    return json_pack("{so* so* so* so* so*}", "chat_template", templates, "bos_token",
                     named_token(f, KEY("bos_token_id")), "eos_token", named_token(f, KEY("eos_token_id")), "pad_token",
                     named_token(f, KEY("padding_token_id")), "unk_token", named_token(f, KEY("unknown_token_id")));
}

gesso_status tokenizer_gguf_config(const char *path, json_t **out, gesso_error *err) {
    *out = NULL;
    gguf_file f;
    gesso_status status = open_first(&f, path, err);
    if (status == GESSO_OK) status = json_give(config_of(&f), out, err);
    gguf_close(&f);
    return status;
}
