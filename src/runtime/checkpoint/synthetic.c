/* Made-up tensors, chosen so that a model of them stays finite and spreads tokens over its MoE experts. */
#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "runtime/checkpoint/layouts.h"

static uint64_t seed_of(const char *name) {
    uint64_t hash = 0xCBF29CE484222325U; /* FNV-1a */
    for (; *name; name++) hash = (hash ^ (unsigned char)*name) * 0x100000001B3U;
    return hash;
}

static gesso_status add(checkpoint *c, const char *module, const char *suffix, dtype type, shape s,
                        tensor_recipe recipe, gesso_error *err) {
    char name[TENSOR_NAME_MAX];
    snprintf(name, sizeof name, "%s%s", module, suffix);
    if (tensor_set_find(&c->tensors, name)) return GESSO_OK;
    recipe.seed += recipe.skewed_rows ? seed_of(module) : seed_of(name); /* scales and biases must skew alike */
    recipe.row_length = (uint32_t)s.extent[s.rank - 1];
    named_tensor t = tensor_named(name, type, s);
    t.values.recipe = recipe;
    return tensor_set_add(&c->tensors, &t, err);
}

/* A peaked head. Token r of V has logits of deviation 3.3 (r / V)^-0.1, so a row's mass lies in few tokens, and rows
 * share many of them. The final norm's weights have random signs, or a tied head would give each row its own token. */
static const float PEAKED_NORM_SPREAD = 6;

/* Random attention gives every row nearly the same average. At full strength that would send all rows to the same few
 * experts, and a benchmark would read few weights. Gemma has a norm after attention, which takes this gain. In other
 * families the output projection does. */
static const float ATTENTION_GAIN = 0.1f;

static bool is_gemma(const checkpoint *c) {
    const char *type = json_string_value(json_member(c->config, "model_type"));
    return type && strstr(type, "gemma");
}

static bool is_attention_output(const char *module) {
    return !fnmatch("*attn.o*_proj", module, 0) || !fnmatch("*.attention.dense", module, 0);
}

static bool is_router(const char *module) { return strstr(module, "router") || !fnmatch("*.gate", module, 0); }

static bool is_head(const char *module) {
    return strstr(module, "lm_head") || strstr(module, "diffusion_head") || !fnmatch("*.embed_tokens", module, 0);
}

static bool is_final_norm(const char *name) { return !strstr(name, "layers") && !fnmatch("*.norm.weight", name, 0); }

gesso_status synthesize_floats(checkpoint *c, const char *name, shape wanted, gesso_error *err) {
    float mean = 1;
    /* Gemma's attention has scale 1, and with unit queries it is chaotic. */
    if (strstr(name, "q_norm")) mean = 1 / sqrtf((float)wanted.extent[0]);
    if (is_gemma(c) && strstr(name, "post_attention_layernorm")) mean = ATTENTION_GAIN;
    tensor_recipe recipe = {.mean = mean, .spread = mean / 10};
    if (wanted.rank > 1 || strstr(name, "bias")) recipe = (tensor_recipe){.spread = 0.03f};
    if (c->peaked && is_final_norm(name)) recipe = (tensor_recipe){.spread = PEAKED_NORM_SPREAD};
    return add(c, name, "", DTYPE_BF16, wanted, recipe, err);
}

/* Whether ModelOpt's "ignore" list of patterns leaves the module unquantized. */
static bool is_ignored(config settings, const char *module) {
    size_t index = 0;
    const json_t *pattern = NULL;
    json_array_foreach (json_member(settings.object, "ignore"), index, pattern)
        if (json_is_string(pattern) && fnmatch(json_string_value(pattern), module, 0) == 0) return true;
    return false;
}

