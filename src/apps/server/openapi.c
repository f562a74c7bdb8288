/* GET /openapi.json. The paths and their keys come from the table of routes, and the settings from their tables.
 * openapi.json, beside this file, has the rest: for each route a tag, a summary, the query's `parameters`, the schema
 * of its `body`, and as `reply` the content of a success. */
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "apps/server/page.h"
#include "apps/server/routes.h"
#include "base/settings/table.h"
#include "base/text.h"
#include "text/slice.h"
#include "workbench/data/file.h"
#include "workbench/train/options.h"

static const char introduction[] =
    "Routes that follow another vendor's API take and give that vendor's members, of which the usual ones are listed. "
    "A setting's default may be replaced by the server's flags or by the checkpoint. A server that has no keys needs "
    "none. A key may also be sent as x-api-key.";

/* The object under `key`, which is made if it is missing. NULL if memory has run out, now or before. */
static json_t *object_under(json_t *parent, const char *key) {
    if (!json_member(parent, key)) json_object_set_new(parent, key, json_object());
    return json_member(parent, key);
}

/* ---- Settings ---- */

static json_t *number_schema(const setting *row) {
    const char *lower = row->least == ABOVE_ZERO ? "exclusiveMinimum" : "minimum";
    const double least = row->type == SETTING_LIMIT ? -1 : row->least == ABOVE_ZERO ? 0 : row->least;
    json_t *schema = json_pack("{ss}", "type", row->type == SETTING_FLOAT ? "number" : "integer");
    int failed = row->least == ANY_SIGN ? 0 : json_object_set_new(schema, lower, json_real(least));
    if (isnormal(row->most)) failed |= json_object_set_new(schema, "maximum", json_real(row->most));
    json_keep_if_ok(failed ? GESSO_NO_MEMORY : GESSO_OK, &schema);
    return schema;
}

static json_t *words_schema(const setting *row) {
    json_t *words = json_array();
    for (slice rest = slice_of(row->value); rest.length;) json_push(&words, slice_json(slice_next(&rest, '|')));
    return json_pack("{so}", "enum", words);
}

static json_t *list_schema(const setting *row, const char *items) {
    if (!row->most) return json_pack("{ss s{ss}}", "type", "array", "items", "type", items);
    return json_pack("{ss s{ss} si}", "type", "array", "items", "type", items, "maxItems", (int)row->most);
}

static json_t *setting_schema(const setting *row) {
    switch (row->type) {
    case SETTING_BOOL: return json_pack("{ss}", "type", "boolean");
    case SETTING_ENUM:
    case SETTING_WORD: return words_schema(row);
    case SETTING_TEXT: return json_pack("{ss}", "type", "string");
    case SETTING_NAMES:
    case SETTING_TEXTS: return list_schema(row, "string");
    case SETTING_IDS: return list_schema(row, "integer");
    case SETTING_POINTS: return list_schema(row, "object");
    case SETTING_BIASES: return json_pack("{s[ss]}", "type", "object", "array");
    default: return number_schema(row);
    }
}

static bool add_setting(json_t *schema, const setting *row) {
    const char *dot = strchr(row->field, '.'), *name = dot ? dot + 1 : row->field;
    setting_text outer, help = setting_help(row);
    if (dot) {
        snprintf(outer.text, sizeof outer.text, "%.*s", (int)(dot - row->field), row->field);
        schema = object_under(object_under(schema, "properties"), outer.text);
    }
    char *of_the_flag = strstr(help.text, " (repeatable)");
    if (of_the_flag) *of_the_flag = '\0';
    json_t *properties = object_under(schema, "properties");
    return json_object_set_new(schema, "type", json_string("object")) == 0 &&
           json_object_set_new(properties, name, setting_schema(row)) == 0 &&
           json_object_set_new(json_member(properties, name), "description", json_string(help.text)) == 0;
}

static bool add_settings(json_t *schemas, const char *name, const setting_table *table) {
    FOR_EACH_SETTING (row, table)
        if (!row->custom_field && !add_setting(object_under(schemas, name), row)) return false;
    return true;
}

/* ---- Routes ---- */

static json_t *security_of(access_level level) {
    if (level == OPEN) return json_array();
    if (level == ADMIN) return json_pack("[{s[]}]", "adminKey");
    return json_pack("[{s[]} {s[]}]", "apiKey", "adminKey");
}

static json_t *parameters_of(const char *path, const json_t *described) {
    json_t *query = json_member(described, "parameters"), *parameters = query ? json_copy(query) : json_array();
    if (strstr(path, "{id}"))
        json_push(&parameters, json_pack("{ss ss sb s{ss}}", "name", "id", "in", "path", "required", true, "schema",
                                         "type", "string"));
    return parameters;
}

static bool add_route(json_t *paths, const route *r, const json_t *descriptions) {
    char key[128], path[128], method[16] = "";
    snprintf(key, sizeof key, "%s %s", r->method, r->path);
    snprintf(path, sizeof path, "%.*s%s", (int)strcspn(r->path, "*"), r->path,
             text_ends_with(r->path, "*") ? "{id}" : "");
    for (size_t i = 0; r->method[i]; i++) method[i] = (char)tolower(r->method[i]);

    const json_t *described = json_member(descriptions, key);
    json_t *body = json_member(described, "body");
    json_t *operation =
        json_pack("{s[s] ss so so s{s{ss sO*} s{ss s{s{s{ss}}}}}}", "tags", json_text(described, "tag"), "summary",
                  json_text(described, "summary"), "security", security_of(r->level), "parameters",
                  parameters_of(path, described), "responses", "200", "description", "Success", "content",
                  json_member(described, "reply"), "default", "description", "A refusal or a failure", "content",
                  "application/json", "schema", "$ref", "#/components/schemas/Error");
    if (json_object_set_new(object_under(paths, path), method, operation) != 0) return false;
    return !body || json_object_set_new(operation, "requestBody",
                                        json_pack("{sb s{s{sO}}}", "required", true, "content", "application/json",
                                                  "schema", body)) == 0;
}

static json_t *describe(const json_t *source) {
    json_t *schemas = json_member(source, "schemas"), *paths = json_object();
    bool whole = add_settings(schemas, "Settings", &sampling_settings) &&
                 add_settings(schemas, "Settings", &diffusion_settings) &&
                 add_settings(schemas, "Training", &train_settings) && add_settings(schemas, "Columns", &data_settings);
    for (size_t i = 0; whole && route_at(i); i++) whole = add_route(paths, route_at(i), json_member(source, "routes"));
    json_keep_if_ok(whole ? GESSO_OK : GESSO_NO_MEMORY, &paths);
    return json_pack("{ss s{ss ss ss} so s{sO s{s{ss ss} s{ss ss}}}}", "openapi", "3.1.0", "info", "title", "gesso",
                     "version", gesso_version(), "description", introduction, "paths", paths, "components", "schemas",
                     schemas, "securitySchemes", "apiKey", "type", "http", "scheme", "bearer", "adminKey", "type",
                     "http", "scheme", "bearer");
}

void route_openapi(exchange *x) {
    json_t *source = NULL;
    gesso_error err;
    if (json_parse((const char *)openapi_files->bytes, openapi_files->length, openapi_files->name, &source, &err) !=
        GESSO_OK)
        refuse_error(&x->refusal, &err);
    answer_unless_refused(x, source ? describe(source) : NULL);
    json_decref(source);
}
