#include "workbench/hub/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/folder.h"
#include "base/home.h"
#include "base/size.h"

enum { DEFAULT_STALL_S = 30 };

static const char saved_token[] = "hf-token";

/* An empty variable counts as unset. */
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool variable_is_true(const char *name) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = variable(name);
    for (size_t i = 0; value && i < COUNT(words); i++)
        if (!strcasecmp(value, words[i])) return true;
    return false;
}

/* The path in the variable `name`, or else `leaf` in the Hugging Face home. */
static gesso_status find_path(char out[PATH_MAX], const char *name, const char *leaf, gesso_error *err) {
    const char *own = variable(name), *hub_home = variable("HF_HOME"), *caches = variable("XDG_CACHE_HOME");
    if (own) return path_expand(out, own, "", name, err);
    char home[PATH_MAX];
    TRY(path_expand(home,
                    hub_home ? hub_home
                    : caches ? caches
                             : "~/.cache",
                    hub_home ? "" : "/huggingface", "HF_HOME", err));
    return path_join(out, home, leaf, err);
}

/* The token goes into a header, so it may hold nothing that could end one. Errors never quote it. */
static gesso_status set_token(hub_settings *hub, const char *text, const char *source, gesso_error *err) {
    while (isspace((unsigned char)*text)) text++;
    size_t length = 0;
    while (isgraph((unsigned char)text[length])) length++;
    if (length >= sizeof hub->token || text[length + strspn(text + length, " \t\r\n")])
        return error_set(err, GESSO_INVALID, "%s must hold a Hugging Face token and nothing else", source);
    memcpy(hub->token, text, length);
    return GESSO_OK;
}

static gesso_status read_token_file(hub_settings *hub, const char *path, gesso_error *err) {
    if (access(path, R_OK) != 0) return GESSO_OK;
    buffer text = {0};
    gesso_status status = file_read_text(path, &text, err);
    if (status == GESSO_OK) status = set_token(hub, buffer_text(&text), path, err);
    buffer_free(&text);
    return status;
}

static gesso_status read_token(hub_settings *hub, gesso_error *err) {
    char path[PATH_MAX];
    if (home_path(path, saved_token, NULL) == GESSO_OK) TRY(read_token_file(hub, path, err));
    if (*hub->token) return GESSO_OK;
    const char *given = variable("HF_TOKEN");
    if (given) return set_token(hub, given, "HF_TOKEN", err);
    return find_path(path, "HF_TOKEN_PATH", "token", NULL) == GESSO_OK ? read_token_file(hub, path, err) : GESSO_OK;
}

gesso_status hub_save_token(const char *token, gesso_error *err) {
    hub_settings checked = {0};
    for (const char *at = token; *at; at++)
        if (iscntrl((unsigned char)*at)) return error_set(err, GESSO_INVALID, "the token holds a control character");
    TRY(set_token(&checked, token, "token", err));
    if (!*checked.token) return error_set(err, GESSO_INVALID, "the token is empty");
    char path[PATH_MAX];
    TRY(home_path(path, saved_token, err));
    TRY(home_make_parents(path, err));
    return file_replace(path, checked.token, strlen(checked.token), 0600, err);
}

gesso_status hub_find_cache(char out[PATH_MAX], gesso_error *err) { return find_path(out, "HF_HUB_CACHE", "hub", err); }

gesso_status hub_settings_from_environment(hub_settings *out, gesso_error *err) {
    const char *endpoint = variable("HF_ENDPOINT"), *stall = variable("HF_HUB_DOWNLOAD_TIMEOUT");
    const char *certificates = variable("SSL_CERT_FILE");
    *out =
        (hub_settings){.offline = variable_is_true("HF_HUB_OFFLINE"), .stall_s = stall ? strtol(stall, NULL, 10) : 0};
    if (out->stall_s <= 0 || out->stall_s > SHRT_MAX) out->stall_s = DEFAULT_STALL_S;

    if (!endpoint) endpoint = "https://huggingface.co";
    size_t length = strlen(endpoint);
    while (length && endpoint[length - 1] == '/') length--;
    if (length >= sizeof out->endpoint) return error_set(err, GESSO_INVALID, "HF_ENDPOINT is too long");
    memcpy(out->endpoint, endpoint, length);

    if (certificates) TRY(path_expand(out->certificates, certificates, "", "SSL_CERT_FILE", err));
    TRY(hub_find_cache(out->cache, err));
    return read_token(out, err);
}
