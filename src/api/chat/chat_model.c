#include "api/chat/chat_model.h"

#include <stdlib.h>
#include <string.h>

#include "api/chat/parts.h"

size_t tokens_within(const tokenizer *t, const token_list *tokens, size_t bytes) {
    size_t count = 0;
    for (size_t length = 0; count < tokens->count; count++, bytes -= length) {
        tokenizer_bytes(t, tokens->ids[count], &length);
        if (length > bytes) break;
    }
    return count;
}

static gesso_status place_images(const gesso_model *model, const image_marks *marks, prompt *out, gesso_error *err) {
    if (!marks->parts) return GESSO_OK;
    const image_format *format = NULL;
    TRY(engine_image_format(model->engine, &format, err));
    TRY(gesso_model_supports(model, GESSO_FEATURE_TEXT, err));
    size_t length = 0;
    const char *spelling = tokenizer_bytes(model->tokenizer, format->soft_id, &length);
    out->image_parts = json_incref(marks->parts);
    return image_marks_resolve(marks, spelling, length, &out->text, &out->image_ranges, &out->image_range_count, err);
}

gesso_status prompt_render(const gesso_model *model, const json_t *chat, prompt *out, gesso_error *err) {
    if (!model->template) return chat_model_lacks(&model->no_template, err);
    conversation prepared;
    const history_rule history = engine_info(model->engine)->image_tokens ? HISTORY_SEEING : HISTORY_BLIND;
    TRY(conversation_prepare(chat, model->traits, history, &prepared, err));
    out->is_chat = true;
    out->chat = json_incref((json_t *)chat);
    out->tools = json_incref(prepared.tools);
    gesso_status status = conversation_render(&prepared, &out->text, err);
    if (status == GESSO_OK && model->needs_points)
        out->preamble_bytes = conversation_preamble_bytes(&prepared, &out->text);
    if (status == GESSO_OK) status = place_images(model, &prepared.images, out, err);
    conversation_free(&prepared);
    return status;
}

gesso_status prompt_add_image(prompt *p, const image_format *format, const image *picture, gesso_error *err) {
    token_list *tokens = &p->tokens;
    if (!ARRAY_RESERVE(tokens->ids, tokens->capacity, tokens->count + picture->tokens + 2) ||
        !ARRAY_RESERVE(p->images, p->image_capacity, p->image_count + 1))
        return error_no_memory(err);
    tokens->ids[tokens->count++] = format->begin_id;
    p->images[p->image_count++] = (placed_image){image_retain(picture), tokens->count};
    for (size_t i = 0; i < picture->tokens; i++) tokens->ids[tokens->count++] = format->soft_id;
    tokens->ids[tokens->count++] = format->end_id;
    return GESSO_OK;
}

static gesso_status add_image_part(const gesso_model *model, const json_t *part, prompt *out, gesso_error *err) {
    const image_format *format = NULL;
    const image *picture = NULL;
    TRY(engine_image_format(model->engine, &format, err));
    gesso_status status = image_from_part(part, model->fetching, format->budget, &picture, err);
    if (status == GESSO_OK)
        status = prompt_add_image(out, format, picture, err);
    else if (status != GESSO_NO_MEMORY && status != GESSO_BUSY && part_is_replayed(part))
        status = tokenizer_encode(model->tokenizer, IMAGE_NOTE, strlen(IMAGE_NOTE), false, &out->tokens, err);
    if (status != GESSO_OK) error_prefix(err, "image %zu", out->image_count + 1);
    image_release(picture);
    return status;
}

gesso_status prompt_check_length(const gesso_model *model, size_t bytes, const prompt *p, gesso_error *err) {
    const size_t fewest = p->tokens.count + tokenizer_fewest_tokens(model->tokenizer, bytes);
    if (!p->most_tokens || fewest <= p->most_tokens) return GESSO_OK;
    return error_set(err, GESSO_TOO_LONG, "prompt is too long: at least %zu tokens > %zu maximum", fewest,
                     p->most_tokens);
}

gesso_status prompt_from_chat(const gesso_model *model, const json_t *chat, prompt *out, gesso_error *err) {
    TRY(gesso_model_supports(model, GESSO_FEATURE_TEXT, err));
    TRY(prompt_render(model, chat, out, err));
    TRY(prompt_check_length(model, out->text.length, out, err));
    const char *text = buffer_text(&out->text);
    size_t done = 0;
    for (size_t i = 0; i < out->image_range_count; i++) {
        const image_range *range = &out->image_ranges[i];
        TRY(tokenizer_encode(model->tokenizer, text + done, range->start - done, false, &out->tokens, err));
        TRY(add_image_part(model, range->part, out, err));
        done = range->end;
    }
    TRY(tokenizer_encode(model->tokenizer, text + done, out->text.length - done, false, &out->tokens, err));
    out->preamble_tokens = tokens_within(model->tokenizer, &out->tokens, out->preamble_bytes);
    return GESSO_OK;
}

gesso_status prompt_from_text(const gesso_model *model, const char *text, size_t length, prompt *out,
                              gesso_error *err) {
    TRY(gesso_model_supports(model, GESSO_FEATURE_TEXT, err));
    TRY(prompt_check_length(model, length, out, err));
    return tokenizer_encode_sequence(model->tokenizer, text, length, &out->tokens, err);
}

void prompt_free(prompt *p) {
    free(p->tokens.ids);
    buffer_free(&p->text);
    json_decref(p->chat);
    json_decref(p->tools);
    for (size_t i = 0; i < p->image_count; i++) image_release(p->images[i].image);
    free(p->images);
    json_decref(p->image_parts);
    free(p->image_ranges);
    *p = (prompt){0};
}