/* `recipe` is that of the same matrix in bfloat16. */
static gesso_status add_modelopt(checkpoint *c, const char *module, shape wanted, bool nvfp4, tensor_recipe recipe,
                                 gesso_error *err) {
    size_t *last = &wanted.extent[wanted.rank - 1];
    const size_t cols = *last;
    const float range = recipe.spread;
    if (!nvfp4) {
        recipe.spread = 256;
        TRY(add(c, module, ".weight", DTYPE_E4M3, wanted, recipe, err));
        return add(c, module, ".weight_scale", DTYPE_BF16, SHAPE(1), (tensor_recipe){.mean = range / 256}, err);
    }
    *last = cols / 2;
    TRY(add(c, module, ".weight", DTYPE_U8, wanted, (tensor_recipe){0}, err));
    *last = cols / 16;
    recipe.mean = 256;
    recipe.spread = 64;
    TRY(add(c, module, ".weight_scale", DTYPE_E4M3, wanted, recipe, err));
    /* Random codes have the variance of values that are uniform within 5. */
    return add(c, module, ".weight_scale_2", DTYPE_BF16, SHAPE(1), (tensor_recipe){.mean = range / 5 / 256}, err);
}

/* In MLX's layout. `range` is that of the same matrix in bfloat16; random codes spread as values within 5 do. */
static gesso_status add_mxfp4(checkpoint *c, const char *module, shape wanted, float range, gesso_error *err) {
    wanted.extent[wanted.rank - 1] /= 8;
    TRY(add(c, module, ".weight", DTYPE_U32, wanted, (tensor_recipe){0}, err));
    wanted.extent[wanted.rank - 1] /= 4;
    return add(c, module, ".scales", DTYPE_U8, wanted, (tensor_recipe){.mean = 127 + roundf(log2f(range / 5))}, err);
}

gesso_status synthesize_weight(checkpoint *c, const char *module, shape wanted, gesso_error *err) {
    size_t *last = &wanted.extent[wanted.rank - 1], bits = 0, group = 0;
    const size_t cols = *last;
    float range = sqrtf(3.0f / (float)cols); /* uniform in +-range, so that a matmul keeps the variance */
    if (!is_gemma(c) && is_attention_output(module)) range *= ATTENTION_GAIN;
    tensor_recipe recipe = {.spread = range, .rows = (uint32_t)wanted.extent[0]};
    if (is_router(module)) recipe.skewed_rows = (uint32_t)c->experts_touched;
    recipe.zipf = c->peaked && is_head(module);
    if (recipe.zipf) recipe.skewed_rows = recipe.rows;

    first_error fault = {0};
    const config settings = layouts_settings(c, &fault);
    const char *method = config_text(settings, "quant_method", config_text(settings, "mode", "affine"));
    const char *algorithm = config_text(settings, "quant_algo", "");
    const bool nvfp4 = strcmp(algorithm, "NVFP4") == 0;
    if (strcmp(method, "modelopt") == 0 && (nvfp4 || strcmp(algorithm, "FP8") == 0)) {
        if (!is_ignored(settings, module) && cols % 16 == 0) return add_modelopt(c, module, wanted, nvfp4, recipe, err);
    } else if (strcmp(method, "mxfp4") == 0) { /* as in gpt-oss, only experts are quantized */
        if (wanted.rank == 3 && cols % 32 == 0) return add_mxfp4(c, module, wanted, range, err);
    } else if (strcmp(method, "affine") == 0 || strcmp(method, "mlx") == 0) {
        TRY(layouts_affine_format(c, module, &bits, &group, err));
    } else {
        return error_set(err, GESSO_UNSUPPORTED,
                         "%s: synthetic weights are MLX affine, MXFP4, or ModelOpt's NVFP4 or FP8, not \"%s\"",
                         c->config_path, method);
    }
    /* Hugging Face stores fused experts as parameters, not as modules. */
    const bool bare = wanted.rank == 3 && !json_is_text(json_member(c->config, "model_type"), "gpt_oss");
    if (!bits || cols % group) return add(c, module, bare ? "" : ".weight", DTYPE_BF16, wanted, recipe, err);

    *last = cols * bits / 32;
    TRY(add(c, module, ".weight", DTYPE_U32, wanted, (tensor_recipe){0}, err));
    /* A power of two, so that rounding to bfloat16 leaves the weights centred on zero. */
    const float top = (float)((1 << bits) - 1), step = exp2f(roundf(log2f(2 * range / top)));
    *last = cols / group;
    recipe.mean = step;
    recipe.spread = step / 16;
    TRY(add(c, module, ".scales", DTYPE_BF16, wanted, recipe, err));
    recipe.mean = -step * top / 2;
    recipe.spread = recipe.mean / 16;
    return add(c, module, ".biases", DTYPE_BF16, wanted, recipe, err);
}
