/* Rows written again in their plainest shape, so that the shape that they came in makes no difference. */
#include "workbench/data/example.h"

#include <strings.h>

/* Messages [first, end) as a list, or just the text of a lone one of this role. NULL if memory runs out. */
static json_t *turns_json(const json_t *messages, size_t first, size_t end, const char *role) {
    json_t *message = json_array_get(messages, first), *content = json_member(message, "content");
    if (end == first + 1 && message_is_from(message, role) && json_object_size(message) == 2 && json_is_string(content))
        return json_incref(content);
    json_t *list = json_array();
    for (size_t i = first; i < end; i++) json_push(&list, json_incref(json_array_get(messages, i)));
    return list;
}

static json_t *reply_json(const example *e, size_t side) {
    return turns_json(e->side[side], e->prompt, json_array_size(e->side[side]), "assistant");
}

static bool prompt_has_replies(const example *e) {
    for (size_t i = 0; i < e->prompt; i++)
        if (message_is_from(json_array_get(e->side[0], i), "assistant")) return true;
    return false;
}

json_t *example_json(const example *e) {
    if (json_is_string(e->side[0]))
        return e->sides == 1 ? json_pack("{sO}", "text", e->side[0])
                             : json_pack("{sO sO}", "chosen", e->side[0], "rejected", e->side[1]);
    if (e->sides == 1 && !prompt_has_replies(e))
        return json_pack("{sO sO*}", "messages", e->side[0], "tools", e->tools);
    json_t *prompt = turns_json(e->side[0], 0, e->prompt, "user");
    if (e->sides == 1)
        return json_pack("{so so sO*}", "prompt", prompt, "completion", reply_json(e, 0), "tools", e->tools);
    return json_pack("{so so so sO*}", "prompt", prompt, "chosen", reply_json(e, 0), "rejected", reply_json(e, 1),
                     "tools", e->tools);
}

/* ---- States ---- */

/* A text is itself, and one exchange is a prompt and a completion. NULL if memory runs out. */
static json_t *state_json(example *e) {
    json_t *turns = e->side[0];
    if (e->sides == 2) return example_json(e);
    if (json_is_string(turns)) return json_incref(turns);
    const bool exchange = json_array_size(turns) == 2 && message_is_from(json_array_get(turns, 0), "user") &&
                          message_is_from(json_array_get(turns, 1), "assistant");
    if (!exchange) return json_pack("{sO sO*}", "messages", turns, "tools", e->tools);
    return json_pack("{so so sO*}", "prompt", turns_json(turns, 0, 1, "user"), "completion",
                     turns_json(turns, 1, 2, "assistant"), "tools", e->tools);
}

/* ShareGPT's turns keep only their speaker and text. */
static bool has_annotated_turn(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_member(json_array_get(list, i), "from") && json_object_size(json_array_get(list, i)) > 2) return true;
    return false;
}

/* Whether a question could ask about something that the example lacks. A context is joined to its prompt there, and a
 * value with parts of its own becomes text. */
static bool says_more(const json_t *row, const json_t *taken) {
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)row, key, value) {
        if (json_is_null(value)) continue;
        const bool has_parts = json_is_object(value) || (json_is_array(value) && !holds_messages(value));
        if (!json_object_get(taken, key) || strcasecmp(key, "context") == 0 || has_annotated_turn(value) ||
            (has_parts && strcasecmp(key, "tools") != 0))
            return true;
    }
    return has_annotated_turn(row);
}

/* *out stays NULL if the row is no known shape, or more than one. */
static gesso_status make_plain(data_file *file, size_t index, const json_t *row, json_t **out, gesso_error *err) {
    data_file trial = *file; /* with sets of its own, which tell what was taken from this row alone */
    trial.taken = json_object();
    trial.shapes = json_object();
    example e;
    gesso_error why;
    const gesso_status read = example_read(&trial, index, &e, &why);
    bool failed = read == GESSO_NO_MEMORY;
    if (read == GESSO_OK && !says_more(row, trial.taken))
        failed = !(*out = state_json(&e)) || json_object_update(file->shapes, trial.shapes) != 0;
    example_free(&e);
    json_decref(trial.taken);
    json_decref(trial.shapes);
    return failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status state_read(data_file *file, size_t index, bool as_written, json_t **out, gesso_error *err) {
    json_t *row = *out = NULL;
    TRY(data_file_row(file, index, &row, err));
    gesso_status status = as_written ? GESSO_OK : make_plain(file, index, row, out, err);
    const char *key;
    const json_t *value;
    json_object_foreach (row, key, value)
        if (json_object_set_new(file->taken, key, json_true()) != 0) status = error_no_memory(err);
    if (!*out) *out = json_incref(row);
    json_decref(row);
    return json_keep_if_ok(status, out);
}
