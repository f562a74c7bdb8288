#include "workbench/data/example.h"

#include <stdlib.h>
#include <strings.h>

#include "base/size.h"
#include "base/text.h"

/* A row that is being read. */
typedef struct {
    data_file *file;
    const json_t *row;
    gesso_error *err;
} reading;

typedef struct {
    const char *key;
    json_t *value; /* NULL if the row has no such column */
} column;

static gesso_status find(const reading *r, column_role role, column *out) {
    TRY(column_find(&r->file->options.columns, r->row, role, &out->key, r->err));
    out->value = out->key ? json_member(r->row, out->key) : NULL;
    return GESSO_OK;
}

static gesso_status add_to_set(json_t *set, const char *key, gesso_error *err) {
    return json_object_get(set, key) || json_object_set_new(set, key, json_true()) == 0 ? GESSO_OK
                                                                                        : error_no_memory(err);
}

static gesso_status take(const reading *r, column c) {
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)r->row, key, value)
        if (c.value && strcasecmp(key, c.key) == 0 && value == c.value) return add_to_set(r->file->taken, key, r->err);
    return GESSO_OK;
}

static bool is_filled(const json_t *value) { return value && !json_is_text(value, ""); }
static json_t *last_of(const json_t *list) { return json_array_get(list, json_array_size(list) - 1); }

/* A table's cell holds a list as JSON. *out is NULL if the value is no list. */
static gesso_status list_of(json_t *value, json_t **out, gesso_error *err) {
    json_t *parsed = json_is_string(value) ? NULL : json_incref(value);
    if (json_is_string(value))
        TRY(json_parse_if_valid(json_string_value(value), json_string_length(value), &parsed, err));
    *out = json_is_array(parsed) ? json_incref(parsed) : NULL;
    json_decref(parsed);
    return GESSO_OK;
}

/* ---- Columns as messages ---- */

/* pandas' to_csv writes a list of messages as Python prints it, which would otherwise be learned as text. */
static gesso_status refuse_python(const reading *r, column c) {
    const char *text = json_is_string(c.value) && r->file->options.format == DATA_CSV ? json_string_value(c.value) : "";
    if (!text_starts_with(text, "[{'role': ") && !text_starts_with(text, "[{'content': ") &&
        !text_starts_with(text, "[{'from': "))
        return GESSO_OK;
    return error_set(r->err, GESSO_INVALID, "\"%s\" holds messages as Python prints them; save the rows as JSONL",
                     c.key);
}

/* A value that is no string, such as a number, stands for its JSON. */
static void append_value(buffer *out, const json_t *value) {
    if (json_is_string(value)) {
        buffer_append(out, json_string_value(value), json_string_length(value));
        return;
    }
    char *text = json_to_text(value, JSON_ENCODE_ANY | JSON_COMPACT | JSON_REAL_PRECISION(15));
    out->failed |= !text;
    buffer_append_string(out, text ? text : "");
    free(text);
}

/* A column is a list of messages, or the text of one, which `more` continues. */
static gesso_status add_column(const reading *r, json_t *messages, const char *role, column c, column more) {
    TRY(take(r, c));
    if (holds_messages(c.value)) return messages_add_list(messages, c.value, c.key, r->err);
    TRY(refuse_python(r, c));
    TRY(take(r, more));
    buffer text = {0};
    append_value(&text, c.value);
    if (is_filled(more.value) && text.length) buffer_append_string(&text, "\n\n");
    if (is_filled(more.value)) append_value(&text, more.value);
    const gesso_status status = text.failed
                                    ? error_no_memory(r->err)
                                    : messages_add_turn(messages, role, buffer_text(&text), text.length, r->err);
    buffer_free(&text);
    return status;
}

/* ---- Shapes ---- */

static gesso_status refuse_shape(const reading *r) {
    return error_set(r->err, GESSO_INVALID,
                     "no known shape has the columns %s; name them with --text-column, or --prompt-column and "
                     "--completion-column",
                     columns_of(r->row).text);
}

/* Alpaca's "input" column follows the instruction, or is the prompt if there is no other. A column that is called
 * "prompt" is taken to be complete, so no input is added to it. */
static gesso_status find_prompt(const reading *r, column *prompt, column *input) {
    const column_names *given = &r->file->options.columns;
    TRY(find(r, COLUMN_PROMPT, prompt));
    const bool complete = prompt->value && (given->of[COLUMN_PROMPT] || strcasecmp(prompt->key, "prompt") == 0);
    *input = (column){0};
    if (complete && !given->of[COLUMN_INPUT]) return GESSO_OK;
    TRY(find(r, COLUMN_INPUT, input));
    if (prompt->value) return GESSO_OK;
    *prompt = *input;
    *input = (column){0};
    return GESSO_OK;
}

static bool repeats(const json_t *conversation, const json_t *prompt) {
    for (size_t i = 0; i + 1 < json_array_size(conversation); i++)
        if (json_equal(json_member(json_array_get(conversation, i), "content"),
                       json_member(last_of(prompt), "content")))
            return true;
    return false;
}

