/* From a body to a decision. Faults are found in the order of TypeSafe's API, and get its messages. */
#include <nettle/sha2.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "api/decide/trained.h"
#include "base/data_url.h"
#include "base/python_json.h"
#include "base/size.h"

enum { IMAGE_BYTES_MAX = 5 << 20 };

const char *const *gesso_decide_aliases(void) {
    static const char *const aliases[] = {"jev-latest", "jev-preview", "openjev-latest", "openjev-0.1", NULL};
    return aliases;
}

static gesso_status check_types(decision *d, const json_t *body, gesso_error *err) {
    const char *id = NULL;
    const json_t *given = NULL;
    json_object_foreach (json_member(body, "questions"), id, given) {
        if (!json_object_get(given, "type") || shape_question_type(given) >= 0) continue;
        d->fault = GESSO_DECISION_FAULT_TYPE;
        return error_set(err, GESSO_INVALID, "question '%.200s': its type must be noul, choice or score", id);
    }
    return GESSO_OK;
}

static gesso_status check_shape(decision *d, json_t *body, gesso_error *err) {
    json_t *faults = shape_faults(body);
    if (!faults) return error_no_memory(err);
    if (!json_array_size(faults)) {
        json_decref(faults);
        return GESSO_OK;
    }
    d->fault = GESSO_DECISION_FAULT_FIELDS;
    d->bad_fields = faults;
    const json_t *first = json_array_get(faults, 0), *path = json_member(first, "loc");
    buffer where = {0};
    for (size_t i = 0; i < json_array_size(path); i++) {
        const json_t *step = json_array_get(path, i);
        if (json_is_string(step))
            buffer_printf(&where, i ? ".%s" : "%s", json_string_value(step));
        else
            buffer_printf(&where, "[%d]", (int)json_integer_value(step));
    }
    error_record(err, GESSO_INVALID, "%.300s: %s", buffer_text(&where), json_string_value(json_member(first, "msg")));
    buffer_free(&where);
    return GESSO_INVALID;
}

static gesso_status check_name(decision *d, const char *asked, const char *name, gesso_error *err) {
    if (name && !strcmp(asked, name)) return GESSO_OK;
    for (const char *const *alias = gesso_decide_aliases(); *alias; alias++)
        if (!strcmp(asked, *alias)) return GESSO_OK;
    d->fault = GESSO_DECISION_FAULT_MODEL;
    return error_set(err, GESSO_INVALID, "Unknown model: %.200s", asked);
}

static gesso_status read_questions(decision *d, json_t *questions, gesso_error *err) {
    if (!(d->questions = array_new(json_object_size(questions), sizeof *d->questions))) return error_no_memory(err);
    const char *id = NULL;
    const json_t *given = NULL;
    json_object_foreach (questions, id, given) {
        question *q = &d->questions[d->question_count++];
        *q = (question){.id = id,
                        .type = (question_type)shape_question_type(given),
                        .instructions = json_member(given, "instructions"),
                        .criteria = json_member(given, "criteria")};
        q->label_count = q->type == QUESTION_NOUL ? 2 : json_object_size(q->criteria) + json_array_size(q->criteria);
        if (!(q->probabilities = array_new(q->label_count + 1, sizeof *q->probabilities))) return error_no_memory(err);
        q->probabilities[0] = q->label_count == 1;
    }
    return GESSO_OK;
}

gesso_status decision_list_asked(const decision *d, size_t most_choices, question **asked, size_t *count,
                                 gesso_error *err) {
    for (question *q = d->questions; q < d->questions + d->question_count; q++) {
        if (!q->label_count)
            return error_set(err, GESSO_INVALID, "Choice question must have at least one choice: %.200s", q->id);
        if (q->type == QUESTION_CHOICE && q->label_count > most_choices)
            return error_set(err, GESSO_INVALID, "Too many choices. Must have at most %zu choices.", most_choices);
        if (q->type == QUESTION_SCORE && q->label_count > SCORE_LEVELS_MAX)
            return error_set(err, GESSO_INVALID, "Too many score levels. Must have at most %d levels.",
                             SCORE_LEVELS_MAX);
        if (q->label_count > 1) asked[(*count)++] = q;
    }
    return GESSO_OK;
}

void *question_choice(const question *q, size_t label) {
    void *choice = json_object_iter(q->criteria);
    while (label--) choice = json_object_iter_next(q->criteria, choice);
    return choice;
}

/* ---- Images ---- */

static gesso_status check_url(const json_t *url, data_url *parts, gesso_error *err) {
    static const char *const types[] = {"image/jpeg", "image/png", "image/webp", "image/gif"};
    if (!data_url_parse(json_string_value(url), json_string_length(url), parts))
        return error_set(err, GESSO_INVALID, "it must have the form data:<type>;base64,<data>");
    bool known = false;
    for (size_t i = 0; i < COUNT(types); i++)
        known |= parts->type_length == strlen(types[i]) && !strncasecmp(parts->type, types[i], parts->type_length);
    if (!known) return error_set(err, GESSO_INVALID, "its type must be image/jpeg, image/png, image/webp or image/gif");
    if (parts->base64_length > div_up(IMAGE_BYTES_MAX, 3) * 4)
        return error_set(err, GESSO_INVALID, "it is larger than %d MiB", IMAGE_BYTES_MAX >> 20);
    return GESSO_OK;
}

