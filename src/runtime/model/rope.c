#include "runtime/model/rope.h"

#include <math.h>
#include <string.h>

#include "base/size.h"

/* Llama 3 slows long waves by `factor`, leaves short ones alone, and blends those between. */
static float llama3_frequency(config parameters, float frequency, float factor) {
    const float low = config_real(parameters, "low_freq_factor", 1),
                high = config_real(parameters, "high_freq_factor", 4);
    const float trained = (float)config_size(parameters, "original_max_position_embeddings", 0);
    const float turns = trained / (2 * (float)M_PI / frequency);
    if (turns >= high) return frequency;
    if (turns <= low) return frequency / factor;
    const float blend = (turns - low) / (high - low);
    return (1 - blend) * frequency / factor + blend * frequency;
}

/* YaRN does the same, with a blend that is linear in the pair's number. */
static void yarn_frequencies(config parameters, double theta, double trained, float factor, vector *frequencies) {
    const double pairs = (double)frequencies->length;
    /* The pairs that turn this many times within the trained context. */
    double fast = pairs * log(trained / (2 * M_PI * config_real(parameters, "beta_fast", 32))) / log(theta);
    double slow = pairs * log(trained / (2 * M_PI * config_real(parameters, "beta_slow", 1))) / log(theta);
    const bool whole = config_flag(parameters, "truncate", true);
    fast = fmax(whole ? floor(fast) : fast, 0);
    slow = fmin(whole ? ceil(slow) : slow, 2 * pairs - 1);
    for (size_t i = 0; i < frequencies->length; i++) {
        const float slowed = (float)fmin(fmax(((double)i - fast) / (slow == fast ? 0.001 : slow - fast), 0), 1);
        frequencies->host[i] *= slowed / factor + 1 - slowed;
    }
}

/* What the rotated dimensions of both q and k are multiplied by. */
static float yarn_gain(config parameters, float factor) {
    const float growth = 0.1f * logf(fmaxf(factor, 1));
    const float own = config_real(parameters, "mscale", 0), all = config_real(parameters, "mscale_all_dim", 0);
    return config_real(parameters, "attention_factor",
                       own > 0 && all > 0 ? (1 + own * growth) / (1 + all * growth) : 1 + growth);
}

/* Only the dot products of q and k matter, so q takes the gain of both. */
static void scale_rotated(attention_shape *a, float gain) {
    if (a->frequencies->length == a->head_dim / 2)
        a->scale *= gain * gain;
    else
        a->gain.excess = gain * gain - 1;
}

static void apply_yarn(builder *b, config parameters, float theta, vector *frequencies, attention_shape *a) {
    static const char *const trained_key = "original_max_position_embeddings";
    model *m = b->m;
    const double trained = (double)config_size(parameters, trained_key, m->context);
    const float factor = config_real(parameters, "factor", (float)((double)m->context / trained));
    yarn_frequencies(parameters, theta, trained, factor, frequencies);
    /* Model cards tell users to add the scaling, and to leave max_position_embeddings as it was. */
    if (config_has(parameters, trained_key))
        m->context = size_max(m->context, (size_t)fmin(trained * factor, CONFIG_SIZE_MAX));
    scale_rotated(a, yarn_gain(parameters, factor));
}

/* The list has a number for each pair. */
static void divide_frequencies(config parameters, const char *key, vector *frequencies) {
    const json_t *divisors = json_member(parameters.object, key);
    bool valid = json_array_size(divisors) == frequencies->length;
    for (size_t i = 0; valid && i < frequencies->length; i++) {
        const float divisor = (float)json_number_value(json_array_get(divisors, i));
        valid = divisor >= 0x1p-10f;
        frequencies->host[i] /= valid ? divisor : 1;
    }
    if (!valid)
        fail_once(parameters.fault, GESSO_INVALID,
                  "%s: RoPE has %zu pairs, so \"%s\" must be as many positive divisors of their frequencies",
                  parameters.file, frequencies->length, key);
}

