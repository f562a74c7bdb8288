#include "runtime/model/sentence_config.h"

#include <string.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/gguf.h"
#include "base/settings/table.h"
#include "base/text.h"

static void refuse_pooling(sentence_config *s, const char *what, const char *name) {
    s->pooling = POOLING_NONE;
    error_record(&s->no_pooling, GESSO_UNSUPPORTED, "this model's embeddings need the %s %.80s, which is not supported",
                 what, name);
}

/* NULL if the file is missing. */
static json_t *read_file(const char *folder, const char *name, first_error *fault) {
    json_t *object = NULL;
    if (folder && fault->kind == GESSO_OK) json_read_optional(folder, name, &object, fault);
    return object;
}

/* Older files have a flag for each mode, and newer ones a name. Several modes mean their vectors side by side. */
static void read_pooling_mode(config c, sentence_config *s) {
    static const struct {
        const char *name, *flag;
        pooling_mode pooling;
    } modes[] = {{"cls", "pooling_mode_cls_token", POOLING_CLS},
                 {"mean", "pooling_mode_mean_tokens", POOLING_MEAN},
                 {"max", "pooling_mode_max_tokens", POOLING_MAX},
                 {"lasttoken", "pooling_mode_lasttoken", POOLING_LAST},
                 {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", POOLING_NONE},
                 {"weightedmean", "pooling_mode_weightedmean_tokens", POOLING_NONE}};
    const json_t *named = json_member(c.object, "pooling_mode");
    if (json_array_size(named) == 1) named = json_array_get(named, 0);
    size_t chosen = 0;
    s->pooling = POOLING_MEAN;
    for (size_t i = 0; i < COUNT(modes); i++) {
        if (named ? !json_is_text(named, modes[i].name) : !config_flag(c, modes[i].flag, false)) continue;
        chosen++;
        if (!(s->pooling = modes[i].pooling)) refuse_pooling(s, "pooling mode", modes[i].name);
    }
    if (chosen > 1 || (named && !chosen))
        refuse_pooling(s, "pooling mode", json_is_string(named) ? json_string_value(named) : "of several vectors");
    s->skips_prompt = !config_flag(c, "include_prompt", true);
}

static void read_pooling(const char *folder, const char *subfolder, sentence_config *s, first_error *fault) {
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/config.json", subfolder);
    if (!path_stays_inside(name)) fail_once(fault, GESSO_INVALID, "modules.json names a folder outside the model's");
    json_t *file = read_file(folder, name, fault);
    if (file) read_pooling_mode((config){file, name, fault}, s);
    if ((s->pooling_file_lost = !file))
        error_record(&s->no_pooling, GESSO_UNSUPPORTED, "this checkpoint lacks %.200s; restore it, or give --pooling",
                     name);
    json_decref(file);
}

static json_t *read_module_list(const char *folder, first_error *fault) {
    char path[PATH_MAX];
    buffer text = {0};
    json_t *modules = NULL;
    if (folder && path_exists_in(folder, "modules.json") &&
        path_join(path, folder, "modules.json", fault) == GESSO_OK && file_read_text(path, &text, fault) == GESSO_OK)
        json_parse(buffer_text(&text), text.length, path, &modules, fault);
    buffer_free(&text);
    if (modules && !json_is_array(modules)) fail_once(fault, GESSO_INVALID, "%s must hold a list", path);
    return modules;
}

static void read_modules(const char *folder, sentence_config *s, first_error *fault) {
    json_t *modules = read_module_list(folder, fault);
    s->has_modules = modules != NULL;
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const json_t *module = json_array_get(modules, i);
        const char *type = json_text(module, "type");
        if (text_ends_with(type, ".Pooling")) {
            read_pooling(folder, json_text(module, "path"), s, fault);
        } else if (text_ends_with(type, ".Normalize")) {
            s->normalize = true;
        } else if (!text_ends_with(type, ".Transformer")) {
            refuse_pooling(s, "module", type);
            s->pooling_file_lost = false;
            break;
        }
    }
    json_decref(modules);
}

