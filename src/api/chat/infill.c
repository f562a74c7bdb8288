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

gesso_status infill_check(const gesso_model *model, gesso_error *err) {
    if (tokens_of(model)) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "this model has no tokens for fill-in-the-middle, so it takes no suffix");
}

static gesso_status add_token(const gesso_model *model, const char *text, token_list *out, gesso_error *err) {
    return tokens_append(out, &(int32_t){tokenizer_find(model->tokenizer, text)}, 1, err);
}

gesso_status infill_append_ends(const gesso_model *model, token_list *out, gesso_error *err) {
    static const char *const ends[] = {"<|endoftext|>", "<|fim_pad|>", "<fim_pad>",          "<|file_sep|>",
                                       "<file_sep>",    "▁<EOT>",      "<|file_separator|>", "<|repo_name|>"};
    for (size_t i = 0; i < COUNT(ends); i++)
        if (has_token(model, ends[i])) TRY(add_token(model, ends[i], out, err));
    return GESSO_OK;
}

/* A marker, if there is one, and a text. Source code may well spell a special token, which stays text. */
static gesso_status add_section(const gesso_model *model, const char *marker, const char *text, size_t length,
                                prompt *p, gesso_error *err) {
    if (marker) TRY(add_token(model, marker, &p->tokens, err));
    TRY(prompt_check_length(model, length, p, err));
    return tokenizer_encode_quoting(model->tokenizer, text ? text : "", length, &(text_range){0, length}, 1, &p->tokens,
                                    err);
}

static gesso_status add_files(const gesso_model *model, const char *marker, const gesso_prompt_options *o, prompt *p,
                              gesso_error *err) {
    buffer text = {0};
    gesso_status status = GESSO_OK;
    for (size_t i = 0; i < o->file_count && status == GESSO_OK; i++) {
        const gesso_file *file = &o->files[i];
        buffer_truncate(&text, 0);
        buffer_printf(&text, "%s\n%s\n", file->name ? file->name : "", file->text ? file->text : "");
        status = text.failed ? error_no_memory(err) : add_section(model, marker, text.data, text.length, p, err);
    }
    buffer_free(&text);
    if (status != GESSO_OK || !marker || !o->file_count) return status;
    return add_section(model, marker, "\n", 1, p, err); /* opens the file that is being edited, which has no name */
}

gesso_status prompt_from_infill(const gesso_model *model, const gesso_prompt_options *o, prompt *out,
                                gesso_error *err) {
    const infill_tokens *t = tokens_of(model);
    if (!t) return infill_check(model, err);
    out->is_infill = true;
    const int32_t bos = tokenizer_bos(model->tokenizer);
    if (bos != NO_TOKEN) TRY(tokens_append(&out->tokens, &bos, 1, err));
    TRY(add_files(model, has_token(model, t->file) ? t->file : NULL, o, out, err));
    if (!t->middle) TRY(add_section(model, t->suffix, o->suffix, o->suffix_length, out, err));
    TRY(add_section(model, t->prefix, o->text, o->text_length, out, err));
    if (t->middle) TRY(add_section(model, t->suffix, o->suffix, o->suffix_length, out, err));
    return add_section(model, t->middle, o->middle, o->middle_length, out, err);
}
