/* Turns rows into tokens, so that each reply is learned after just the prompt that it would be served with. */
#include "workbench/train/examples.h"

#include <stdlib.h>
#include <string.h>

#include "api/chat/conversation.h"
#include "base/size.h"
#include "text/reply/reply.h"
#include "workbench/data/example.h"

typedef struct {
    const spelling *how;
    template_traits traits;
    int32_t thought_open, thought_close; /* or NO_TOKEN */
    size_t max_length;
    example_list *out;
    token_list prompt, history, whole[2];

    /* The turns so far that share one sequence. */
    token_list joined;
    bool *learned;
    size_t learned_capacity, joined_prompt;
} reader;

/* ---- One reply ---- */

/* The first `count` messages, as the server would render them. */
static gesso_status render(const reader *r, const example *e, const json_t *messages, size_t count, bool to_answer,
                           token_list *out, gesso_error *err) {
    out->count = 0;
    json_t *some = json_array();
    for (size_t i = 0; i < count; i++) json_push(&some, json_incref(json_array_get(messages, i)));
    json_t *chat = json_pack("{so sO* sb}", "messages", some, "tools", e->tools, "add_generation_prompt", to_answer);
    conversation c = {0};
    buffer text = {0};
    gesso_status status = chat ? conversation_prepare(chat, r->traits, HISTORY_STRICT, &c, err) : error_no_memory(err);
    json_decref(chat);
    TRY(status);
    status = c.images.parts ? error_set(err, GESSO_UNSUPPORTED, "training takes no images")
                            : conversation_render(&c, &text, err);
    if (status == GESSO_OK)
        status = tokenizer_encode(r->how->tokenizer, buffer_text(&text), text.length, false, out, err);
    buffer_free(&text);
    conversation_free(&c);
    return status;
}

static size_t shared_start(const token_list *a, const token_list *b) {
    size_t count = 0;
    while (count < size_min(a->count, b->count) && a->ids[count] == b->ids[count]) count++;
    return count;
}

/* Puts the prompt in place of the first `replaced` tokens of `whole`. */
static gesso_status splice_prompt(const token_list *prompt, size_t replaced, token_list *whole, gesso_error *err) {
    const size_t reply = whole->count - replaced;
    if (!ARRAY_RESERVE(whole->ids, whole->capacity, prompt->count + reply)) return error_no_memory(err);
    memmove(whole->ids + prompt->count, whole->ids + replaced, reply * sizeof *whole->ids);
    memcpy(whole->ids, prompt->ids, prompt->count * sizeof *whole->ids);
    whole->count = prompt->count + reply;
    return GESSO_OK;
}

static bool ends_in_empty_thought(const reader *r, size_t from) {
    size_t close = from;
    while (close < r->prompt.count && r->prompt.ids[close] != r->thought_close) close++;
    return close < r->prompt.count && r->prompt.ids[from] == r->thought_open;
}

/* Where in `whole` the longest ending of the prompt ends; the last such place, or 0 if there is none. */
static size_t find_prompt_end(const token_list *prompt, const token_list *whole) {
    size_t best = 0, longest = 1;
    for (size_t end = 1; end <= whole->count; end++) {
        size_t run = 0;
        while (run < size_min(end, prompt->count) && whole->ids[end - 1 - run] == prompt->ids[prompt->count - 1 - run])
            run++;
        if (run >= longest) best = end;
        longest = size_max(longest, run);
    }
    return best;
}

/* The messages from `answer` up to `end` are the reply, and follow r->prompt. A template may write the prompt
 * differently once it is answered: Gemma 4's drops the empty thought that ends it, and Mistral's the system text, which
 * it puts in the last turn. A reply that was learned after that would not come after the prompt that is served. */
static gesso_status spell_chat(reader *r, const example *e, const json_t *messages, size_t answer, size_t end,
                               token_list *whole, gesso_error *err) {
    TRY(render(r, e, messages, end, false, whole, err));
    r->prompt.count = 0;
    if (answer) TRY(render(r, e, messages, answer, true, &r->prompt, err));
    const size_t shared = shared_start(&r->prompt, whole);
    if (shared == r->prompt.count) return GESSO_OK;
    if (ends_in_empty_thought(r, shared)) return splice_prompt(&r->prompt, shared, whole, err);
    TRY(render(r, e, messages, answer, false, &r->history, err));
    const size_t replaced = shared < shared_start(&r->prompt, &r->history) ? find_prompt_end(&r->prompt, whole) : 0;
    return replaced > shared ? splice_prompt(&r->prompt, replaced, whole, err) : GESSO_OK;
}