static void read_input_settings(const char *folder, sentence_config *s, first_error *fault) {
    json_t *input = read_file(folder, "sentence_bert_config.json", fault);
    const config c = {input, "sentence_bert_config.json", fault};
    s->lowercase = config_flag(c, "do_lower_case", false);
    s->max_tokens = config_count(c, "max_seq_length", 0);
    json_decref(input);
    /* A tokenizer with no limit says 1e30. A damaged file is for the tokenizer to report. */
    first_error damage = {0};
    json_t *tokenizer = read_file(folder, "tokenizer_config.json", &damage);
    if (damage.kind == GESSO_NO_MEMORY) fail_once(fault, GESSO_NO_MEMORY, "out of memory");
    const double most = json_figure(tokenizer, "model_max_length");
    if (!s->max_tokens && most >= 1 && most <= CONFIG_SIZE_MAX) s->max_tokens = (size_t)most;
    s->keeps_end = json_is_text(json_member(tokenizer, "truncation_side"), "left");
    json_decref(tokenizer);
}

/* Each version of sentence-transformers has kept a cross-encoder's activation in another place. */
static bool has_raw_scores(config top, const json_t *settings) {
    const char *name = json_text_or_null(settings, "activation_fn");
    if (!name) name = json_text_or_null(json_member(top.object, "sentence_transformers"), "activation_fn");
    if (!name) name = json_text(top.object, "sbert_ce_default_activation_function");
    return text_ends_with(name, ".Identity");
}

sentence_config sentence_config_read(const char *folder, config top, const char *pooling) {
    sentence_config s = {.settings = read_file(folder, "config_sentence_transformers.json", top.fault)};
    error_record(&s.no_pooling, GESSO_UNSUPPORTED,
                 "this model was not trained for embeddings, so its vectors would search badly; use one that was, such "
                 "as sentence-transformers/all-MiniLM-L6-v2, or give --pooling");
    if (pooling) {
        s.pooling = (pooling_mode)(choice_index(POOLING_NAMES, pooling) + 1);
        s.normalize = true;
    } else if (folder && gguf_is_file(folder) && config_has(top, "pooling_mode")) {
        read_pooling_mode(top, &s);
        s.normalize = true; /* the file does not say, and llama.cpp and Ollama do so */
    } else if (top.fault->kind == GESSO_OK) {
        read_modules(folder, &s, top.fault);
    }
    read_input_settings(folder, &s, top.fault);
    s.dimensions =
        config_count((config){s.settings, "config_sentence_transformers.json", top.fault}, "truncate_dim", 0);
    s.raw_scores = has_raw_scores(top, s.settings);
    return s;
}

void sentence_config_for_causal(sentence_config *s, bool headless) {
    if (s->pooling == POOLING_LAST) return;
    if (s->pooling) {
        s->pooling = POOLING_NONE;
        error_record(&s->no_pooling, GESSO_UNSUPPORTED,
                     "an autoregressive model can only be pooled at its last token; give --pooling last");
    } else if (s->pooling_file_lost || (headless && !s->has_modules)) {
        s->pooling = POOLING_LAST;
        s->normalize = true;
    }
}

gesso_status sentence_config_prompt(const sentence_config *s, const char *name, const char **out, gesso_error *err) {
    json_t *prompts = json_member(s->settings, "prompts");
    if (!name) name = json_text_or_null(s->settings, "default_prompt_name");
    if ((*out = name ? json_text_or_null(prompts, name) : "")) return GESSO_OK;
    buffer known = {0};
    const char *key = NULL;
    const json_t *value = NULL;
    json_object_foreach (prompts, key, value) buffer_printf(&known, known.length ? ", %s" : "%s", key);
    error_record(err, GESSO_INVALID, "this model has no prompt named \"%.80s\"; it has %s", name,
                 known.length ? buffer_text(&known) : "none");
    buffer_free(&known);
    return GESSO_INVALID;
}
