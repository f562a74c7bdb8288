/* POST /v1/decisions: OpenAI's shape for the work of /v1/systemone. The body is reworded as that route's, and the
 * answers are reworded back. */
#include <stdio.h>
#include <string.h>

#include "apps/server/client_watch.h"
#include "apps/server/routes.h"
#include "base/size.h"

enum { QUESTIONS_MAX = 400, QUESTIONS_AT_ONCE = 256, CHOICES_MAX = 255 };
enum { PREDICATE, CHOICE, SCORE };

static const char question_types[] = "predicate|choice|score";

/* ---- The input ---- */

static void append_part(refusal *r, const char *field, json_t *part, json_t *images, buffer *out) {
    if (has_type(part, "input_image")) {
        push(r, images, json_incref(required(r, "image_url", field_string(r, part, "image_url"))));
        buffer_printf(out, "[image %zu]", json_array_size(images));
    } else if (has_type(part, "input_json")) {
        append_json(out, json_incref(required(r, "data", json_member(part, "data"))));
    } else if (has_type(part, "input_text") || has_type(part, "output_text") || has_type(part, "refusal")) {
        const char *key = has_type(part, "refusal") ? "refusal" : "text";
        const json_t *text = required(r, key, field_string(r, part, key));
        buffer_append(out, json_string_value(text), json_string_length(text));
    } else {
        refuse_field(r, field, "has a part of the type \"%.40s\", which is neither text, JSON nor an image",
                     json_text(part, "type"));
    }
}

/* A member that is a string or a list of parts, as one text. Its images move to `images`, and leave their numbers. */
static json_t *text_of(refusal *r, const json_t *object, const char *field, json_t *images) {
    json_t *given = required(r, field, json_member(object, field));
    if (json_is_string(given)) return json_incref(given);
    if (!json_is_array(given)) refuse_field(r, field, "must be a string or a list of parts");
    buffer joined = {0};
    for (size_t i = 0; i < json_array_size(given) && !r->status; i++) {
        if (i) buffer_append_byte(&joined, '\n');
        append_part(r, field, json_array_get(given, i), images, &joined);
    }
    json_t *text = joined.failed ? NULL : buffer_json(&joined);
    buffer_free(&joined);
    return text;
}

/* `calls` has the names of the calls so far, by their ids. */
static json_t *item_json(refusal *r, const json_t *item, json_t *calls, json_t *images) {
    const int type = field_choice(
        r, item, "type", "message|function_call|custom_tool_call|function_call_output|custom_tool_call_output");
    if (type <= 0) {
        if (field_choice(r, item, "role", "user|assistant|system|developer") < 0) required(r, "role", NULL);
        return json_pack("{sO so}", "role", json_member(item, "role"), "content", text_of(r, item, "content", images));
    }
    const char *id = field_word(r, item, "call_id");
    if (!id) return required(r, "call_id", NULL);
    if (has_type(item, "function_call") || has_type(item, "custom_tool_call")) {
        json_t *name = required(r, "name", field_string(r, item, "name"));
        put(r, calls, id, json_incref(name));
        const char *field = has_type(item, "function_call") ? "arguments" : "input";
        return json_pack("{sO sO}", "call", name, field, required(r, field, field_string(r, item, field)));
    }
    if (!json_member(calls, id)) refuse_field(r, "call_id", "\"%.100s\" is that of no earlier call", id);
    return json_pack("{sO so}", "result_of", json_member(calls, id), "output", text_of(r, item, "output", images));
}

/* One message of the user is its text, and a conversation is a list. */
static json_t *read_state(refusal *r, const json_t *body, json_t *images) {
    json_t *input = required(r, "input", json_member(body, "input"));
    if (json_is_string(input)) return json_incref(input);
    if (!json_array_size(input)) refuse_field(r, "input", "must be a string, or a list of one item or more");
    json_t *items = json_array(), *calls = json_object();
    for (size_t i = 0; i < json_array_size(input) && !r->status; i++)
        push(r, items, item_json(r, json_array_get(input, i), calls, images));
    const json_t *first = json_array_get(items, 0);
    const bool is_lone = json_array_size(items) == 1 && string_is(json_member(first, "role"), "user");
    json_t *state = json_incref(is_lone ? json_member(first, "content") : items);
    json_decref(items);
    json_decref(calls);
    return state;
}

