/* gesso launch: starts a coding agent against a running server. The settings go by its environment and its command
 * line, so the user's own config files stay as they are. */
#include <curl/curl.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "apps/cli/command.h"
#include "base/text.h"

enum { ASKING_TIMEOUT_S = 30, LISTING_BYTES_MAX = 1 << 20, CLAUDE_OUTPUT_TOKENS = 32000 };

typedef struct {
    const char *url, *api_key;
} launch_options;

static const setting rows[] = {
    {"url", SETTING_TEXT, offsetof(launch_options, url), "URL", "of the server; default: http://127.0.0.1:8080"},
    {"api-key", SETTING_TEXT, offsetof(launch_options, api_key), "KEY", "of the server; default: $GESSO_API_KEY"},
};
static const setting_table launch_flags = SETTING_TABLE("Flags (the agent's own follow --)", rows);

/* ---- The server ---- */

typedef struct {
    buffer url; /* with no /v1 */
    const char *api_key;
    json_t *listing;
    const char *model;
    long long context;
} target;

static size_t take_bytes(char *bytes, size_t size, size_t count, void *context) {
    buffer *body = context;
    buffer_append(body, bytes, size * count);
    return body->failed || body->length > LISTING_BYTES_MAX ? 0 : size * count;
}

/* The variable that OpenSSL and Codex read too. NULL if it is not set. */
static const char *trusted_certificates(void) {
    const char *path = getenv("SSL_CERT_FILE");
    return path && *path ? path : NULL;
}

static gesso_status ask_for_models(const target *t, buffer *body, gesso_error *err) {
    buffer url = {0};
    buffer_printf(&url, "%s/v1/models", buffer_text(&t->url));
    CURL *curl = url.failed ? NULL : curl_easy_init();
    CURLcode result = CURLE_OUT_OF_MEMORY;
    long status = 0;
    if (curl) {
        curl_easy_setopt(curl, CURLOPT_URL, url.data);
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, t->api_key);
        if (trusted_certificates()) curl_easy_setopt(curl, CURLOPT_CAINFO, trusted_certificates());
        curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)ASKING_TIMEOUT_S);
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_bytes);
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, body);
        result = curl_easy_perform(curl);
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    }
    curl_easy_cleanup(curl);
    buffer_free(&url);
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
        return error_set(err, GESSO_IO,
                         "cannot verify the certificate of %.150s; set SSL_CERT_FILE to a file that has it",
                         t->url.data);
    if (result != CURLE_OK)
        return error_set(err, GESSO_IO, "cannot reach %.200s: %s; start `gesso serve`, or give --url", t->url.data,
                         curl_easy_strerror(result));
    if (status == 401) return error_set(err, GESSO_INVALID, "%.200s needs its key; give --api-key", t->url.data);
    return status == 200 ? GESSO_OK
                         : error_set(err, GESSO_IO, "%.200s answers with the status %ld", t->url.data, status);
}

static const json_t *first_that_generates(const json_t *models) {
    for (size_t i = 0; i < json_array_size(models); i++) {
        const json_t *model = json_array_get(models, i), *abilities = json_member(model, "abilities");
        for (size_t j = 0; j < json_array_size(abilities); j++)
            if (json_is_text(json_array_get(abilities, j), "generate")) return model;
    }
    return NULL;
}

static gesso_status find_target(const launch_options *options, target *t, gesso_error *err) {
    buffer_append_string(&t->url, options->url);
    if (text_ends_with(buffer_text(&t->url), "/")) buffer_truncate(&t->url, t->url.length - 1);
    if (text_ends_with(buffer_text(&t->url), "/v1")) buffer_truncate(&t->url, t->url.length - strlen("/v1"));
    if (!text_starts_with(buffer_text(&t->url), "http://") && !text_starts_with(buffer_text(&t->url), "https://"))
        return error_set(err, GESSO_INVALID, "--url must start with http:// or https://");
    t->api_key = options->api_key && *options->api_key ? options->api_key : "none"; /* the agents insist on one */
    buffer body = {0};
    gesso_status status = ask_for_models(t, &body, err);
    if (status == GESSO_OK)
        status = json_parse(buffer_text(&body), body.length, "the list of models", &t->listing, err);
    buffer_free(&body);
    TRY(status);
    const json_t *model = first_that_generates(json_member(t->listing, "data"));
    t->model = json_text(model, "id");
    t->context = json_number(model, "context_length");
    if (t->context > 0) return GESSO_OK;
    return error_set(err, GESSO_NOT_FOUND, "%.200s has no model that generates, or is not a gesso server", t->url.data);
}

/* ---- The agents. Each sets its environment, and adds its arguments to `words`. False if memory runs out ---- */

static json_t *number_text(long long number) { return json_sprintf("%lld", number); }

static bool add_json_word(json_t *words, const char *opening, json_t *value) {
    buffer word = {0};
    buffer_append_string(&word, opening);
    append_json(&word, value);
    const bool added = !word.failed && json_array_append_new(words, json_string(word.data)) == 0;
    buffer_free(&word);
    return added;
}

/* The settings on its command line outrank any `env` in the user's files. The key stays off that line, which other
 * users can read. Web search is a tool of Anthropic's own servers. */
