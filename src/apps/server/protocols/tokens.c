/* The routes that show a prompt and run no model: /tokenize, /detokenize and /apply-template, in llama.cpp's and vLLM's
 * spellings at once; and the two protocols' counts of input tokens. */

#include "apps/server/protocols/chat_input.h"
#include "apps/server/protocols/messages_input.h"
#include "apps/server/protocols/responses_input.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"
#include "base/utf8.h"

/* NULL if the request is refused. */
static gesso_prompt *prepare(exchange *x, gesso_prompt_options options) {
    gesso_prompt *p = NULL;
    gesso_error err;
    settings_refuse_unsupported(&x->refusal, x->body);
    if (!x->refusal.status && gesso_prompt_new(x->served->model, &options, &p, &err) != GESSO_OK)
        refuse_error(&x->refusal, &err);
    return p;
}

/* Takes the reference to the chat. */
static gesso_prompt *prepare_chat(exchange *x, json_t *chat) {
    gesso_prompt *p = prepare(x, GESSO_PROMPT_OPTIONS(.chat_value = chat));
    json_decref(chat);
    return p;
}

static void answer_count(exchange *x, json_t *chat, const char *object) {
    gesso_prompt *p = prepare_chat(x, chat);
    answer_unless_refused(x,
                          json_pack("{ss* so}", "object", object, "input_tokens", count_json(gesso_prompt_length(p))));
    gesso_prompt_free(p);
}

void route_count_tokens(exchange *x) { answer_count(x, messages_read_chat(&x->refusal, x->served, x->body), NULL); }

void route_input_tokens(exchange *x) {
    json_t *items = responses_read_items(&x->refusal, x->server->responses, x->body), *offered = json_object();
    answer_count(x, responses_read_chat(&x->refusal, x->served, x->body, items, offered), "response.input_tokens");
    json_decref(items);
    json_decref(offered);
}

void route_apply_template(exchange *x) {
    refusal *r = &x->refusal;
    buffer chat = {0};
    append_json(&chat, chat_read(r, x->served, x->body));
    settings_refuse_unsupported(r, x->body);
    if (chat.failed) refuse_no_memory(r);
    char *text = NULL;
    size_t length = 0;
    gesso_error err;
    if (!r->status && gesso_render_chat(x->served->model, chat.data, &text, &length, &err) != GESSO_OK)
        refuse_error(r, &err);
    buffer_free(&chat);
    answer_unless_refused(x, json_pack("{so}", "prompt", json_stringn(text, length)));
    gesso_free(text);
}

/* vLLM's `prompt` gets the BOS unless told not to, and llama.cpp's `content` only if told to. */
static gesso_prompt *prepare_text(exchange *x) {
    refusal *r = &x->refusal;
    const bool is_prompt = json_member(x->body, "prompt");
    const json_t *text = is_prompt ? field_string(r, x->body, "prompt") : field_string(r, x->body, "content");
    const bool special = field_flag(r, x->body, is_prompt ? "add_special_tokens" : "add_special", is_prompt);
    const bool quoted = !field_flag(r, x->body, "parse_special", true);
    if (!text) refuse_field(r, "content", "is required, or else prompt or messages");
    if (quoted && special) refuse_field(r, "parse_special", "cannot be false when special tokens are added");
    const gesso_special_tokens mode = special ? GESSO_SPECIAL_ADD : quoted ? GESSO_SPECIAL_NONE : GESSO_SPECIAL_PARSE;
    return prepare(x, GESSO_PROMPT_OPTIONS(.text = json_string_value(text), .text_length = json_string_length(text),
                                           .special_tokens = mode));
}

/* A token that is no whole text is a list of its bytes, or with `lossy` has U+FFFD. */
static json_t *piece_json(refusal *r, const gesso_model *model, int32_t id, bool lossy) {
    size_t length = 0;
    const char *bytes = gesso_token_bytes(model, id, &length);
    if (!lossy && !utf8_is_valid(bytes, length)) {
        json_t *list = json_array();
        for (size_t i = 0; i < length; i++) push(r, list, json_integer((unsigned char)bytes[i]));
        return list;
    }
    buffer text = {0};
    utf8_append_repaired(&text, bytes, length);
    json_t *piece = buffer_json(&text);
    buffer_free(&text);
    return piece;
}

void route_tokenize(exchange *x) {
    refusal *r = &x->refusal;
    const gesso_model *model = x->served->model;
    const bool with_pieces = field_flag(r, x->body, "with_pieces", false);
    json_t *ids = json_array(), *texts = field_flag(r, x->body, "return_token_strs", false) ? json_array() : NULL;
    gesso_prompt *p =
        json_member(x->body, "messages") ? prepare_chat(x, chat_read(r, x->served, x->body)) : prepare_text(x);
    for (size_t i = 0; i < gesso_prompt_length(p) && !r->status; i++) {
        const int32_t id = gesso_prompt_ids(p)[i];
        push(r, ids,
             with_pieces ? json_pack("{si so}", "id", id, "piece", piece_json(r, model, id, false)) : json_integer(id));
        if (texts) push(r, texts, piece_json(r, model, id, true));
    }
    answer_unless_refused(x, json_pack("{so so so so*}", "tokens", ids, "count", count_json(gesso_prompt_length(p)),
                                       "max_model_len", count_json(gesso_model_describe(model)->context), "token_strs",
                                       texts));
    gesso_prompt_free(p);
}

void route_detokenize(exchange *x) {
    refusal *r = &x->refusal;
    const gesso_model *model = x->served->model;
    struct {
        const int32_t *ids;
        size_t count;
    } tokens = {0};
    setting_memory list = {0};
    required(r, "tokens", json_member(x->body, "tokens"));
    field_setting(r, x->body, &(const setting){.field = "tokens", .type = SETTING_IDS}, &tokens, &list);
    /* gesso_detokenize would skip the vocabulary's padding. */
    for (size_t i = 0, length; i < tokens.count && !r->status; i++)
        if (!gesso_token_bytes(model, tokens.ids[i], &length))
            refuse(r, MHD_HTTP_BAD_REQUEST, "there is no token %d", tokens.ids[i]);
    char *text = NULL;
    size_t length = 0;
    gesso_error err;
    if (!r->status && gesso_detokenize(model, tokens.ids, tokens.count, &text, &length, &err) != GESSO_OK)
        refuse_error(r, &err);
    answer_unless_refused(
        x, json_pack("{so so}", "content", json_stringn(text, length), "prompt", json_stringn(text, length)));
    gesso_free(text);
    setting_memory_free(&list);
}