/* Many sets give a reply as the whole conversation, of which the prompt is a part. Then its last turn is the reply. */
static gesso_status add_reply(const reading *r, json_t *prompt, column reply, example *e) {
    json_t *turns = e->side[e->sides++] = json_array();
    if (!json_array_size(prompt) && is_transcript(reply.value)) {
        TRY(take(r, reply));
        TRY(messages_add_transcript(turns, json_string_value(reply.value), r->err));
    } else if (is_message(reply.value)) {
        TRY(take(r, reply));
        TRY(messages_add(turns, reply.value, r->err));
    } else {
        TRY(add_column(r, turns, "assistant", reply, (column){0}));
    }
    e->prompt = json_array_size(prompt);
    if (message_is_from(json_array_get(turns, 0), "assistant")) {
        for (size_t i = 0; i < e->prompt; i++)
            if (json_array_insert(turns, i, json_array_get(prompt, i)) != 0) return error_no_memory(r->err);
        return GESSO_OK;
    }
    if (!message_is_from(last_of(turns), "assistant") || (e->prompt && !repeats(turns, prompt)))
        return error_set(r->err, GESSO_INVALID,
                         "\"%s\" must start with an assistant's message, or repeat the prompt and end with one",
                         reply.key);
    e->prompt = json_array_size(turns) - 1;
    return GESSO_OK;
}

/* The replies of a pair start at the first turn that the sides do not share, and at the latest with the last. */
static size_t shared_turns(const example *e) {
    const size_t most = size_min(json_array_size(e->side[0]), json_array_size(e->side[1])) - 1;
    size_t count = 0;
    while (count < most && json_equal(json_array_get(e->side[0], count), json_array_get(e->side[1], count))) count++;
    return count;
}

static size_t count_values(const json_t *value) {
    return is_message(value) || holds_messages(value) ? 0 : json_array_size(value) + json_object_size(value);
}

/* pandas' to_json writes one object of whole columns by default, which would pass for a single row. */
static gesso_status refuse_columns(const reading *r, column prompt, column reply) {
    const size_t count = count_values(prompt.value);
    if (r->file->count > 1 || !count || (reply.value && count_values(reply.value) != count)) return GESSO_OK;
    return error_set(r->err, GESSO_INVALID,
                     "\"%s\" holds a whole column; save an object for each row, as to_json(orient='records') does",
                     prompt.key);
}

static gesso_status read_replies(const reading *r, column prompt, column input, const column *replies, size_t sides,
                                 example *e) {
    TRY(refuse_columns(r, prompt, replies[0]));
    json_t *asked = json_array();
    gesso_status status = prompt.value ? add_column(r, asked, "user", prompt, input) : GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < sides; i++) status = add_reply(r, asked, replies[i], e);
    json_decref(asked);
    if (status == GESSO_OK && sides == 2) e->prompt = size_min(e->prompt, shared_turns(e));
    return status;
}

static gesso_status read_text(const reading *r, column text, example *e) {
    if (!json_is_string(text.value)) return error_set(r->err, GESSO_INVALID, "\"%s\" must be a string", text.key);
    TRY(refuse_python(r, text));
    e->side[e->sides++] = json_incref(text.value);
    return take(r, text);
}

static gesso_status read_preference(const reading *r, const column replies[2], example *e) {
    e->shape = "preference";
    for (size_t i = 0; i < 2; i++)
        if (!replies[i].value)
            return error_set(r->err, GESSO_INVALID, "\"%s\" needs \"%s\" beside it", replies[!i].key,
                             column_role_name(i ? COLUMN_REJECTED : COLUMN_CHOSEN));
    column prompt, input;
    TRY(find_prompt(r, &prompt, &input));
    if (!prompt.value && is_message(replies[0].value)) TRY(find(r, COLUMN_MESSAGES, &prompt));
    if (prompt.value || !json_is_string(replies[0].value) || is_transcript(replies[0].value))
        return read_replies(r, prompt, input, replies, 2, e);
    TRY(read_text(r, replies[0], e));
    return read_text(r, replies[1], e);
}

static gesso_status read_conversation(const reading *r, column c, example *e) {
    TRY(refuse_python(r, c));
    e->shape = "messages";
    e->side[e->sides++] = json_array();
    json_t *list = NULL;
    TRY(list_of(c.value, &list, r->err));
    const gesso_status status =
        json_array_size(list)
            ? messages_add_list(e->side[0], list, c.key, r->err)
            : error_set(r->err, GESSO_INVALID, "\"%s\" must be a list of one or more messages", c.key);
    json_decref(list);
    return status == GESSO_OK ? take(r, c) : status;
}

