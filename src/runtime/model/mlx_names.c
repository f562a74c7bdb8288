#include "runtime/model/mlx_names.h"

#include "base/size.h"
#include "base/text.h"

void mlx_name(const model *m, const char *stored, char out[TENSOR_NAME_MAX]) {
    static const struct {
        const char *from, *to;
    } nested[] = {
        {"model.language_model.", "language_model.model."}, {"lm_head", "language_model.lm_head"}, {"model.", ""}};
    /* mlx-lm nests Qwen3.5 even if it is text alone, and drops its tower only under Hugging Face's name. mlx-vlm finds
     * the MTP head under that one's. */
    if (text_starts_with(m->family, "qwen3_5") && !text_starts_with(stored, nested->from)) {
        const bool placed = text_starts_with(stored, "language_model.") || strstr(stored, "visual.") ||
                            text_starts_with(stored, "mtp.") || text_starts_with(stored, "vision_tower.");
        snprintf(out, TENSOR_NAME_MAX, "%s%s", placed ? "" : "language_model.", stored);
        return;
    }
    if (m->masks.masked && !text_starts_with(stored, "language_model.")) { /* as in mlx-vlm */
        const bool encoder = text_starts_with(stored, "encoder.");
        snprintf(out, TENSOR_NAME_MAX, "language_model.%s%s", encoder ? "model." : "",
                 stored + (encoder ? strlen("encoder.") : 0));
        return;
    }
    const bool is_nested = text_starts_with(m->embeddings->source.parts->module, nested->from);
    for (size_t i = 0; is_nested && i < COUNT(nested); i++) {
        if (!text_starts_with(stored, nested[i].from)) continue;
        snprintf(out, TENSOR_NAME_MAX, "%s%s", nested[i].to, stored + strlen(nested[i].from));
        return;
    }
    snprintf(out, TENSOR_NAME_MAX, "%s", stored);
}

size_t mlx_expert_modules(const model *m, const module *first, module out[MLX_EXPERT_MODULES_MAX],
                          char names[MLX_EXPERT_MODULES_MAX][TENSOR_NAME_MAX]) {
    char stored[TENSOR_NAME_MAX];
    mlx_name(m, first->name, stored);
    const char *holder = strstr(stored, ".experts.");
    const int parent = (int)((holder ? holder : strstr(stored, ".switch_mlp.")) - stored);
    const bool fused = model_self_conditions(m), halved = first->in->gate && !fused;
    const char *group = fused || first->in->bias               ? "experts"
                        : text_starts_with(m->family, "gemma") ? "experts.switch_glu"
                                                               : "switch_mlp";
    const size_t count = halved ? 2 : 1;
    for (size_t i = 0; i < count; i++) {
        const char *projection = !first->in->gate ? "down" : fused ? "gate_up" : i ? "up" : "gate";
        snprintf(names[i], TENSOR_NAME_MAX, "%.*s.%s.%s_proj", parent, stored, group, projection);
        out[i] = *first;
        out[i].rows = first->in->rows / count;
        out[i].first_row = i * out[i].rows;
        out[i].experts = first->in->count;
        out[i].stacked = true;
    }
    return count;
}

static bool set_if_missing(json_t *object, const char *key, json_t *value) {
    return !value || json_member(object, key) || json_object_set(object, key, value) == 0;
}

static bool set_size_if_missing(json_t *object, const char *key, size_t size) {
    return json_member(object, key) || json_object_set_new(object, key, json_integer((json_int_t)size)) == 0;
}

/* The fields that transformers wrote before "rope_parameters". */
static bool set_older_rope(json_t *settings, json_t *rope) {
    const char *type = json_string_value(json_member(rope, "rope_type"));
    const bool longrope = type && strcmp(type, "longrope") == 0;
    return set_if_missing(rope, "type", longrope ? json_member(rope, "rope_type") : NULL) &&
           set_if_missing(settings, "rope_theta", json_member(rope, "rope_theta")) &&
           set_if_missing(settings, "partial_rotary_factor", json_member(rope, "partial_rotary_factor")) &&
           set_if_missing(settings, "rope_scaling", type && strcmp(type, "default") != 0 ? rope : NULL);
}

bool mlx_complete_config(const model *m, json_t *settings) {
    if (m->kind == GESSO_MODEL_DIFFUSION) return true;
    if (text_starts_with(m->family, "qwen3_5")) {
        const char *type = strstr(m->family, "moe") ? "qwen3_5_moe" : "qwen3_5";
        return json_object_set_new(settings, "model_type", json_string(type)) == 0;
    }
    if (strcmp(m->family, "lfm2") == 0) return set_size_if_missing(settings, "block_dim", m->hidden);
    const attention_shape *last = &program_find(&m->text, m->text.layer_count - 1, STEP_ATTENTION)->attention;
    json_t *text = json_member(settings, "text_config") ? json_member(settings, "text_config") : settings;
    json_t *rope = json_member(text, "rope_parameters");
    if (text_starts_with(m->family, "gemma3"))
        return set_if_missing(text, "rope_local_base_freq",
                              json_member(json_member(rope, "sliding_attention"), "rope_theta")) &&
               set_if_missing(text, "sliding_window_pattern", json_member(text, "_sliding_window_pattern")) &&
               set_older_rope(text, json_member(rope, "full_attention"));
    if (text_starts_with(m->family, "gemma")) { /* transformers writes these under "per_layer_config" */
        return set_size_if_missing(text, "global_head_dim", last->head_dim) &&
               (!last->values_from_keys || set_size_if_missing(text, "num_global_key_value_heads", last->kv_heads));
    }
    /* mlx-lm's Ministral is Llama with layer types. */
    if (strcmp(m->family, "ministral") == 0 && json_object_set_new(settings, "model_type", json_string("mistral")) != 0)
        return false;
    return set_size_if_missing(text, "head_dim", last->head_dim) && set_older_rope(text, rope) &&
           set_if_missing(settings, "num_experts", json_member(settings, "num_local_experts"));
}
