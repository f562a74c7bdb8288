/* Checks the shape of a decision's body. Faults are reported as pydantic reports them, since clients parse those. */
#include <math.h>

#include "api/decide/decision.h"
#include "base/size.h"
#include "base/utf8.h"

enum { ECHO_DEPTH = 4, ECHO_ITEMS = 20, ECHO_CHARACTERS = 500, FAULTS_MAX = 1024 };

/* ---- Faults ---- */

/* As much of a value as is worth sending back. */
static json_t *echo_of(json_t *value, size_t depth) {
    if (json_is_string(value)) {
        const char *text = json_string_value(value);
        return json_stringn(text, utf8_offset(text, json_string_length(value), ECHO_CHARACTERS));
    }
    if (!json_is_object(value) && !json_is_array(value)) return json_incref(value);
    if (depth == ECHO_DEPTH) return json_string("...");
    json_t *echo = json_is_array(value) ? json_array() : json_object(), *member = NULL;
    for (size_t i = 0; i < size_min(json_array_size(value), ECHO_ITEMS); i++)
        json_array_append_new(echo, echo_of(json_array_get(value, i), depth + 1));
    const char *key = NULL;
    json_object_foreach (value, key, member)
        if (json_object_size(echo) < ECHO_ITEMS) json_object_set_new(echo, key, echo_of(member, depth + 1));
    return echo;
}

/* A value, and the way to it. */
typedef struct body_field {
    json_t *faults;
    const struct body_field *parent;
    const char *key; /* or NULL, for `index` */
    size_t index;
    json_t *value; /* NULL if it is absent */
} body_field;

static body_field member_of(const body_field *p, const char *key) {
    return (body_field){p->faults, p, key, 0, json_object_get(p->value, key)};
}

static body_field item_of(const body_field *p, size_t index) {
    return (body_field){p->faults, p, NULL, index, json_array_get(p->value, index)};
}

static json_t *path_to(const body_field *p) {
    json_t *path = p->parent ? path_to(p->parent) : json_array();
    json_array_append_new(path, p->key ? json_string(p->key) : json_integer((json_int_t)p->index));
    return path;
}

static void fault(const body_field *p, const char *type, const char *message) {
    if (json_array_size(p->faults) == FAULTS_MAX) return;
    const bool missing = !p->value && p->parent;
    json_array_append_new(p->faults, json_pack("{ss so ss so}", "type", missing ? "missing" : type, "loc", path_to(p),
                                               "msg", missing ? "Field required" : message, "input",
                                               echo_of(missing ? p->parent->value : p->value, 0)));
}

/* ---- Kinds of field. Each that is needed is reported as missing if it is absent. ---- */

static bool is_given(body_field p) { return p.value && !json_is_null(p.value); }

static void need_string(body_field p) {
    if (!json_is_string(p.value)) fault(&p, "string_type", "Input should be a valid string");
}

static bool need_object(body_field p) {
    if (!json_is_object(p.value)) fault(&p, "dict_type", "Input should be a valid dictionary");
    return json_is_object(p.value);
}

static bool need_array(body_field p) {
    if (!json_is_array(p.value)) fault(&p, "list_type", "Input should be a valid list");
    return json_is_array(p.value);
}

static void need_description(body_field p) {
    if (!json_is_object(p.value) && !json_is_array(p.value)) need_string(p);
}

static void allow_description(body_field p) {
    if (is_given(p)) need_description(p);
}

static void allow_integer(body_field p, int least, int most) {
    if (!is_given(p)) return;
    const double number = json_number_value(p.value);
    const bool low = number < least;
    char message[64];
    snprintf(message, sizeof message, "Input should be %s than or equal to %d", low ? "greater" : "less",
             low ? least : most);
    if (!json_is_number(p.value) || number != floor(number))
        fault(&p, "int_type", "Input should be a valid integer");
    else if (low || number > most)
        fault(&p, low ? "greater_than_equal" : "less_than_equal", message);
}

/* ---- The body ---- */

static const char *const type_names[] = {"noul", "choice", "score"};

int shape_question_type(const json_t *given) {
    for (size_t i = 0; i < COUNT(type_names); i++)
        if (json_is_text(json_member(given, "type"), type_names[i])) return (int)i;
    return -1;
}

static void check_noul(body_field criteria) {
    if (!is_given(criteria) || !need_object(criteria)) return;
    allow_description(member_of(&criteria, "true"));
    allow_description(member_of(&criteria, "false"));
}

static void check_choice(body_field criteria) {
    const char *name = NULL;
    const json_t *description = NULL;
    need_object(criteria);
    json_object_foreach (criteria.value, name, description) allow_description(member_of(&criteria, name));
}

static void check_score(body_field criteria) {
    if (need_array(criteria) && !json_array_size(criteria.value))
        fault(&criteria, "too_short", "List should have at least 1 item after validation, not 0");
    for (size_t i = 0; i < json_array_size(criteria.value); i++) need_description(item_of(&criteria, i));
}

static void check_question(body_field p) {
    static void (*const check_criteria[])(body_field) = {check_noul, check_choice, check_score};
    const int type = shape_question_type(p.value);
    if (need_object(p) && type < 0) need_string(member_of(&p, "type"));
    if (type < 0) return;
    const body_field typed = {p.faults, &p, type_names[type], 0, p.value}; /* the type is a step of the path */
    allow_description(member_of(&typed, "instructions"));
    check_criteria[type](member_of(&typed, "criteria"));
}

static void check_questions(body_field p) {
    if (need_object(p) && !json_object_size(p.value))
        fault(&p, "too_short", "Dictionary should have at least 1 item after validation, not 0");
    const char *id = NULL;
    const json_t *given = NULL;
    json_object_foreach (p.value, id, given) check_question(member_of(&p, id));
}

static void check_images(body_field p) {
    if (is_given(p)) need_array(p);
    for (size_t i = 0; i < json_array_size(p.value); i++) {
        const body_field item = item_of(&p, i);
        if (json_is_object(item.value)) need_string(member_of(&item, "content_type"));
        need_string(json_is_object(item.value) ? member_of(&item, "base64") : item);
    }
}

static void check_assets(body_field p) {
    if (is_given(p)) need_object(p);
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach (p.value, name, value) {
        const body_field asset = member_of(&p, name);
        if (need_object(asset)) need_string(member_of(&asset, "data_base64"));
    }
}

json_t *shape_faults(json_t *body) {
    const body_field top = {.faults = json_array(), .key = "body", .value = body};
    if (!need_object(top)) return top.faults;
    need_string(member_of(&top, "model"));
    need_description(member_of(&top, "state"));
    check_questions(member_of(&top, "questions"));
    allow_integer(member_of(&top, "steps"), 1, 8);
    allow_integer(member_of(&top, "samples"), 1, 32);
    allow_integer(member_of(&top, "think"), 0, 4096);
    const body_field sequential = member_of(&top, "sequential");
    if (is_given(sequential) && !json_is_boolean(sequential.value))
        fault(&sequential, "bool_type", "Input should be a valid boolean");
    check_images(member_of(&top, "images"));
    check_assets(member_of(&top, "assets"));
    return top.faults;
}
