#include "workbench/hub/search.h"

#include "workbench/hub/client.h"
#include "workbench/hub/names.h"

enum { TIME_LIMIT_MS = 10000 };

static gesso_status read_results(const json_t *answer, json_t *results, gesso_error *err) {
    if (!json_is_array(answer)) return error_set(err, GESSO_IO, "the Hub's answer is not a list of models");
    size_t index;
    const json_t *model;
    json_array_foreach (answer, index, model) {
        const char *id = json_string_value(json_member(model, "id"));
        if (!id || hub_check_repo(id, NULL) != GESSO_OK) continue;
        json_t *row =
            json_pack("{ss sI sI sn}", "id", id, "downloads", json_integer_value(json_member(model, "downloads")),
                      "likes", json_integer_value(json_member(model, "likes")), "size_estimate");
        if (json_array_append_new(results, row) != 0) return error_no_memory(err);
    }
    return GESSO_OK;
}

gesso_status hub_search(const hub_settings *settings, const char *words, json_t **out, gesso_error *err) {
    hub_client *client = NULL;
    *out = NULL;
    TRY(hub_client_new(settings, &client, err));
    hub_client_limit_time(client, TIME_LIMIT_MS);
    buffer route = {0};
    buffer_append_string(&route, "/api/models?search=");
    url_append_escaped(&route, words, false);
    buffer_append_string(&route, "&filter=safetensors&sort=downloads&limit=30");
    json_t *answer = NULL, *results = json_array();
    gesso_status status =
        route.failed || !results ? error_no_memory(err) : hub_get_json(client, route.data, &answer, err);
    if (status == GESSO_OK) status = read_results(answer, results, err);
    if (status == GESSO_OK) *out = json_incref(results);
    json_decref(results);
    json_decref(answer);
    buffer_free(&route);
    hub_client_free(client);
    return status;
}
