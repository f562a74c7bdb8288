/* The public functions on prepared prompts. */
#include <stdlib.h>
#include <string.h>

#include "api/chat/infill.h"
#include "api/options.h"

static size_t length_of(const char *text, size_t given) { return text && !given ? strlen(text) : given; }

static gesso_status fill(const gesso_model *model, const gesso_prompt_options *o, prompt *p, gesso_error *err) {
    if (o->ids) return tokens_append(&p->tokens, o->ids, o->id_count, err);
    if (o->chat_value) return prompt_from_chat(model, o->chat_value, p, err);
    if (o->suffix) return prompt_from_infill(model, o, p, err);
    if (o->chat) {
        json_t *chat = NULL;
        TRY(json_parse(o->chat, strlen(o->chat), "chat", &chat, err));
        const gesso_status status = prompt_from_chat(model, chat, p, err);
        json_decref(chat);
        return status;
    }
    if (o->special_tokens == GESSO_SPECIAL_ADD) return prompt_from_text(model, o->text, o->text_length, p, err);
    TRY(gesso_model_supports(model, GESSO_FEATURE_TEXT, err));
    TRY(prompt_check_length(model, o->text_length, p, err));
    return tokenizer_encode_quoting(model->tokenizer, o->text, o->text_length, &(text_range){0, o->text_length},
                                    o->special_tokens == GESSO_SPECIAL_NONE, &p->tokens, err);
}

gesso_status gesso_prompt_new(const gesso_model *model, const gesso_prompt_options *options, gesso_prompt **out,
                              gesso_error *err) {
    *out = NULL;
    gesso_prompt_options o = {0};
    TRY(options_adopt(&o, sizeof o, options, "prompt options", err));
    if ((o.chat != NULL) + (o.chat_value != NULL) + (o.text != NULL) + (o.ids != NULL) != 1)
        return error_set(err, GESSO_INVALID, "a prompt needs exactly one of chat, chat_value, text and ids");
    if (o.suffix ? !o.text : o.middle || o.file_count)
        return error_set(err, GESSO_INVALID, "fill-in-the-middle needs both text and suffix");
    if (o.file_count && !o.files) return error_set(err, GESSO_INVALID, "files is NULL, but its count is not 0");
    o.text_length = length_of(o.text, o.text_length);
    o.suffix_length = length_of(o.suffix, o.suffix_length);
    o.middle_length = length_of(o.middle, o.middle_length);

    prompt *p = calloc(1, sizeof *p);
    if (!p) return error_no_memory(err);
    p->most_tokens = o.max_tokens;
    gesso_status status = fill(model, &o, p, err);
    /* Coding agents look for these words, and then shorten their history. */
    if (status == GESSO_OK && o.max_tokens && p->tokens.count > o.max_tokens)
        status = error_set(err, GESSO_TOO_LONG, "prompt is too long: %zu tokens > %zu maximum", p->tokens.count,
                           o.max_tokens);
    if (status == GESSO_OK)
        *out = p;
    else
        gesso_prompt_free(p);
    return status;
}

size_t gesso_prompt_length(const gesso_prompt *prepared) { return prepared ? prepared->tokens.count : 0; }

const int32_t *gesso_prompt_ids(const gesso_prompt *prepared) { return prepared->tokens.ids; }

void gesso_prompt_free(gesso_prompt *prepared) {
    if (prepared) prompt_free(prepared);
    free(prepared);
}
