#include "text/tokenizer/gguf_encoder_stages.h"

#include <nettle/base64.h>
#include <stdlib.h>

#include "text/tokenizer/tokenizer_json.h"

#define KEY(name) "tokenizer.ggml." name

static json_t *first_of(const gguf_file *f, const char *key, const char *other) {
    json_t *id = json_member(f->metadata, key);
    if (!id) id = json_member(f->metadata, other);
    return id ? id : json_null();
}

json_t *gguf_cls_and_sep(const gguf_file *f, const char *type) {
    return json_pack("{ss s[sO] s[sO]}", "type", type, "cls", "", first_of(f, KEY("cls_token_id"), KEY("bos_token_id")),
                     "sep", "", first_of(f, KEY("seperator_token_id"), KEY("eos_token_id"))); /* as GGUF spells it */
}

/* Older files do not say whether they are cased, and llama.cpp takes them not to be. */
json_t *gguf_wordpiece_stages(const gguf_file *f) {
    const bool lowercase = member_flag(f->metadata, KEY("normalizer.lowercase"), true);
    return json_pack("{s{ss ss ss si} s{ss sb sb} s{ss} so s{ss ss sb}}", "model", "type", "WordPiece", "unk_token",
                     "[UNK]", "continuing_subword_prefix", "##", "max_input_chars_per_word", 100, "normalizer", "type",
                     "BertNormalizer", "lowercase", lowercase, "strip_accents",
                     member_flag(f->metadata, KEY("normalizer.strip_accents"), lowercase), "pre_tokenizer", "type",
                     "BertPreTokenizer", "post_processor", gguf_cls_and_sep(f, "BertProcessing"), "decoder", "type",
                     "WordPiece", "prefix", "##", "cleanup", true);
}

static json_t *precompiled_normalizer(const gguf_file *f) {
    const gguf_list map = gguf_find_list(f, KEY("precompiled_charsmap"));
    if (!map.left) return json_null();
    char *text = malloc(BASE64_ENCODE_RAW_LENGTH(map.left));
    if (!text) return NULL;
    base64_encode_raw(text, map.left, map.items.at); /* items of any type take at least a byte each */
    json_t *step = json_pack("{ss ss%}", "type", "Precompiled", "precompiled_charsmap", text,
                             (size_t)BASE64_ENCODE_RAW_LENGTH(map.left));
    free(text);
    return step;
}

/* Not every file has a key for it. -1 if there is none. */
static int unknown_id(const gguf_file *f) {
    gguf_list types = gguf_find_list(f, KEY("token_type"));
    for (int id = 0; types.left; id++)
        if (gguf_next_integer(&types) == GGUF_TOKEN_UNKNOWN) return id;
    return -1;
}

json_t *gguf_unigram_stages(const gguf_file *f) {
    const bool spaced = member_flag(f->metadata, KEY("add_space_prefix"), true);
    json_t *metaspace =
        json_pack("{ss ss ss}", "type", "Metaspace", "replacement", "▁", "prepend_scheme", spaced ? "always" : "never");
    return json_pack("{s{ss si} so s{ss s[{ss} O]} so so}", "model", "type", "Unigram", "unk_id", unknown_id(f),
                     "normalizer", precompiled_normalizer(f), "pre_tokenizer", "type", "Sequence", "pretokenizers",
                     "type", "WhitespaceSplit", metaspace, "post_processor", gguf_cls_and_sep(f, "RobertaProcessing"),
                     "decoder", metaspace);
}