/* ---- Questions ---- */

/* What the model is shown for a value. A boolean stays distinct from the string that spells it. */
static const char *choice_name(const json_t *choices, const json_t *value) {
    if (!json_is_boolean(value)) return json_string_value(value);
    const char *word = json_is_true(value) ? "true" : "false";
    for (size_t i = 0; i < json_array_size(choices); i++)
        if (string_is(json_member(json_array_get(choices, i), "value"), word))
            return json_is_true(value) ? "true (the boolean)" : "false (the boolean)";
    return word;
}

static json_t *read_choices(refusal *r, const json_t *question) {
    const json_t *choices = required(r, "choices", field_array(r, question, "choices"));
    if (json_array_size(choices) < 2 || json_array_size(choices) > CHOICES_MAX)
        refuse_field(r, "choices", "must list from 2 to %d", CHOICES_MAX);
    json_t *criteria = json_object();
    for (size_t i = 0; i < json_array_size(choices) && !r->status; i++) {
        const json_t *option = json_array_get(choices, i), *value = required(r, "value", json_member(option, "value"));
        const char *name = json_is_boolean(value) ? choice_name(choices, value) : field_word(r, option, "value");
        json_t *description = field_string(r, option, "description");
        if (r->status) break;
        if (json_object_get(criteria, name)) refuse_field(r, "choices", "has the value \"%.100s\" twice", name);
        put(r, criteria, name, description ? json_incref(description) : json_null());
    }
    return criteria;
}

static json_t *read_levels(refusal *r, const json_t *question) {
    const json_t *levels = required(r, "levels", field_array(r, question, "levels"));
    if (!json_array_size(levels)) refuse_field(r, "levels", "must not be empty");
    json_t *criteria = json_array();
    for (size_t i = 0; i < json_array_size(levels) && !r->status; i++) {
        const json_t *level = json_array_get(levels, i);
        const char *label = field_word(r, level, "label"), *description = field_word(r, level, "description");
        if (!label) required(r, "label", NULL);
        push(r, criteria,
             description && *description ? json_pack("s++", label, ": ", description) : json_string(label));
    }
    return criteria;
}

static json_t *read_question(refusal *r, const json_t *given, json_t *images) {
    const int type = field_choice(r, given, "type", question_types);
    if (type < 0) required(r, "type", NULL);
    field_string(r, given, "name");
    json_t *instructions = text_of(r, given, "instructions", images);
    json_t *criteria = type == CHOICE ? read_choices(r, given) : type == SCORE ? read_levels(r, given) : NULL;
    return json_pack("{ss so so*}", "type", type == PREDICATE ? "noul" : json_text(given, "type"), "instructions",
                     instructions, "criteria", criteria);
}

/* ---- Answers ---- */

static void add_choice(refusal *r, const json_t *choices, const json_t *found, json_t *answer) {
    json_t *probabilities = json_array();
    for (size_t i = 0; i < json_array_size(choices); i++) {
        json_t *value = json_member(json_array_get(choices, i), "value");
        const char *name = choice_name(choices, value);
        if (string_is(json_member(found, "choice"), name)) put(r, answer, "choice", json_incref(value));
        push(r, probabilities,
             json_pack("{sO sf}", "value", value, "probability",
                       json_figure(json_member(found, "probabilities"), name)));
    }
    put(r, answer, "probabilities", probabilities);
}

static void add_score(refusal *r, const json_t *levels, const json_t *found, json_t *answer) {
    json_t *probabilities = json_array();
    for (size_t i = 0; i < json_array_size(levels); i++) {
        char level[24];
        snprintf(level, sizeof level, "%zu", i);
        push(r, probabilities,
             json_pack("{so sO sf}", "value", count_json(i), "label", json_member(json_array_get(levels, i), "label"),
                       "probability", json_figure(json_member(found, "probabilities"), level)));
    }
    put(r, answer, "score", json_real(json_figure(found, "score")));
    put(r, answer, "probabilities", probabilities);
}

