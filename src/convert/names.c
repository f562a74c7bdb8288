#include "convert/names.h"

#include "base/size.h"
#include "base/text.h"

void mlx_name(const model *m, const char *stored, char out[TENSOR_NAME_MAX]) {
    static const struct {
        const char *from, *to;
    } nested[] = {
        {"model.language_model.", "language_model.model."}, {"lm_head", "language_model.lm_head"}, {"model.", ""}};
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
    const bool fused = m->canvas_length > 0, halved = first->in->gate && !fused;
    const char *group = fused ? "experts" : text_starts_with(m->family, "gemma") ? "experts.switch_glu" : "switch_mlp";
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
