/* adapter_config.json, as mlx-lm and PEFT write it. */
#include <math.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/model/adapter.h"

void adapter_config_check(config c) {
    static const char *const extras[] = {"use_dora",
                                         "use_qalora",
                                         "lora_bias",
                                         "modules_to_save",
                                         "layer_replication",
                                         "trainable_token_indices",
                                         "alora_invocation_tokens"};
    static const char *const plain[][2] = {{"fine_tune_type", "lora"}, {"peft_type", "LORA"}, {"bias", "none"}};
    for (size_t i = 0; i < COUNT(plain); i++) {
        const char *value = config_text(c, plain[i][0], plain[i][1]);
        if (strcmp(value, plain[i][1]) != 0)
            fail_once(c.fault, GESSO_UNSUPPORTED, "%s: \"%s\" is \"%s\"; only \"%s\" is supported", c.file, plain[i][0],
                      value, plain[i][1]);
    }
    for (size_t i = 0; i < COUNT(extras); i++) {
        const json_t *value = json_member(c.object, extras[i]);
        if (json_is_true(value) || json_array_size(value) || json_object_size(value))
            fail_once(c.fault, GESSO_UNSUPPORTED, "%s: \"%s\" is set; only plain LoRA is supported", c.file, extras[i]);
    }
}

/* Whether the key ends the name at a dot. To PEFT it is a regular expression, so it may be anchored and escaped. */
static bool ends_name(const char *key, const char *name) {
    char plain[TENSOR_NAME_MAX] = "";
    for (size_t length = 0; *key && length + 1 < sizeof plain; key++)
        if (!strchr("^$\\", *key)) plain[length++] = *key;
    return text_ends_with(name, plain) &&
           (strlen(name) == strlen(plain) || name[strlen(name) - strlen(plain) - 1] == '.');
}

float adapter_config_scale(config c, const char *name, size_t rank) {
    if (config_has(c, "lora_parameters") || !(config_has(c, "peft_type") || config_has(c, "lora_alpha"))) {
        const config own = config_section(c, "lora_parameters");
        const bool stabilized = config_flag(own, "rs_lora", false) || config_flag(c, "rs_lora", false);
        return config_real(own, "scale", 20) / (stabilized ? sqrtf((float)rank) : 1);
    }
    const config patterns = config_section(c, "alpha_pattern");
    const char *key = NULL, *matched = NULL;
    const json_t *value = NULL;
    json_object_foreach ((json_t *)patterns.object, key, value)
        if (!matched && ends_name(key, name)) matched = key;
    const float alpha = matched ? config_real(patterns, matched, 8) : config_real(c, "lora_alpha", 8);
    return alpha / (config_flag(c, "use_rslora", false) ? sqrtf((float)rank) : (float)rank);
}

gesso_status adapter_summarize(const char *folder, adapter_summary *out, gesso_error *err) {
    char path[PATH_MAX];
    json_t *file = NULL;
    TRY(path_join(path, folder, ADAPTER_CONFIG_FILE, err));
    TRY(json_read_object(path, &file, err));
    first_error fault = {0};
    const config c = {file, path, &fault};
    out->rank = config_size(config_section(c, "lora_parameters"), "rank", config_size(c, "r", 8));
    out->scale = adapter_config_scale(c, "", out->rank);
    snprintf(out->base_model, sizeof out->base_model, "%s",
             config_text(c, "model", config_text(c, "base_model_name_or_path", "")));
    json_decref(file);
    return fault.kind == GESSO_OK ? GESSO_OK : error_set(err, fault.kind, "%s", fault.message);
}