/* LongRoPE has divisors for sequences of up to the trained length, and others for longer ones. A sequence's cached keys
 * cannot change as it grows, so the context chooses for all sequences, as it does in vLLM and llama.cpp. */
static void apply_longrope(builder *b, config parameters, vector *frequencies, attention_shape *a) {
    static const char *const trained_key = "original_max_position_embeddings";
    const size_t trained = config_size(b->top, trained_key, config_size(parameters, trained_key, b->m->context));
    const size_t context = b->context ? b->context : b->m->context;
    divide_frequencies(parameters, context > trained ? "long_factor" : "short_factor", frequencies);
    const float factor = config_real(parameters, "factor", (float)b->m->context / (float)trained);
    const float gain = sqrtf(1 + logf(fmaxf(factor, 1)) / logf(fmaxf((float)trained, 2)));
    scale_rotated(a, config_real(parameters, "attention_factor", gain));
}

void build_rope(builder *b, config parameters, rope_defaults defaults, attention_shape *a) {
    const char *type = config_text(parameters, "rope_type", config_text(parameters, "type", defaults.type));
    const bool plain = strcmp(type, "default") == 0, llama3 = strcmp(type, "llama3") == 0;
    const bool proportional = strcmp(type, "proportional") == 0, yarn = strcmp(type, "yarn") == 0;
    const bool longrope = strcmp(type, "longrope") == 0 || strcmp(type, "su") == 0;
    const bool shares = proportional || defaults.partial;
    const float theta = config_real(parameters, "rope_theta", defaults.theta);
    const float factor = plain ? 1 : config_real(parameters, "factor", 1);
    const float share = config_real(parameters, "partial_rotary_factor", shares ? defaults.rotated_share : 1);
    if (!plain && !llama3 && !proportional && !yarn && !longrope && strcmp(type, "linear") != 0)
        fail_once(
            b->fault, GESSO_UNSUPPORTED,
            "%s: the RoPE type \"%s\" is not supported; default, linear, llama3, longrope, proportional and yarn are",
            parameters.file, type);
    if (plain && !config_has(parameters, "rope_type") && !config_has(parameters, "type") &&
        config_real(parameters, "factor", 1) != 1)
        fail_once(b->fault, GESSO_INVALID, "%s: RoPE has a \"factor\", but no \"rope_type\" that says how it scales",
                  parameters.file);
    if (share != 1 && !shares)
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "%s: in this family \"partial_rotary_factor\" is supported only in proportional RoPE",
                  parameters.file);
    if (theta < 1 || factor == 0 || share > 1)
        fail_once(b->fault, GESSO_INVALID, "%s: RoPE's theta, factor or partial_rotary_factor is out of range",
                  parameters.file);
    if (!builder_ok(b)) return;

    /* Proportional RoPE keeps the spacing of the whole head, and leaves the slowest pairs unrotated. */
    const size_t rotated = (size_t)(share * (float)a->head_dim) / 2, pairs = proportional ? a->head_dim / 2 : rotated;
    vector *frequencies = build_zeros(b, pairs);
    if (!frequencies) return;
    for (size_t i = 0; i < rotated; i++) {
        const float frequency = 1 / powf(theta, (float)i / (float)pairs);
        frequencies->host[i] = llama3             ? llama3_frequency(parameters, frequency, factor)
                               : yarn || longrope ? frequency
                                                  : frequency / factor;
    }
    a->frequencies = frequencies;
    /* GGUF states Llama 3's scaling, and Gemma's unrotated pairs, in this way. */
    if (config_has(parameters, "frequency_divisors")) divide_frequencies(parameters, "frequency_divisors", frequencies);
    if (yarn) apply_yarn(b, parameters, theta, frequencies, a);
    if (longrope) apply_longrope(b, parameters, frequencies, a);
}