/* The first `prompt_bytes` of the text become r->prompt, and all of it `whole`, with an end token. */
static gesso_status spell_plainly(reader *r, const char *text, size_t prompt_bytes, size_t length, token_list *whole,
                                  gesso_error *err) {
    if (r->how->end_token == NO_TOKEN) return error_set(err, GESSO_UNSUPPORTED, "the model names no end token");
    r->prompt.count = whole->count = 0;
    TRY(tokenizer_encode_sequence(r->how->tokenizer, text, prompt_bytes, &r->prompt, err));
    TRY(tokenizer_encode_sequence(r->how->tokenizer, text, length, whole, err));
    if (!length || (whole->count && whole->ids[whole->count - 1] == r->how->end_token)) return GESSO_OK;
    if (!ARRAY_RESERVE(whole->ids, whole->capacity, whole->count + 1)) return error_no_memory(err);
    whole->ids[whole->count++] = r->how->end_token;
    return GESSO_OK;
}

static gesso_status spell_text(reader *r, const json_t *text, token_list *whole, gesso_error *err) {
    return spell_plainly(r, json_string_value(text), 0, json_string_length(text), whole, err);
}

/* Without a template, one exchange is plain text: any system text and a blank line, the prompt, and the reply. */
static gesso_status spell_reply(reader *r, const example *e, const json_t *messages, size_t answer, size_t end,
                                token_list *whole, gesso_error *err) {
    if (r->how->template) return spell_chat(r, e, messages, answer, end, whole, err);
    const json_t *reply = json_member(json_array_get(messages, answer), "content");
    const size_t opening = message_is_from(json_array_get(messages, 0), "system") ? 2 : 1;
    if (answer != opening || end != answer + 1 || !json_is_string(reply) || e->tools)
        return error_set(err, GESSO_UNSUPPORTED,
                         "the model has no chat template; name one, or give rows of plain text or of one exchange");
    buffer text = {0};
    messages_append_text(&text, messages, answer);
    const size_t prompt_bytes = text.length;
    buffer_append(&text, json_string_value(reply), json_string_length(reply));
    const gesso_status status = text.failed
                                    ? error_no_memory(err)
                                    : spell_plainly(r, buffer_text(&text), prompt_bytes, text.length, whole, err);
    buffer_free(&text);
    return status;
}

/* ---- Rows ---- */

static gesso_status add(const reader *r, const whole_sequence *sides, size_t count, gesso_error *err) {
    for (const whole_sequence *s = sides; s < sides + count; s++)
        for (size_t i = 0; i < s->length; i++)
            if ((size_t)s->ids[i] >= r->how->vocabulary)
                return error_set(err, GESSO_INVALID, "token %d is outside the model's vocabulary", s->ids[i]);
    return examples_add(r->out, sides, r->max_length, err);
}

static whole_sequence after_prompt(const reader *r, const token_list *whole) {
    return (whole_sequence){whole->ids, whole->count, shared_start(&r->prompt, whole), NULL};
}

static gesso_status add_joined(reader *r, gesso_error *err) {
    const whole_sequence s = {r->joined.ids, r->joined.count, r->joined_prompt, r->learned};
    r->joined.count = 0;
    return s.length ? add(r, &s, 1, err) : GESSO_OK;
}

/* A turn whose prompt starts with all of the sequence so far continues that, which spares a pass over the history. A
 * diffusion model learns each reply on a canvas of its own. */
static gesso_status join_turn(reader *r, gesso_error *err) {
    const whole_sequence turn = after_prompt(r, r->whole);
    if (r->out->block || r->joined.count > turn.prompt || shared_start(&r->joined, r->whole) < r->joined.count)
        TRY(add_joined(r, err));
    if (!r->joined.count) r->joined_prompt = turn.prompt;
    if (!ARRAY_RESERVE(r->joined.ids, r->joined.capacity, turn.length) ||
        !ARRAY_RESERVE(r->learned, r->learned_capacity, turn.length))
        return error_no_memory(err);
    for (; r->joined.count < turn.length; r->joined.count++) {
        r->joined.ids[r->joined.count] = turn.ids[r->joined.count];
        r->learned[r->joined.count] = r->joined.count >= turn.prompt;
    }
    return GESSO_OK;
}

