/* The public functions on text. */
#include <stdlib.h>
#include <string.h>

#include "api/chat/chat_model.h"

/* Hands the buffer's memory to the caller if all went well. */
static gesso_status give_text(gesso_status status, buffer *from, char **text, size_t *length, gesso_error *err) {
    if (status == GESSO_OK && !buffer_reserve(from, 0)) status = error_no_memory(err);
    if (status != GESSO_OK) buffer_free(from);
    *text = from->data;
    if (length) *length = from->length;
    *from = (buffer){0};
    return status;
}

gesso_status gesso_tokenize(const gesso_model *model, const char *text, size_t length, bool add_special, int32_t **ids,
                            size_t *count, gesso_error *err) {
    token_list tokens = {0};
    gesso_status status = gesso_model_supports(model, GESSO_FEATURE_TEXT, err);
    if (status == GESSO_OK) status = tokenizer_encode(model->tokenizer, text, length, add_special, &tokens, err);
    if (status != GESSO_OK) {
        free(tokens.ids);
        tokens = (token_list){0};
    }
    *ids = tokens.ids;
    *count = tokens.count;
    return status;
}

gesso_status gesso_detokenize(const gesso_model *model, const int32_t *ids, size_t count, char **text, size_t *length,
                              gesso_error *err) {
    const size_t vocabulary = engine_info(model->engine)->vocabulary;
    gesso_status status = gesso_model_supports(model, GESSO_FEATURE_TEXT, err);
    detokenizer decoder = {.tokenizer = model->tokenizer};
    buffer out = {0};
    /* A model's vocabulary may be padded beyond its tokenizer's, and a draft may hold any id of it. */
    for (size_t i = 0; status == GESSO_OK && i < count; i++) {
        if ((size_t)ids[i] < vocabulary)
            detokenizer_push(&decoder, ids[i], &out);
        else
            status = error_set(err, GESSO_INVALID, "token id %d is outside the vocabulary of %zu", ids[i], vocabulary);
    }
    if (status == GESSO_OK) detokenizer_flush(&decoder, &out);
    return give_text(status, &out, text, length, err);
}

gesso_status gesso_render_chat(const gesso_model *model, const char *chat, char **text, size_t *length,
                               gesso_error *err) {
    json_t *parsed = NULL;
    prompt p = {0};
    gesso_status status = json_parse(chat, chat ? strlen(chat) : 0, "chat", &parsed, err);
    if (status == GESSO_OK) status = prompt_render(model, parsed, &p, err);
    status = give_text(status, &p.text, text, length, err);
    prompt_free(&p);
    json_decref(parsed);
    return status;
}

const char *gesso_token_bytes(const gesso_model *model, int32_t id, size_t *length) {
    *length = 0;
    if (!model->tokenizer || (size_t)id >= tokenizer_size(model->tokenizer)) return NULL;
    return tokenizer_bytes(model->tokenizer, id, length);
}

bool gesso_token_is_special(const gesso_model *model, int32_t id) {
    return model->tokenizer && tokenizer_is_special(model->tokenizer, id);
}

void gesso_free(void *memory) { free(memory); }
