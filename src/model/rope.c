#include "model/rope.h"

#include <math.h>
#include <string.h>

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

const vector *build_rope(builder *b, config parameters, rope_defaults defaults, size_t head_dim) {
    const char *type = config_text(parameters, "rope_type", config_text(parameters, "type", defaults.type));
    const bool plain = strcmp(type, "default") == 0, llama3 = strcmp(type, "llama3") == 0;
    const bool proportional = strcmp(type, "proportional") == 0;
    const float theta = config_real(parameters, "rope_theta", defaults.theta);
    const float factor = plain ? 1 : config_real(parameters, "factor", 1);
    const float share = config_real(parameters, "partial_rotary_factor", proportional ? defaults.rotated_share : 1);
    if (!plain && !llama3 && !proportional && strcmp(type, "linear") != 0)
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "%s: the RoPE type \"%s\" is not supported; default, linear, llama3 and proportional are",
                  parameters.file, type);
    if (share != 1 && !proportional)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: \"partial_rotary_factor\" is supported only in proportional RoPE",
                  parameters.file);
    if (theta < 1 || factor == 0 || share > 1)
        fail_once(b->fault, GESSO_INVALID, "%s: RoPE's theta, factor or partial_rotary_factor is out of range",
                  parameters.file);

    vector *frequencies = build_zeros(b, head_dim / 2);
    /* Proportional RoPE keeps the spacing of the whole head, and leaves the slowest pairs unturned. */
    for (size_t i = 0; frequencies && i < (size_t)(share * (float)head_dim) / 2; i++) {
        const float frequency = 1 / powf(theta, (float)(2 * i) / (float)head_dim);
        frequencies->host[i] = llama3 ? llama3_frequency(parameters, frequency, factor) : frequency / factor;
    }
    return frequencies;
}