/* Without a format, the image is only checked as far as that takes no decoding. */
static gesso_status read_image(decision *d, json_t *given, const image_format *format, gesso_error *err) {
    const json_t *base64 = json_member(given, "base64");
    json_t *url = !base64 ? json_incref(given)
                          : json_pack("s+++%", "data:", json_string_value(json_member(given, "content_type")),
                                      ";base64,", json_string_value(base64), json_string_length(base64));
    if (json_array_append_new(d->image_urls, url) != 0) return error_no_memory(err);
    data_url parts;
    TRY(check_url(url, &parts, err));
    if (!format) return GESSO_OK;
    buffer file = {0};
    gesso_status status = base64_append_decoded(&file, parts.base64, parts.base64_length, err);
    if (status == GESSO_OK)
        status = image_new(buffer_text(&file), file.length, format->budget, &d->images[d->image_count], err);
    d->image_count += status == GESSO_OK;
    buffer_free(&file);
    return status;
}

static gesso_status read_images(decision *d, const json_t *images, const gesso_model *model, gesso_error *err) {
    if (!json_array_size(images)) return GESSO_OK;
    if (!(d->image_urls = json_array())) return error_no_memory(err);
    const image_format *format = NULL;
    if (model) engine_image_format(model->engine, &format, NULL);
    for (size_t i = 0; i < json_array_size(images); i++) {
        const gesso_status status = read_image(d, json_array_get(images, i), format, err);
        if (status != GESSO_OK) error_prefix(err, "images[%zu]", i);
        TRY(status);
    }
    if (model) TRY(engine_image_format(model->engine, &format, err));
    if (!d->think && !d->sequential) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s needs a text state; send images without it",
                     d->think ? "think" : "sequential");
}

/* ---- The whole ---- */

gesso_status decision_parse(decision *d, json_t *body, const gesso_model *model, const char *name, gesso_error *err) {
    TRY(check_types(d, body, err));
    TRY(check_shape(d, body, err));
    TRY(check_name(d, json_string_value(json_member(body, "model")), name, err));
    if (json_object_size(json_member(body, "questions")) > QUESTIONS_MAX)
        return error_set(err, GESSO_INVALID, "at most %d questions per request", QUESTIONS_MAX);
    if (json_array_size(json_member(body, "images")) + json_object_size(json_member(body, "assets")) >
        DECISION_IMAGES_MAX)
        return error_set(err, GESSO_INVALID, "at most %d images per request", DECISION_IMAGES_MAX);
    if (!(d->body = assets_as_images(body))) return error_no_memory(err);
    d->state = json_member(d->body, "state");
    d->steps = size_max((size_t)json_figure(body, "steps"), 1);
    d->samples = (size_t)json_figure(body, "samples");
    d->think = (size_t)json_figure(body, "think");
    d->sequential = json_is_true(json_member(body, "sequential"));
    if (model && model->decider) TRY(trained_check_fields(d, d->body, name, err));
    TRY(read_questions(d, json_member(d->body, "questions"), err));
    return read_images(d, json_member(d->body, "images"), model, err);
}

void decision_free(decision *d) {
    for (size_t i = 0; i < d->question_count; i++) free(d->questions[i].probabilities);
    for (size_t i = 0; i < d->image_count; i++) image_release(d->images[i]);
    free(d->questions);
    json_decref(d->body);
    json_decref(d->image_urls);
    json_decref(d->bad_fields);
    *d = (decision){0};
}

/* A question with every optional member filled in, so that an omitted member and a null give the same seed. */
static json_t *whole_question(const question *q, const json_t *given) {
    json_t *criteria = q->type == QUESTION_NOUL && q->criteria
                           ? json_pack("{sO? sO?}", "false", json_member(q->criteria, "false"), "true",
                                       json_member(q->criteria, "true"))
                           : json_incref(q->criteria);
    return json_pack("{so? sO? sO}", "criteria", criteria, "instructions", q->instructions, "type",
                     json_member(given, "type"));
}

bool decision_seed(const decision *d, uint32_t *seed) {
    json_t *hashed = json_pack("[O{}O*]", d->state, d->image_urls);
    buffer text = {0};
    for (const question *q = d->questions; q < d->questions + d->question_count; q++) {
        const json_t *given = json_member(json_member(d->body, "questions"), q->id);
        text.failed |= json_object_set_new(json_array_get(hashed, 1), q->id, whole_question(q, given)) != 0;
    }
    python_json_append(&text, hashed, (python_style){.ascii = true, .sorted = true});
    json_decref(hashed);

    struct sha256_ctx context;
    uint8_t digest[SHA256_DIGEST_SIZE];
    sha256_init(&context);
    sha256_update(&context, text.length, (const uint8_t *)buffer_text(&text));
    sha256_digest(&context, sizeof digest, digest);
    *seed = (uint32_t)digest[0] << 24 | (uint32_t)digest[1] << 16 | (uint32_t)digest[2] << 8 | digest[3];
    const bool whole = !text.failed;
    buffer_free(&text);
    return whole;
}