/* OpenAI's format leaves a turn out with a weight of 0. */
static bool is_learned(const json_t *message) {
    const json_t *weight = json_member(message, "weight");
    const bool empty = json_is_text(json_member(message, "content"), "") && !json_member(message, "tool_calls");
    return message_is_from(message, "assistant") && !empty && !(json_is_number(weight) && !json_number_value(weight));
}

static bool follows_empty_question(const json_t *messages, size_t turn) {
    const json_t *before = json_array_get(messages, turn - 1);
    return message_is_from(before, "user") && json_is_text(json_member(before, "content"), "");
}

static gesso_status add_turns(reader *r, const example *e, gesso_error *err) {
    for (size_t turn = e->prompt; turn < json_array_size(e->side[0]); turn++) {
        if (!is_learned(json_array_get(e->side[0], turn))) continue;
        if (r->how->template && follows_empty_question(e->side[0], turn)) continue;
        TRY(spell_reply(r, e, e->side[0], turn, turn + 1, r->whole, err));
        TRY(join_turn(r, err));
        if (r->prompt.count >= r->max_length) break; /* no later turn would fit either */
    }
    return add_joined(r, err);
}

static gesso_status add_pair(reader *r, const example *e, gesso_error *err) {
    whole_sequence sides[2];
    for (size_t i = 0; i < 2; i++) {
        if (json_is_string(e->side[i]))
            TRY(spell_text(r, e->side[i], &r->whole[i], err));
        else
            TRY(spell_reply(r, e, e->side[i], e->prompt, json_array_size(e->side[i]), &r->whole[i], err));
        sides[i] = after_prompt(r, &r->whole[i]);
    }
    /* The prompt of two plain texts is what they start with alike. */
    if (json_is_string(e->side[0])) sides[0].prompt = sides[1].prompt = shared_start(&r->whole[0], &r->whole[1]);
    return add(r, sides, 2, err);
}

/* A file of plain text becomes rows that fit. Each opens with BOS, or without one with the last token of the row
 * before, so that every token is learned once. */
static gesso_status add_windows(reader *r, gesso_error *err) {
    const int32_t bos = tokenizer_bos(r->how->tokenizer);
    for (size_t at = 0; at + 1 < r->whole->count; at += r->max_length - 1) {
        if (at) TRY(examples_end_row(r->out, err));
        if (bos != NO_TOKEN) r->whole->ids[at] = bos;
        TRY(add(r, &(whole_sequence){r->whole->ids + at, size_min(r->max_length, r->whole->count - at), 1, NULL}, 1,
                err));
    }
    return GESSO_OK;
}

static gesso_status add_row(reader *r, const example *e, bool whole_file, gesso_error *err) {
    if (e->sides == 2) return add_pair(r, e, err);
    if (json_is_array(e->side[0])) return add_turns(r, e, err);
    TRY(spell_text(r, e->side[0], r->whole, err));
    const whole_sequence text = after_prompt(r, r->whole);
    return whole_file ? add_windows(r, err) : add(r, &text, 1, err);
}

gesso_status rows_read(data_file *file, const spelling *how, size_t max_length, example_list *out, gesso_error *err) {
    reader r = {.how = how, .max_length = max_length, .out = out};
    if (how->template) {
        TRY(template_traits_probe(how->template, how->tokenizer, &r.traits, err));
        r.traits.system_in_last_turn = false; /* spell_chat splices in the prompt that is served, byte for byte */
        const reply_markers marks = reply_format_markers(r.traits.format);
        r.thought_open = marks.thought_open ? tokenizer_find(how->tokenizer, marks.thought_open) : NO_TOKEN;
        r.thought_close = marks.thought_close ? tokenizer_find(how->tokenizer, marks.thought_close) : NO_TOKEN;
    }
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < file->count; i++) {
        example e;
        status = example_read(file, i, &e, err);
        if (status == GESSO_OK)
            status = data_file_blame(file, i, add_row(&r, &e, file->options.format == DATA_TEXT, err), err);
        if (status == GESSO_OK) status = examples_end_row(out, err);
        example_free(&e);
    }
    token_list *const lists[] = {&r.prompt, &r.history, &r.whole[0], &r.whole[1], &r.joined};
    for (size_t i = 0; i < COUNT(lists); i++) free(lists[i]->ids);
    free(r.learned);
    return status;
}
