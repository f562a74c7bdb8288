#include "api/decide/shape.h"

#include <math.h>
#include <string.h>

#include "base/size.h"
#include "base/utf8.h"

enum { ECHO_DEPTH = 4, ECHO_ITEMS = 20, ECHO_CHARACTERS = 500, FAULTS_MAX = 1024 };

/* ---- Faults ---- */

/* As much of a value as is worth sending back. */
static json_t *echo_of(json_t *value, size_t depth) {
    if (json_is_string(value)) {
        const char *text = json_string_value(value);
        size_t bytes = 0;
        int32_t code = 0;
        for (size_t i = 0; i < ECHO_CHARACTERS && bytes < json_string_length(value); i++)
            bytes += utf8_decode(text + bytes, json_string_length(value) - bytes, &code);
        return json_stringn(text, bytes);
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
typedef struct place {
    json_t *faults;
    const struct place *parent;
    const char *key; /* or NULL, for `index` */
    size_t index;
    json_t *value; /* NULL if it is absent */
} place;

static place member_of(const place *p, const char *key) {
    return (place){p->faults, p, key, 0, json_object_get(p->value, key)};
}

static place item_of(const place *p, size_t index) {
    return (place){p->faults, p, NULL, index, json_array_get(p->value, index)};
}

static json_t *path_to(const place *p) {
    json_t *path = p->parent ? path_to(p->parent) : json_array();
    json_array_append_new(path, p->key ? json_string(p->key) : json_integer((json_int_t)p->index));
    return path;
}

static void fault(const place *p, const char *type, const char *message) {
    if (json_array_size(p->faults) == FAULTS_MAX) return;
    const bool missing = !p->value && p->parent;
    json_array_append_new(p->faults, json_pack("{ss so ss so}", "type", missing ? "missing" : type, "loc", path_to(p),
                                               "msg", missing ? "Field required" : message, "input",
                                               echo_of(missing ? p->parent->value : p->value, 0)));
}

/* ---- Kinds of field. Each that is needed is reported as missing if it is absent. ---- */

static bool is_given(place p) { return p.value && !json_is_null(p.value); }

static void need_string(place p) {
    if (!json_is_string(p.value)) fault(&p, "string_type", "Input should be a valid string");
}

static bool need_object(place p) {
    if (!json_is_object(p.value)) fault(&p, "dict_type", "Input should be a valid dictionary");
    return json_is_object(p.value);
}

static bool need_array(place p) {
    if (!json_is_array(p.value)) fault(&p, "list_type", "Input should be a valid list");
    return json_is_array(p.value);
}

static void need_description(place p) {
    if (!json_is_object(p.value) && !json_is_array(p.value)) need_string(p);
}

static void allow_description(place p) {
    if (is_given(p)) need_description(p);
}

static void allow_integer(place p, int least, int most) {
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

int shape_question_type(const json_t *question) {
    const json_t *type = json_object_get(question, "type");
    for (size_t i = 0; i < COUNT(type_names); i++)
        if (json_string_length(type) == strlen(type_names[i]) && !strcmp(json_string_value(type), type_names[i]))
            return (int)i;
    return -1;
}

static void check_noul(place criteria) {
    if (!is_given(criteria) || !need_object(criteria)) return;
    allow_description(member_of(&criteria, "true"));
    allow_description(member_of(&criteria, "false"));
}

static void check_choice(place criteria) {
    const char *name = NULL;
    const json_t *description = NULL;
    need_object(criteria);
    json_object_foreach (criteria.value, name, description) allow_description(member_of(&criteria, name));
}

static void check_score(place criteria) {
    if (need_array(criteria) && !json_array_size(criteria.value))
        fault(&criteria, "too_short", "List should have at least 1 item after validation, not 0");
    for (size_t i = 0; i < json_array_size(criteria.value); i++) need_description(item_of(&criteria, i));
}

static void check_question(place p) {
    static void (*const check_criteria[])(place) = {check_noul, check_choice, check_score};
    const int type = shape_question_type(p.value);
    if (need_object(p) && type < 0) need_string(member_of(&p, "type"));
    if (type < 0) return;
    const place typed = {p.faults, &p, type_names[type], 0, p.value}; /* the type is a step of the path */
    allow_description(member_of(&typed, "instructions"));
    check_criteria[type](member_of(&typed, "criteria"));
}

static void check_questions(place p) {
    if (need_object(p) && !json_object_size(p.value))
        fault(&p, "too_short", "Dictionary should have at least 1 item after validation, not 0");
    const char *id = NULL;
    const json_t *question = NULL;
    json_object_foreach (p.value, id, question) check_question(member_of(&p, id));
}

static void check_images(place p) {
    if (is_given(p)) need_array(p);
    for (size_t i = 0; i < json_array_size(p.value); i++) {
        const place item = item_of(&p, i);
        if (json_is_object(item.value)) need_string(member_of(&item, "content_type"));
        need_string(json_is_object(item.value) ? member_of(&item, "base64") : item);
    }
}

static void check_assets(place p) {
    if (is_given(p)) need_object(p);
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach (p.value, name, value) {
        const place asset = member_of(&p, name);
        if (need_object(asset)) need_string(member_of(&asset, "data_base64"));
    }
}

json_t *shape_faults(json_t *body) {
    const place top = {.faults = json_array(), .key = "body", .value = body};
    if (!need_object(top)) return top.faults;
    need_string(member_of(&top, "model"));
    need_description(member_of(&top, "state"));
    check_questions(member_of(&top, "questions"));
    allow_integer(member_of(&top, "steps"), 1, 8);
    allow_integer(member_of(&top, "samples"), 1, 32);
    allow_integer(member_of(&top, "think"), 0, 4096);
    const place sequential = member_of(&top, "sequential");
    if (is_given(sequential) && !json_is_boolean(sequential.value))
        fault(&sequential, "bool_type", "Input should be a valid boolean");
    check_images(member_of(&top, "images"));
    check_assets(member_of(&top, "assets"));
    return top.faults;
}
