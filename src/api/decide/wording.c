#include "api/decide/wording.h"

#include <stdlib.h>
#include <string.h>

#include "base/python_json.h"
#include "base/size.h"
#include "base/text.h"
#include "text/reply/harmony.h"

enum { LINES_MAX = 10, LETTERS = 26, DECISION_TOKENS_MAX = 32768 };

/* The template renders these placeholders, and never a request's own text. */
#define SYSTEM_GAP "[the system text]"
#define STATE_GAP "[the state]"

static gesso_status encode(const wording *w, const char *text, token_list *out, gesso_error *err) {
    return tokenizer_encode(w->model->tokenizer, text, strlen(text), false, out, err);
}

/* ---- Labels ---- */

/* A to Z, a to z, and then AA to ZZ. */
static choice_label candidate_label(int n) {
    if (n < 2 * LETTERS) return (choice_label){{(char)((n < LETTERS ? 'A' : 'a') + n % LETTERS)}};
    return (choice_label){{(char)('A' + n / LETTERS - 2), (char)('A' + n % LETTERS)}};
}

/* Takes the candidates that are one token after "q1: ", each a different one. */
static gesso_status find_choice_labels(wording *w, size_t wanted, size_t *found, gesso_error *err) {
    token_list first = {0}, tried = {0};
    int32_t taken[CHOICES_MAX_PER_QUESTION];
    gesso_status status = encode(w, "q1: A", &first, err);
    for (int n = 0; status == GESSO_OK && first.count && *found < wanted && n < (LETTERS + 2) * LETTERS; n++) {
        char text[8];
        snprintf(text, sizeof text, "q1: %s", candidate_label(n).text);
        tried.count = 0;
        status = encode(w, text, &tried, err);
        const size_t last = first.count - 1;
        bool fits = tried.count == first.count && memcmp(tried.ids, first.ids, last * sizeof *first.ids) == 0;
        for (size_t i = 0; fits && i < *found; i++) fits = taken[i] != tried.ids[last];
        if (!fits) continue;
        taken[*found] = tried.ids[last];
        w->choice_labels[(*found)++] = candidate_label(n);
    }
    free(first.ids);
    free(tried.ids);
    return status;
}

static void append_label(const wording *w, const question *q, size_t label, buffer *out) {
    if (q->type == QUESTION_SCORE)
        buffer_printf(out, "%zu", label);
    else
        buffer_append_string(out, q->type == QUESTION_CHOICE ? w->choice_labels[label].text : label ? "no" : "yes");
}

static gesso_status check_questions(wording *w, gesso_error *err) {
    const decision *d = w->decision;
    size_t wanted = 0, found = 0;
    for (const question *q = d->questions; q < d->questions + d->question_count; q++)
        if (q->type == QUESTION_CHOICE) wanted = size_max(wanted, size_min(q->label_count, CHOICES_MAX_PER_QUESTION));
    TRY(find_choice_labels(w, wanted, &found, err));
    return decision_list_asked(d, found, w->asked, &w->asked_count, err);
}

/* ---- The template ---- */

/* Takes the reference to `chat`. */
static gesso_status render(const wording *w, json_t *chat, buffer *out, gesso_error *err) {
    prompt p = {0};
    const gesso_status status = chat ? prompt_render(w->model, chat, &p, err) : error_no_memory(err);
    *out = p.text;
    p.text = (buffer){0};
    prompt_free(&p);
    json_decref(chat);
    return status;
}

static gesso_status find_gap(const buffer *frame, size_t from, const char *name, text_range *gap, gesso_error *err) {
    const char *text = buffer_text(frame), *at = memmem(text + from, frame->length - from, name, strlen(name));
    if (!at) return error_set(err, GESSO_UNSUPPORTED, "this model's chat template does not show each message in turn");
    *gap = (text_range){(size_t)(at - text), (size_t)(at - text) + strlen(name)};
    return GESSO_OK;
}

/* The white space around a state is left to the template, which may trim it. */
static gesso_status make_frame(wording *w, gesso_error *err) {
    const decision *d = w->decision;
    const char *state = json_is_string(d->state) ? json_string_value(d->state) : "";
    const size_t length = json_string_length(d->state);
    const text_range core = text_trimmed(state, length);
    if (json_is_string(d->state))
        buffer_append(&w->state, state + core.start, core.end - core.start);
    else
        python_json_append(&w->state, d->state, (python_style){0});
    TRY(render(w,
               json_pack("{s[{ss ss}{ss ss%++%}] sb}", "messages", "role", "system", "content", SYSTEM_GAP, "role",
                         "user", "content", state, d->image_count ? 0 : core.start, STATE_GAP, state + core.end,
                         length - core.end, "enable_thinking", d->think > 0),
               &w->frame, err));
    TRY(find_gap(&w->frame, 0, SYSTEM_GAP, &w->system_gap, err));
    return find_gap(&w->frame, w->system_gap.end, STATE_GAP, &w->state_gap, err);
}