static json_t *reword_answer(refusal *r, const json_t *question, const json_t *found) {
    json_t *answer =
        json_pack("{sO sO?}", "type", json_member(question, "type"), "name", json_member(question, "name"));
    const int type = field_choice(r, question, "type", question_types);
    if (type == CHOICE) add_choice(r, json_member(question, "choices"), found, answer);
    if (type == SCORE) add_score(r, json_member(question, "levels"), found, answer);
    if (type == PREDICATE)
        put(r, answer, "probability", json_real(json_figure(found, "noul")));
    else
        put(r, answer, "confidence", json_real(json_figure(found, "confidence")));
    return answer;
}

/* Asks the questions from `first` on, as many as one decision takes, and appends their answers. */
static void decide(exchange *x, json_t *request, const json_t *reworded, size_t first, json_t *answers) {
    refusal *r = &x->refusal;
    const size_t end = size_min(first + QUESTIONS_AT_ONCE, json_array_size(reworded));
    json_t *questions = json_object(), *reply = NULL;
    char key[24];
    for (size_t i = first; i < end; i++) {
        snprintf(key, sizeof key, "%zu", i);
        put(r, questions, key, json_incref(json_array_get(reworded, i)));
    }
    put(r, request, "questions", questions);
    if (r->status) return;

    client_watch client = client_watch_of(x);
    const gesso_decide_options options = GESSO_DECIDE_OPTIONS(.request_value = request, .model_name = x->served->name,
                                                              .progress = {client_is_waiting, &client});
    gesso_decision *d = NULL;
    gesso_error err;
    gesso_status status = gesso_decide_detailed(x->served->model, &options, &d, &err);
    if (status == GESSO_OK) status = json_parse(d->json, d->json_length, "the decision", &reply, &err);
    if (status == GESSO_OK)
        exchange_count_tokens(x, d->input_tokens, 0, d->output_tokens);
    else
        client_refuse(&client, r, &err);
    for (size_t i = first; i < end && !r->status; i++) {
        snprintf(key, sizeof key, "%zu", i);
        push(r, answers,
             reword_answer(r, json_array_get(json_member(x->body, "questions"), i),
                           json_member(json_member(reply, "answers"), key)));
    }
    json_decref(reply);
    gesso_free(d);
}

static json_t *usage_json(const request_record *counted) {
    const size_t input = counted->prompt_tokens, output = counted->generated_tokens;
    return json_pack("{so s{si si} so s{so} so}", "input_tokens", count_json(input), "input_tokens_details",
                     "cached_tokens", 0, "cache_write_tokens", 0, "output_tokens", count_json(output),
                     "output_tokens_details", "reasoning_tokens", count_json(output), "total_tokens",
                     count_json(input + output));
}

void route_decisions(exchange *x) {
    refusal *r = &x->refusal;
    const json_t *given = required(r, "questions", field_array(r, x->body, "questions"));
    const size_t count = json_array_size(given);
    if (!count || count > QUESTIONS_MAX) refuse_field(r, "questions", "must list from 1 to %d", QUESTIONS_MAX);
    json_t *request = json_object(), *images = json_array(), *reworded = json_array(), *answers = json_array();
    put(r, request, "state", read_state(r, x->body, images));
    for (size_t i = 0; i < count && !r->status; i++)
        push(r, reworded, read_question(r, json_array_get(given, i), images));
    if (json_array_size(images)) put(r, request, "images", json_incref(images));
    for (size_t first = 0; first < count && !r->status; first += QUESTIONS_AT_ONCE)
        decide(x, request, reworded, first, answers);
    answer_unless_refused(x, json_pack("{so so so}", "model", text_json(x->served->name), "answers", answers, "usage",
                                       usage_json(&x->record)));
    json_decref(request);
    json_decref(images);
    json_decref(reworded);
}
