#include "api/chat/infill.h"

#include "base/size.h"

typedef struct {
    const char *prefix, *suffix;
    const char *middle; /* NULL: the suffix comes first, and the reply goes on from the prefix */
    const char *file;   /* opens a file; may be NULL */
} infill_tokens;

static const infill_tokens spellings[] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"}, /* Qwen, CodeGemma */
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"},         /* StarCoder, Granite */
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", NULL},           /* DeepSeek */
    {"▁<PRE>", "▁<SUF>", "▁<MID>", NULL},                                   /* Code Llama */
    {"[PREFIX]", "[SUFFIX]", NULL, NULL},                                   /* Codestral */
};

static bool has_token(const gesso_model *model, const char *text) {
    return text && (size_t)tokenizer_find(model->tokenizer, text) < engine_info(model->engine)->vocabulary;
}

static const infill_tokens *tokens_of(const gesso_model *model) {
    for (const infill_tokens *t = spellings; model->tokenizer && t < spellings + COUNT(spellings); t++)
        if (has_token(model, t->prefix) && has_token(model, t->suffix) && (!t->middle || has_token(model, t->middle)))
            return t;
    return NULL;
}

bool infill_is_possible(const gesso_model *model) { return tokens_of(model); }

size_t infill_ends(const gesso_model *model, int32_t ids[INFILL_ENDS_MAX]) {
    static const char *const ends[INFILL_ENDS_MAX] = {"<|endoftext|>",      "<|fim_pad|>",  "<fim_pad>",
                                                      "<|file_sep|>",       "<file_sep>",   "▁<EOT>",
                                                      "<|file_separator|>", "<|repo_name|>"};
    size_t count = 0;
    for (size_t i = 0; model->tokenizer && i < COUNT(ends); i++)
        if (has_token(model, ends[i])) ids[count++] = tokenizer_find(model->tokenizer, ends[i]);
    return count;
}

static gesso_status add_token(prompt *p, int32_t id, gesso_error *err) {
    if (!ARRAY_RESERVE(p->tokens.ids, p->tokens.capacity, p->tokens.count + 1)) return error_no_memory(err);
    p->tokens.ids[p->tokens.count++] = id;
    return GESSO_OK;
}

/* A marker, if there is one, and a text. Source code may well spell a special token, which stays text. */
static gesso_status add_section(const gesso_model *model, const char *marker, const char *text, size_t length,
                                prompt *p, gesso_error *err) {
    if (marker) TRY(add_token(p, tokenizer_find(model->tokenizer, marker), err));
    TRY(prompt_check_length(model, length, p, err));
    return tokenizer_encode_quoting(model->tokenizer, text ? text : "", length, &(text_range){0, length}, 1, &p->tokens,
                                    err);
}

static gesso_status add_string(const gesso_model *model, const char *marker, const json_t *text, prompt *p,
                               gesso_error *err) {
    return add_section(model, marker, json_string_value(text), json_string_length(text), p, err);
}

static gesso_status add_files(const gesso_model *model, const char *marker, const json_t *files, prompt *p,
                              gesso_error *err) {
    buffer text = {0};
    gesso_status status = GESSO_OK;
    for (size_t i = 0; i < json_array_size(files) && status == GESSO_OK; i++) {
        const json_t *file = json_array_get(files, i);
        buffer_truncate(&text, 0);
        buffer_printf(&text, "%s\n%s\n", json_text(file, "filename"), json_text(file, "text"));
        status = text.failed ? error_no_memory(err) : add_section(model, marker, text.data, text.length, p, err);
    }
    buffer_free(&text);
    if (status != GESSO_OK || !marker || !json_array_size(files)) return status;
    return add_section(model, marker, "\n", 1, p, err); /* the file in hand, which has no name */
}

gesso_status prompt_from_infill(const gesso_model *model, const infill *parts, prompt *out, gesso_error *err) {
    const infill_tokens *t = tokens_of(model);
    if (!t)
        return error_set(err, GESSO_UNSUPPORTED,
                         "this model has no tokens for fill-in-the-middle, so it takes no suffix");
    const int32_t bos = tokenizer_bos(model->tokenizer);
    if (bos != NO_TOKEN) TRY(add_token(out, bos, err));
    TRY(add_files(model, has_token(model, t->file) ? t->file : NULL, parts->files, out, err));
    if (!t->middle) TRY(add_string(model, t->suffix, parts->suffix, out, err));
    TRY(add_string(model, t->prefix, parts->prefix, out, err));
    if (t->middle) TRY(add_string(model, t->suffix, parts->suffix, out, err));
    return add_string(model, t->middle, parts->middle, out, err);
}
