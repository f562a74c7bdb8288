/* The settings with which a model is opened. Each defaults to 0 or NULL. */
#include "base/settings/table.h"

#define FIELD(member) SETTING_FIELD(gesso_model_options, member)

static const setting model_rows[] = {
    {"device", SETTING_WORD, FIELD(device), "auto|cpu|cuda|cuda:N|cuda:N,cuda:N",
     "auto takes the GPUs, and host memory for what does not fit"},
    {"threads", SETTING_INT, FIELD(threads), "N", "default: the cores that this process may use"},
    {"precision", SETTING_ENUM, FIELD(precision), "fast|exact", "exact computes in float32, on the CPU"},
    {"kernels", SETTING_WORD, FIELD(kernels), "auto|portable|avx2|avx512|neon|sm80|sm86|sm90",
     "force one set of kernels"},
    {"memory-budget", SETTING_BYTES, FIELD(memory_budget), "SIZE", "for weights, scratch and KV cache, such as 24G"},
    {"chat-template", SETTING_TEXT, FIELD(chat_template), "FILE", "use this template, not the checkpoint's"},
    /* The rows above are loading_settings. */
    {"context", SETTING_INT, FIELD(context), "N", "the most tokens of a prompt and its reply", .most = 1 << 24},
    {"prefill-step-size", SETTING_INT, FIELD(prefill_step_size), "N", "the most prompt tokens in one pass",
     .most = 1 << 16},
    {"activations", SETTING_ENUM, FIELD(activations), "bf16|int8",
     "on a GPU; int8 is faster and a little less accurate"},
    {"deterministic", SETTING_BOOL, FIELD(deterministic), NULL, "on a GPU, keep replies the same whatever else runs"},
    {"adapter", SETTING_TEXTS, FIELD(adapters), "DIR", "apply a LoRA adapter (repeatable)"},
    {"draft-model", SETTING_TEXT, FIELD(draft_model), "MODEL",
     "a smaller model or draft head for speculative decoding"},
    {"kv-bits", SETTING_INT, FIELD(kv_bits), "4|8", "quantize the KV cache"},
    {"kv-group-size", SETTING_INT, FIELD(kv_group_size), "N", "32, 64 (the default) or 128"},
    {"kv-config", SETTING_TEXT, FIELD(kv_config), "FILE|auto", "quantize the KV cache layer by layer"},
    {"quantized-kv-start", SETTING_INT, FIELD(quantized_kv_start), "N",
     "leave this many first tokens of the KV cache unquantized"},
    {"pooling", SETTING_WORD, FIELD(pooling), POOLING_NAMES,
     "embed by this pooling, whatever the model was trained for"},
    {"image-tokens", SETTING_INT, FIELD(image_tokens), "N", "the most tokens of an image; default: the checkpoint's"},
    {"fetch-images", SETTING_ENUM, FIELD(fetch_images), "none|public|any", "the image URLs to follow; default: none"},
};
const setting_table model_settings = SETTING_TABLE("Model", model_rows);
const setting_table loading_settings = {"Model", model_rows, 6};