static gesso_status find_thought_markers(wording *w, gesso_error *err) {
    static const struct {
        const char *marker, *end_marker, *open, *close;
    } kinds[] = {{"<|channel>", "<channel|>", "<|channel>thought\n", "<channel|>"},
                 {"<think>", "</think>", "<think>\n", "</think>"},
                 {"[THINK]", "[/THINK]", "[THINK]", "[/THINK]"},
                 {"<|channel|>", "<|end|>", HARMONY_THOUGHT, HARMONY_NEXT HARMONY_ANSWER}};
    const tokenizer *t = w->model->tokenizer;
    if (w->model->format.thoughts == THOUGHTS_HARMONY && !w->decision->think)
        buffer_append_string(&w->frame, HARMONY_ANSWER);
    if (w->frame.failed) return error_no_memory(err);
    const char *ending = buffer_text(&w->frame) + w->state_gap.end;
    for (size_t i = 0; i < COUNT(kinds); i++) {
        if (tokenizer_find(t, kinds[i].marker) == NO_TOKEN || tokenizer_find(t, kinds[i].end_marker) == NO_TOKEN)
            continue;
        w->tagged = i == 1;
        w->prompt_opens_thought = text_ends_with(ending, kinds[i].open) || text_ends_with(ending, kinds[i].marker);
        w->prompt_closes_thought = strstr(ending, kinds[i].close) != NULL;
        TRY(encode(w, kinds[i].open, &w->thought_open, err));
        return encode(w, kinds[i].close, &w->thought_close, err);
    }
    return !w->decision->think ? GESSO_OK : error_set(err, GESSO_INVALID, "think needs a model with thought markers");
}

gesso_status wording_open(wording *w, const gesso_model *model, const decision *d, gesso_error *err) {
    w->model = model;
    w->decision = d;
    TRY(gesso_model_supports(model, GESSO_FEATURE_TEXT, err));
    TRY(check_questions(w, err));
    if (!w->asked_count) return GESSO_OK;
    w->indexed = w->asked_count > LINES_MAX && engine_info(model->engine)->kind == GESSO_MODEL_DIFFUSION;
    TRY(make_frame(w, err));
    return find_thought_markers(w, err);
}

void wording_free(wording *w) {
    buffer_free(&w->frame);
    buffer_free(&w->state);
    free(w->thought_open.ids);
    free(w->thought_close.ids);
}

gesso_status wording_turn_close(const wording *w, int32_t *id, gesso_error *err) {
    buffer text = {0};
    token_list after = {0};
    text_range said = {0};
    gesso_status status = render(w,
                                 json_pack("{s[{ss ss}{ss ss}] sb}", "messages", "role", "user", "content", "?", "role",
                                           "assistant", "content", STATE_GAP, "add_generation_prompt", false),
                                 &text, err);
    if (status == GESSO_OK) status = find_gap(&text, 0, STATE_GAP, &said, err);
    if (status == GESSO_OK) status = encode(w, buffer_text(&text) + said.end, &after, err);
    *id = NO_TOKEN;
    for (size_t i = after.count; i--;)
        if (tokenizer_is_special(w->model->tokenizer, after.ids[i])) *id = after.ids[i];
    buffer_free(&text);
    free(after.ids);
    if (status != GESSO_OK || *id != NO_TOKEN) return status;
    return error_set(err, GESSO_UNSUPPORTED, "this model's chat template ends a turn with no special token");
}

/* ---- The prompt ---- */

/* Appends a description between two texts, or nothing if it is empty. Returns whether it did. */
static bool describe(const char *before, const json_t *description, const char *after, buffer *out) {
    const text_range kept = text_trimmed(json_string_value(description), json_string_length(description));
    if (!description || json_is_null(description) || (json_is_string(description) && kept.start == kept.end))
        return false;
    buffer_append_string(out, before);
    if (json_is_string(description))
        buffer_append(out, json_string_value(description) + kept.start, kept.end - kept.start);
    else
        python_json_append(out, description, (python_style){0});
    buffer_append_string(out, after);
    return true;
}

static void append_question(const wording *w, size_t index, buffer *out) {
    const question *q = w->asked[index];
    buffer_printf(out, "\nQuestion q%zu: ", index + 1);
    if (!describe("", q->instructions, "\n", out)) buffer_append_string(out, "Answer about the state.\n");
    void *choice = json_object_iter(q->criteria);
    for (size_t label = 0; label < q->label_count; label++) {
        buffer_append_string(out, "  ");
        append_label(w, q, label, out);
        if (q->type == QUESTION_NOUL) {
            describe(": ", json_member(q->criteria, label ? "false" : "true"), "", out);
        } else if (q->type == QUESTION_SCORE) {
            buffer_append_string(out, ": ");
            describe("", json_array_get(q->criteria, label), "", out);
        } else {
            buffer_printf(out, ": %s", json_object_iter_key(choice));
            describe(" (", json_object_iter_value(choice), ")", out);
            choice = json_object_iter_next(q->criteria, choice);
        }
        buffer_append_byte(out, '\n');
    }
}