static bool prepare_claude(const target *t, json_t *words) {
    static const char *const model_variables[] = {
        "ANTHROPIC_MODEL",
        "ANTHROPIC_DEFAULT_FABLE_MODEL",
        "ANTHROPIC_DEFAULT_OPUS_MODEL",
        "ANTHROPIC_DEFAULT_SONNET_MODEL",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL",
        "CLAUDE_CODE_SUBAGENT_MODEL",
    };
    const long long output = t->context / 4 < CLAUDE_OUTPUT_TOKENS ? t->context / 4 : CLAUDE_OUTPUT_TOKENS;
    json_t *env =
        json_pack("{ss so so ss ss ss ss ss}", "ANTHROPIC_BASE_URL", t->url.data, "CLAUDE_CODE_MAX_CONTEXT_TOKENS",
                  number_text(t->context), "CLAUDE_CODE_MAX_OUTPUT_TOKENS", number_text(output),
                  "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1", "ENABLE_TOOL_SEARCH", "true",
                  "CLAUDE_CODE_USE_BEDROCK", "", "CLAUDE_CODE_USE_VERTEX", "", "CLAUDE_CODE_USE_FOUNDRY", "");
    int failures = setenv("ANTHROPIC_AUTH_TOKEN", t->api_key, true) | unsetenv("ANTHROPIC_API_KEY");
    if (trusted_certificates()) failures |= setenv("NODE_EXTRA_CA_CERTS", trusted_certificates(), false);
    for (size_t i = 0; i < COUNT(model_variables); i++)
        failures |= json_object_set_new(env, model_variables[i], json_string(t->model));
    const char *name;
    json_t *value;
    json_object_foreach (env, name, value) failures |= setenv(name, json_string_value(value), true);
    return add_json_word(words,
                         "--settings=", json_pack("{so s{s[s]}}", "env", env, "permissions", "deny", "WebSearch")) &&
           !failures;
}

/* JSON's strings and numbers are TOML's too. Compacting takes a request of its own, which must still fit. */
static bool prepare_codex(const target *t, json_t *words) {
    json_t *settings =
        json_pack("{ss ss sI sI ss ss ss+ ss ss sb}", "model", t->model, "model_provider", "gesso",
                  "model_context_window", t->context, "model_auto_compact_token_limit", t->context / 4 * 3,
                  "web_search", "disabled", "model_providers.gesso.name", "gesso", "model_providers.gesso.base_url",
                  t->url.data, "/v1", "model_providers.gesso.wire_api", "responses", "model_providers.gesso.env_key",
                  "GESSO_API_KEY", "analytics.enabled", false);
    bool whole = settings && setenv("GESSO_API_KEY", t->api_key, true) == 0;
    const char *name;
    json_t *value;
    json_object_foreach (settings, name, value) {
        char opening[64];
        snprintf(opening, sizeof opening, "%s=", name);
        whole = whole && json_array_append_new(words, json_string("-c")) == 0 &&
                add_json_word(words, opening, json_incref(value));
    }
    json_decref(settings);
    return whole;
}

static const struct agent {
    const char *program;
    bool (*prepare)(const target *t, json_t *words);
} agents[] = {{"claude", prepare_claude}, {"codex", prepare_codex}};

static const struct agent *agent_named(const char *name) {
    for (size_t i = 0; i < COUNT(agents); i++)
        if (strcmp(agents[i].program, name) == 0) return &agents[i];
    return NULL;
}

/* Returns only on failure. */
static gesso_status start_agent(const arguments *args, const json_t *words, gesso_error *err) {
    const size_t count = json_array_size(words);
    const char **argv = (const char **)calloc(count + args->operand_count + 1, sizeof *argv);
    if (!argv) return error_no_memory(err);
    argv[0] = args->operands[0];
    for (size_t i = 0; i < count; i++) argv[1 + i] = json_string_value(json_array_get(words, i));
    for (size_t i = 1; i < args->operand_count; i++) argv[count + i] = args->operands[i];
    execvp(argv[0], (char *const *)argv);
    const gesso_status status =
        errno == ENOENT ? error_set(err, GESSO_NOT_FOUND, "there is no program \"%s\" on the PATH; install it", argv[0])
                        : error_from_errno(err, "start", argv[0]);
    free((void *)argv);
    return status;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    if (agent_named(args->operands[0])) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "launch takes claude or codex, not \"%.80s\"", args->operands[0]);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    launch_options options = {"http://127.0.0.1:8080", getenv("GESSO_API_KEY")};
    flags_apply(args, &launch_flags, &options);
    target t = {0};
    json_t *words = json_array();
    gesso_status status = find_target(&options, &t, err);
    if (status == GESSO_OK)
        status =
            agent_named(args->operands[0])->prepare(&t, words) ? start_agent(args, words, err) : error_no_memory(err);
    json_decref(words);
    json_decref(t.listing);
    buffer_free(&t.url);
    return status;
}

const command command_launch = {
    .name = "launch",
    .operands = "claude|codex [-- ARGUMENT...]",
    .summary = "start a coding agent against a running server",
    .least_operands = 1,
    .most_operands = SIZE_MAX,
    .tables = {&launch_flags},
    .check = check,
    .run = run,
};
