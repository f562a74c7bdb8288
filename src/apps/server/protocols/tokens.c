/* The routes that show a prompt and run no model: /tokenize, /detokenize and /apply-template, in llama.cpp's and vLLM's
 * spellings at once; and the two protocols' counts of input tokens. */
#include <stdlib.h>

#include "api/chat/chat_model.h"
#include "apps/server/protocols/chat_input.h"
#include "apps/server/protocols/messages_input.h"
#include "apps/server/protocols/responses_input.h"
#include "apps/server/protocols/sampling_fields.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"

typedef gesso_status prompt_maker(const gesso_model *model, const json_t *chat, prompt *out, gesso_error *err);

/* Takes the reference to the chat. */
static prompt prompt_of(exchange *x, prompt_maker *make, json_t *chat) {
    prompt p = {0};
    gesso_error err;
    settings_refuse_unsupported(&x->refusal, x->body);
    if (!x->refusal.status && make(x->server->served.model, chat, &p, &err) != GESSO_OK)
        refuse_error(&x->refusal, &err);
    json_decref(chat);
    return p;
}

static void answer_count(exchange *x, json_t *chat, const char *object) {
    prompt p = prompt_of(x, prompt_from_chat, chat);
    answer_unless_refused(x, json_pack("{ss* so}", "object", object, "input_tokens", count_json(p.tokens.count)));
    prompt_free(&p);
}

void route_count_tokens(exchange *x) {
    answer_count(x, messages_read_chat(&x->refusal, &x->server->served, x->body), NULL);
}

void route_input_tokens(exchange *x) {
    json_t *items = responses_read_items(&x->refusal, x->server->responses, x->body), *offered = json_object();
    answer_count(x, responses_read_chat(&x->refusal, &x->server->served, x->body, items, offered),
                 "response.input_tokens");
    json_decref(items);
    json_decref(offered);
}

void route_apply_template(exchange *x) {
    prompt p = prompt_of(x, prompt_render, chat_read(&x->refusal, &x->server->served, x->body));
    answer_unless_refused(x, json_pack("{so}", "prompt", buffer_json(&p.text)));
    prompt_free(&p);
}

static const tokenizer *need_tokenizer(exchange *x) {
    gesso_error err;
    if (chat_model_need_tokenizer(x->server->served.model, &err) != GESSO_OK) refuse_error(&x->refusal, &err);
    return x->server->served.model->tokenizer;
}

/* vLLM's `prompt` gets the BOS unless told not to, and llama.cpp's `content` only if told to. */
static prompt tokenize_text(exchange *x, const tokenizer *t) {
    refusal *r = &x->refusal;
    const bool is_prompt = json_member(x->body, "prompt");
    const json_t *text = is_prompt ? field_string(r, x->body, "prompt") : field_string(r, x->body, "content");
    const bool special = field_flag(r, x->body, is_prompt ? "add_special_tokens" : "add_special", is_prompt);
    const text_range all = {0, json_string_length(text)};
    const bool quoted = !field_flag(r, x->body, "parse_special", true);
    prompt p = {0};
    gesso_error err;
    settings_refuse_unsupported(r, x->body);
    if (!text) refuse_field(r, "content", "is required, or else prompt or messages");
    if (quoted && special) refuse_field(r, "parse_special", "cannot be false when special tokens are added");
    if (r->status) return p;
    const char *bytes = json_string_value(text);
    if ((special ? tokenizer_encode_sequence(t, bytes, all.end, &p.tokens, &err)
                 : tokenizer_encode_quoting(t, bytes, all.end, &all, quoted, &p.tokens, &err)) != GESSO_OK)
        refuse_error(r, &err);
    return p;
}

/* A token that is no whole text is a list of its bytes, or with `lossy` has U+FFFD. */
static json_t *piece_json(refusal *r, const tokenizer *t, int32_t id, bool lossy) {
    size_t length = 0;
    const char *bytes = tokenizer_bytes(t, id, &length);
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
    const tokenizer *t = need_tokenizer(x);
    const bool with_pieces = field_flag(r, x->body, "with_pieces", false);
    json_t *ids = json_array(), *texts = field_flag(r, x->body, "return_token_strs", false) ? json_array() : NULL;
    prompt p = json_member(x->body, "messages")
                   ? prompt_of(x, prompt_from_chat, chat_read(r, &x->server->served, x->body))
                   : tokenize_text(x, t);
    for (size_t i = 0; i < p.tokens.count && !r->status; i++) {
        const int32_t id = p.tokens.ids[i];
        push(r, ids,
             with_pieces ? json_pack("{si so}", "id", id, "piece", piece_json(r, t, id, false)) : json_integer(id));
        if (texts) push(r, texts, piece_json(r, t, id, true));
    }
    answer_unless_refused(
        x, json_pack("{so so so so*}", "tokens", ids, "count", count_json(p.tokens.count), "max_model_len",
                     count_json(engine_info(x->server->served.model->engine)->context), "token_strs", texts));
    prompt_free(&p);
}

void route_detokenize(exchange *x) {
    refusal *r = &x->refusal;
    const tokenizer *t = need_tokenizer(x);
    size_t count = 0;
    required(r, "tokens", json_member(x->body, "tokens"));
    int32_t *ids = field_token_ids(r, x->body, "tokens", SIZE_MAX, &count);
    buffer text = {0};
    gesso_error err;
    if (!r->status && tokenizer_decode(t, ids, count, &text, &err) != GESSO_OK) refuse_error(r, &err);
    answer_unless_refused(x, json_pack("{so so}", "content", buffer_json(&text), "prompt", buffer_json(&text)));
    buffer_free(&text);
    free(ids);
}