static void append_system_text(const wording *w, question_range listed, bool partial, buffer *out) {
    buffer_append_string(out,
                         "Answer a fixed set of questions about the state the user provides. Each question lists its "
                         "allowed answers; reply with exactly one label per question.\n");
    for (size_t i = listed.first; i < listed.end; i++) append_question(w, i, out);
    buffer_append_string(out, w->indexed
                                  ? "\nReply on one line with each question's id immediately followed by its label, "
                                    "separated by single spaces."
                                  : "\nReply with one line per question, in this order, formatted as \"id: label\".");
    if (partial)
        buffer_append_string(out, " A reply may cover only some of the questions; answer every line that is present.");
}

/* The images go between the text before the state and the state. */
static gesso_status encode_prompt(const wording *w, text_range system, text_range state, prompt *p, gesso_error *err) {
    const decision *d = w->decision;
    const tokenizer *t = w->model->tokenizer;
    const char *text = buffer_text(&p->text);
    if (!d->image_count)
        return tokenizer_encode_quoting(t, text, p->text.length, (text_range[]){system, state}, 2, &p->tokens, err);
    const image_format *format = NULL;
    TRY(engine_image_format(w->model->engine, &format, err));
    TRY(tokenizer_encode_quoting(t, text, state.start, &system, 1, &p->tokens, err));
    for (size_t i = 0; i < d->image_count; i++) TRY(prompt_add_image(p, format, d->images[i], err));
    return tokenizer_encode_quoting(t, text + state.start, p->text.length - state.start,
                                    &(text_range){0, state.end - state.start}, 1, &p->tokens, err);
}

gesso_status wording_prompt(const wording *w, question_range listed, bool partial, prompt *out, gesso_error *err) {
    const char *frame = buffer_text(&w->frame);
    buffer *text = &out->text;
    buffer_append(text, frame, w->system_gap.start);
    append_system_text(w, listed, partial, text);
    const text_range system = {w->system_gap.start, text->length};
    buffer_append(text, frame + w->system_gap.end, w->state_gap.start - w->system_gap.end);
    const text_range state = {text->length, text->length + w->state.length};
    buffer_append(text, w->state.data, w->state.length);
    buffer_append(text, frame + w->state_gap.end, w->frame.length - w->state_gap.end);
    if (text->failed || w->state.failed) return error_no_memory(err);
    TRY(encode_prompt(w, system, state, out, err));
    buffer_free(text);
    out->preamble_tokens = tokens_within(w->model->tokenizer, &out->tokens, state.start);
    if (w->decision->think && !w->prompt_opens_thought)
        TRY(tokens_append(&out->tokens, w->thought_open.ids, w->thought_open.count, err));
    return wording_check_length(w, out->tokens.count, err);
}

gesso_status wording_check_length(const wording *w, size_t tokens, gesso_error *err) {
    const size_t limit = size_min(DECISION_TOKENS_MAX, engine_info(w->model->engine)->context);
    if (tokens <= limit) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the request is %zu tokens; the limit is %zu", tokens, limit);
}

/* ---- Answers ---- */

gesso_status wording_answers(const wording *w, question_range range, const uint8_t *labels, bool joined,
                             token_list *out, gesso_error *err) {
    buffer text = {0};
    for (size_t i = range.first; i < range.end; i++) {
        if (joined || i > range.first) buffer_append_byte(&text, w->indexed ? ' ' : '\n');
        buffer_printf(&text, w->indexed ? "q%zu" : "q%zu: ", i + 1);
        append_label(w, w->asked[i], labels[i], &text);
    }
    const gesso_status status = text.failed ? error_no_memory(err) : encode(w, buffer_text(&text), out, err);
    buffer_free(&text);
    return status;
}

/* The one index at which two lists of one length differ; else SIZE_MAX. */
static size_t only_difference(const token_list *a, const token_list *b) {
    size_t differs_at = SIZE_MAX, differences = 0;
    for (size_t i = 0; a->count == b->count && i < a->count; i++)
        if (a->ids[i] != b->ids[i] && !differences++) differs_at = i;
    return differences == 1 ? differs_at : SIZE_MAX;
}

gesso_status wording_find_label(const wording *w, question_range range, const uint8_t *labels, bool joined,
                                size_t index, size_t *position, int32_t *label_ids, gesso_error *err) {
    const question *q = w->asked[index];
    uint8_t tried[QUESTIONS_MAX];
    memcpy(tried, labels, sizeof tried);
    tried[index] = 0;
    token_list first = {0}, other = {0};
    gesso_status status = wording_answers(w, range, tried, joined, &first, err);
    for (size_t label = 1; status == GESSO_OK && label < q->label_count; label++) {
        tried[index] = (uint8_t)label;
        other.count = 0;
        if ((status = wording_answers(w, range, tried, joined, &other, err)) != GESSO_OK) break;
        const size_t differs_at = only_difference(&first, &other);
        if (differs_at == SIZE_MAX || (label > 1 && differs_at != *position)) {
            status = error_labels_differ(err, q);
            break;
        }
        *position = differs_at;
        label_ids[0] = first.ids[differs_at];
        label_ids[label] = other.ids[differs_at];
    }
    free(first.ids);
    free(other.ids);
    return status;
}