/* A conversation that has a system turn of its own keeps it. */
static gesso_status read_setting(const reading *r, example *e) {
    column system, tools;
    TRY(find(r, COLUMN_SYSTEM, &system));
    TRY(find(r, COLUMN_TOOLS, &tools));
    if (is_filled(tools.value)) TRY(list_of(tools.value, &e->tools, r->err));
    if (is_filled(tools.value) && !e->tools)
        return error_set(r->err, GESSO_INVALID, "\"%s\" must be a list", tools.key);
    TRY(tools_wrap_functions(e->tools, r->err));
    TRY(take(r, tools));
    if (system.value && !json_is_string(system.value))
        return error_set(r->err, GESSO_INVALID, "\"%s\" must be a string", system.key);
    if (message_is_from(json_array_get(e->side[0], 0), "system")) return GESSO_OK;
    TRY(take(r, system));
    if (!is_filled(system.value)) return GESSO_OK;
    for (size_t i = 0; i < e->sides; i++)
        if (json_array_insert_new(e->side[i], 0, json_pack("{ss sO}", "role", "system", "content", system.value)) != 0)
            return error_no_memory(r->err);
    e->prompt++;
    return GESSO_OK;
}

/* Columns that the user named come first. Then the richer shape wins, unless only a text is wanted. */
static gesso_status read_columns(const reading *r, bool wants_text, example *e) {
    const char *const *given = r->file->options.columns.of;
    const bool named_exchange = given[COLUMN_COMPLETION], named_chat = given[COLUMN_MESSAGES];
    column text, replies[2], chat = {0}, prompt, input;
    TRY(find(r, COLUMN_TEXT, &text));
    const bool named_other = named_exchange || named_chat || given[COLUMN_PROMPT];
    if (given[COLUMN_TEXT] || (wants_text && text.value && !named_other)) return read_text(r, text, e);
    TRY(find(r, COLUMN_CHOSEN, &replies[0]));
    TRY(find(r, COLUMN_REJECTED, &replies[1]));
    if (!named_exchange && !named_chat && (replies[0].value || replies[1].value)) return read_preference(r, replies, e);
    if (named_chat || !named_other) TRY(find(r, COLUMN_MESSAGES, &chat));
    if (chat.value) return read_conversation(r, chat, e);
    TRY(find(r, COLUMN_COMPLETION, &replies[0]));
    if (!replies[0].value && text.value && !named_other) return read_text(r, text, e);
    TRY(find_prompt(r, &prompt, &input));
    if (!prompt.value && text.value && !named_other) return read_text(r, text, e);
    if (!prompt.value || !(replies[0].value || wants_text)) return refuse_shape(r);
    e->shape = "prompt-completion";
    if (replies[0].value) return read_replies(r, prompt, input, replies, 1, e);
    TRY(refuse_columns(r, prompt, replies[0]));
    e->shape = "text";
    return add_column(r, e->side[e->sides++] = json_array(), "user", prompt, input);
}

static gesso_status read_row(data_file *f, json_t *row, bool wants_text, example *e, gesso_error *err) {
    const reading r = {f, row, err};
    if (!json_is_object(row)) {
        for (column_role role = 0; role < COLUMN_ROLES; role++)
            if (f->options.columns.of[role])
                return error_set(err, GESSO_INVALID, "the row has no columns; for a table, give --data-format csv");
        if (json_is_array(row)) return read_conversation(&r, (column){"the row", row}, e);
        return read_text(&r, (column){"the row", row}, e);
    }
    TRY(read_columns(&r, wants_text, e));
    if (json_is_array(e->side[0])) TRY(read_setting(&r, e));
    const char *key;
    const json_t *value;
    json_object_foreach (row, key, value) TRY(add_to_set(f->seen, key, err));
    return add_to_set(f->shapes, e->shape, err);
}

static gesso_status read_example(data_file *f, size_t index, bool wants_text, example *out, gesso_error *err) {
    *out = (example){.shape = "text"};
    json_t *row = NULL;
    TRY(data_file_row(f, index, &row, err));
    const gesso_status status = read_row(f, row, wants_text, out, err);
    json_decref(row);
    return data_file_blame(f, index, status, err);
}

gesso_status example_read(data_file *f, size_t index, example *out, gesso_error *err) {
    return read_example(f, index, false, out, err);
}

void example_free(example *e) {
    json_decref(e->side[0]);
    json_decref(e->side[1]);
    json_decref(e->tools);
    *e = (example){0};
}

gesso_status example_read_text(data_file *f, size_t index, json_t **out, gesso_error *err) {
    *out = NULL;
    example e;
    gesso_status status = read_example(f, index, true, &e, err);
    if (status == GESSO_OK && e.sides == 2)
        status = data_file_blame(
            f, index, error_set(err, GESSO_INVALID, "a preference has two texts; choose with --text-column"), err);
    if (status == GESSO_OK && json_is_string(e.side[0])) {
        *out = json_incref(e.side[0]);
    } else if (status == GESSO_OK) {
        buffer text = {0};
        messages_append_text(&text, e.side[0], json_array_size(e.side[0]));
        if (text.failed || !(*out = json_stringn(buffer_text(&text), text.length))) status = error_no_memory(err);
        buffer_free(&text);
    }
    example_free(&e);
    return status;
}
