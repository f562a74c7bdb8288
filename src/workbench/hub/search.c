
#include "workbench/hub/client.h"
#include "workbench/hub/names.h"

enum { TIME_LIMIT_MS = 10000 };

static gesso_status read_results(const json_t *answer, json_t **out, gesso_error *err) {
    if (!json_is_array(answer)) return error_set(err, GESSO_IO, "the Hub's answer is not a list of models");
    json_t *results = json_array();
    size_t index;
    const json_t *model;
    json_array_foreach (answer, index, model) {
        const char *id = json_text_or_null(model, "id");
        if (!id || hub_check_repo(id, NULL) != GESSO_OK) continue;
        json_push(&results, json_pack("{ss sI sI sn}", "id", id, "downloads", json_number(model, "downloads"), "likes",
                                      json_number(model, "likes"), "size_estimate"));
    }
    return json_give(results, out, err);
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
    json_t *answer = NULL;
    gesso_status status = route.failed ? error_no_memory(err) : hub_get_json(client, route.data, &answer, err);
    if (status == GESSO_OK) status = read_results(answer, out, err);
    json_decref(answer);
    buffer_free(&route);
    hub_client_free(client);
    return status;
}
