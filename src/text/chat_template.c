#include "text/chat_template.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/gguf.h"
#include "base/text.h"
#include "text/jinja/jinja.h"
#include "text/tokenizer/tokenizer_gguf.h"

struct chat_template {
    jinja_template *plain, *tool_use; /* the second may be absent */
    json_t *special_tokens;
};

/* A token is a string, or an object that has the string as its `content`. */
static bool add_special_tokens(json_t *tokens, json_t *config) {
    const char *key;
    json_t *entry;
    json_object_foreach (config, key, entry) {
        json_t *text = json_is_object(entry) ? json_object_get(entry, "content") : entry;
        if (text_ends_with(key, "_token") && json_is_string(text) && json_object_set(tokens, key, text) != 0)
            return false;
    }
    return true;
}

static gesso_status gather_special_tokens(const char *folder, json_t *config, json_t **out, gesso_error *err) {
    json_t *map = NULL;
    /* As in transformers, the older file counts only beside a config from before added_tokens_decoder. */
    if (folder && !json_member(config, "added_tokens_decoder"))
        TRY(json_read_optional(folder, "special_tokens_map.json", &map, err));
    *out = json_object();
    const bool added = *out && add_special_tokens(*out, config) &&
                       add_special_tokens(*out, json_member(config, "extra_special_tokens")) &&
                       add_special_tokens(*out, map);
    json_decref(map);
    if (added) return GESSO_OK;
    json_decref(*out);
    *out = NULL;
    return error_no_memory(err);
}

static gesso_status parse_file(jinja_template **v, const char *path, const char *name, gesso_error *err) {
    buffer source = {0};
    gesso_status status = file_read_text(path, &source, err);
    if (status == GESSO_OK) status = jinja_parse(buffer_text(&source), source.length, name, v, err);
    buffer_free(&source);
    return status;
}

/* Errors use the short name: those of rendering reach a server's clients, who should not learn its paths. */
static gesso_status parse_file_if_present(jinja_template **v, const char *folder, const char *name, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, err));
    return path_exists(path) ? parse_file(v, path, name, err) : GESSO_OK;
}

static gesso_status parse_string(jinja_template **v, const json_t *source, const char *name, gesso_error *err) {
    if (*v) return GESSO_OK;
    if (!json_is_string(source)) return error_set(err, GESSO_INVALID, "%s must be a string", name);
    return jinja_parse(json_string_value(source), json_string_length(source), name, v, err);
}

/* A config's `chat_template` is a string, or a list of {name, template}. */
static gesso_status parse_config(chat_template *t, const json_t *config, const char *name, gesso_error *err) {
    const json_t *entry = json_member(config, "chat_template");
    if (!entry || t->plain) return GESSO_OK;
    if (!json_is_array(entry)) return parse_string(&t->plain, entry, name, err);
    for (size_t i = 0; i < json_array_size(entry); i++) {
        const json_t *named = json_array_get(entry, i);
        const char *label = json_text(named, "name");
        const bool is_default = !strcmp(label, "default");
        if (is_default || !strcmp(label, "tool_use"))
            TRY(parse_string(is_default ? &t->plain : &t->tool_use, json_member(named, "template"), name, err));
    }
    return t->plain ? GESSO_OK : error_set(err, GESSO_INVALID, "%s has no template named \"default\"", name);
}

static gesso_status parse_folder(chat_template *t, const char *folder, const json_t *config, gesso_error *err) {
    TRY(parse_file_if_present(&t->plain, folder, "chat_template.jinja", err));
    TRY(parse_file_if_present(&t->tool_use, folder, "additional_chat_templates/tool_use.jinja", err));
    if (t->plain) return GESSO_OK;
    json_t *legacy = NULL;
    TRY(json_read_optional(folder, "chat_template.json", &legacy, err));
    const gesso_status status = parse_config(t, legacy, "chat_template in chat_template.json", err);
    json_decref(legacy);
    TRY(status);
    TRY(parse_config(
        t, config, path_is_folder(folder) ? "chat_template in tokenizer_config.json" : "tokenizer.chat_template", err));
    return t->plain ? GESSO_OK : error_set(err, GESSO_NOT_FOUND, "%s has no chat template", folder);
}

gesso_status chat_template_load(const char *folder, const char *file, chat_template **out, gesso_error *err) {
    *out = NULL;
    if (!folder && !file) return error_set(err, GESSO_INVALID, "a chat template needs a folder or a file");
    chat_template *t = calloc(1, sizeof *t);
    if (!t) return error_no_memory(err);
    json_t *config = NULL;
    gesso_status status = !folder                ? GESSO_OK
                          : gguf_is_file(folder) ? tokenizer_gguf_config(folder, &config, err)
                                                 : json_read_optional(folder, "tokenizer_config.json", &config, err);
    if (status == GESSO_OK) status = gather_special_tokens(folder, config, &t->special_tokens, err);
    if (status == GESSO_OK)
        status = file ? parse_file(&t->plain, file, basename(file), err) : parse_folder(t, folder, config, err);
    json_decref(config);
    if (status == GESSO_OK)
        *out = t;
    else
        chat_template_free(t);
    return status;
}

void chat_template_free(chat_template *template) {
    if (!template) return;
    jinja_free(template->plain);
    jinja_free(template->tool_use);
    json_decref(template->special_tokens);
    free(template);
}

gesso_status chat_template_render_at(const chat_template *template, const json_t *variables, time_t now, buffer *out,
                                     gesso_error *err) {
    if (!json_is_object(variables))
        return error_set(err, GESSO_INVALID, "a template's variables must be a JSON object");
    /* A deep copy of the tokens, so that threads share no reference count. */
    json_t *all = json_deep_copy(template->special_tokens);
    const bool merged = all && !json_object_set_new(all, "tools", json_null()) &&
                        !json_object_set_new(all, "documents", json_null()) &&
                        !json_object_set_new(all, "add_generation_prompt", json_false()) &&
                        !json_object_update(all, (json_t *)variables);
    const jinja_template *tree =
        json_member(variables, "tools") && template->tool_use ? template->tool_use : template->plain;
    const gesso_status status = merged ? jinja_render(tree, all, now, out, err) : error_no_memory(err);
    json_decref(all);
    return status;
}

gesso_status chat_template_render(const chat_template *template, const json_t *variables, buffer *out,
                                  gesso_error *err) {
    return chat_template_render_at(template, variables, time(NULL), out, err);
}
