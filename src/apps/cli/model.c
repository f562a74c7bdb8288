#include "apps/cli/model.h"

#include <string.h>

#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "workbench/catalog/catalog.h"
#include "workbench/catalog/find.h"

#define MODEL(member) offsetof(gesso_model_options, member)
#define REQUEST(member) offsetof(gesso_request_options, member)

static const setting model_rows[] = {
    {"device", SETTING_WORD, MODEL(device), "auto|cpu|cuda|cuda:N", "auto takes a GPU that the model fits"},
    {"threads", SETTING_INT, MODEL(threads), "N", "default: the cores that this process may use"},
    {"precision", SETTING_ENUM, MODEL(precision), "fast|exact", "exact computes in float32, on the CPU"},
    {"kernels", SETTING_WORD, MODEL(kernels), "auto|portable|avx2|avx512|neon|sm80|sm90", "force one set of kernels"},
    {"memory-budget", SETTING_BYTES, MODEL(memory_budget), "SIZE", "for weights, scratch and cache, such as 24G"},
    {"chat-template", SETTING_TEXT, MODEL(chat_template), "FILE", "use this template, not the checkpoint's"},
    /* loading_settings ends here. */
    {"context", SETTING_INT, MODEL(context), "N", "the most tokens of a prompt and its reply"},
    {"prefill-step-size", SETTING_INT, MODEL(prefill_step_size), "N", "the most prompt tokens in one pass"},
    {"activations", SETTING_ENUM, MODEL(activations), "bf16|int8",
     "on a GPU; int8 is faster and a little less accurate"},
    {"deterministic", SETTING_BOOL, MODEL(deterministic), NULL, "on a GPU, keep replies the same whatever else runs"},
    {"adapter", SETTING_TEXTS, MODEL(adapters), "DIR", "apply a LoRA adapter (repeatable)"},
    {"kv-bits", SETTING_INT, MODEL(kv_bits), "4|8", "quantize the cache"},
    {"kv-group-size", SETTING_INT, MODEL(kv_group_size), "N", "32, 64 (the default) or 128"},
    {"kv-config", SETTING_TEXT, MODEL(kv_config), "FILE|auto", "quantize the cache layer by layer"},
    {"quantized-kv-start", SETTING_INT, MODEL(quantized_kv_start), "N",
     "leave the cache of this many first tokens as it is"},
    {"image-tokens", SETTING_INT, MODEL(image_tokens), "N", "the most that an image takes; default: the checkpoint's"},
    {"fetch-images", SETTING_ENUM, MODEL(fetch_images), "none|public|any", "the image URLs to follow; default: none"},
};
const setting_table model_settings = SETTING_TABLE("Model", model_rows);
const setting_table loading_settings = {"Model", model_rows, 6};

static const setting sampling_rows[] = {
    {"max-tokens", SETTING_INT, REQUEST(max_tokens), "N", "default: until a stop or the end of the context"},
    {"seed", SETTING_SEED, REQUEST(seed), "N", "default: a fresh one, which is reported"},
    {"temperature", SETTING_FLOAT, REQUEST(temperature), "T", "0 takes the likeliest token"},
    {"top-p", SETTING_FRACTION, REQUEST(top_p), "P", "keep the likeliest tokens, up to this mass; 1 is off"},
    {"top-k", SETTING_INT, REQUEST(top_k), "K", "keep this many of the likeliest tokens; 0 is off"},
    {"stop", SETTING_TEXTS, REQUEST(stop_strings), "TEXT", "end the reply before this text (repeatable)"},
    {"stop-id", SETTING_IDS, REQUEST(stop_ids), "IDS", "end the reply before these tokens (repeatable)"},
    {"hide-id", SETTING_IDS, REQUEST(hidden_ids), "IDS", "leave these tokens out of the text (repeatable)"},
    {"ignore-eos", SETTING_BOOL, REQUEST(ignore_eos), NULL, "run on through the model's own end tokens"},
    {"min-p", SETTING_FRACTION, REQUEST(min_p), "P", "keep tokens with this share of the best one's probability"},
    {"min-tokens-to-keep", SETTING_INT, REQUEST(min_tokens_to_keep), "N", "that --min-p always leaves"},
    {"xtc-probability", SETTING_FRACTION, REQUEST(xtc_probability), "P", "how often the likeliest tokens are left out"},
    {"xtc-threshold", SETTING_FRACTION, REQUEST(xtc_threshold), "P",
     "the probability above which a token counts as likely"},
    {"xtc-exempt", SETTING_IDS, REQUEST(xtc_exempt), "IDS", "default: the end tokens and the newline"},
    {"logit-bias", SETTING_BIASES, REQUEST(logit_bias), "ID=BIAS,...", "add to these tokens' logits (repeatable)"},
    {"suppress-tokens", SETTING_IDS, REQUEST(suppress_tokens), "IDS", "never write these tokens (repeatable)"},
    {"repetition-penalty", SETTING_FLOAT, REQUEST(repetition_penalty), "R",
     "divide the logits of recent tokens by this"},
    {"presence-penalty", SETTING_SIGNED, REQUEST(presence_penalty), "X",
     "subtract this from the logits of tokens in the reply"},
    {"frequency-penalty", SETTING_SIGNED, REQUEST(frequency_penalty), "X", "subtract this for each use in the reply"},
    {"repetition-context-size", SETTING_INT, REQUEST(repetition_context_size), "N",
     "the tokens that count as recent; 0: all"},
    {"presence-context-size", SETTING_INT, REQUEST(presence_context_size), "N",
     "penalize the last N tokens instead, the prompt's too; 0: all"},
    {"frequency-context-size", SETTING_INT, REQUEST(frequency_context_size), "N", "likewise"},
    {"logprobs", SETTING_BOOL, REQUEST(logprobs), NULL, "report each token's logprob"},
    {"top-logprobs", SETTING_INT, REQUEST(top_logprobs), "K", "and those of the K best, up to 20"},
    {"curve", SETTING_POINTS, REQUEST(curve), "X:Y,...", "draw a token of X percent with the weight Y"},
    {"hlg", SETTING_BOOL, REQUEST(hlg), NULL, "draw through an HLG tone curve"},
    {"hlg-mode", SETTING_ENUM, REQUEST(hlg_mode), "piecewise|oetf|eotf|pipeline|shaper", "which one"},
    {"hlg-gain", SETTING_FLOAT, REQUEST(hlg_gain), "M", "piecewise: the middle's slope; default: 1 / temperature"},
    {"hlg-width", SETTING_FLOAT, REQUEST(hlg_width), "NATS", "piecewise: half of the straight part"},
    {"hlg-shoulder", SETTING_SIGNED, REQUEST(hlg_shoulder), "B", "piecewise: the roll-off above it; 0: none"},
    {"hlg-toe", SETTING_SIGNED, REQUEST(hlg_toe), "B", "piecewise: the roll-off below it; 0: none"},
    {"hlg-pivot", SETTING_ENUM, REQUEST(hlg_pivot), "top|entropy|median",
     "piecewise: what the middle is measured from"},
    {"hlg-pivot-offset", SETTING_SIGNED, REQUEST(hlg_pivot_offset), "NATS", "piecewise: how far below that it lies"},
    {"hlg-lw", SETTING_FLOAT, REQUEST(hlg_lw), "NITS", "eotf, pipeline, shaper: the luminance that sets gamma"},
    {"hlg-max-brightness", SETTING_FLOAT, REQUEST(hlg_max_brightness), "S", "pipeline, shaper: the best token's score"},
    {"hlg-window", SETTING_FLOAT, REQUEST(hlg_window), "NATS", "shaper: the range below the best token that it spans"},
    {"hlg-x-m", SETTING_FRACTION, REQUEST(hlg_x_m), "X", "shaper: where the shoulder begins"},
    {"hlg-y-m", SETTING_FLOAT, REQUEST(hlg_y_m), "Y", "shaper: the height there"},
    {"hlg-s-m", SETTING_FLOAT, REQUEST(hlg_s_m), "S", "shaper: the slope there"},
    {"hlg-x-floor", SETTING_FRACTION, REQUEST(hlg_x_floor), "X", "shaper: where the toe begins"},
    {"hlg-y-floor", SETTING_FLOAT, REQUEST(hlg_y_floor), "Y", "shaper: the height there"},
    {"hlg-p", SETTING_FLOAT, REQUEST(hlg_p), "P", "shaper: the toe's power"},
    {"hlg-shoulder-a", SETTING_FLOAT, REQUEST(hlg_shoulder_a), "A", "shaper: the shoulder's softness"},
    {"hlg-target-gap", SETTING_FLOAT, REQUEST(hlg_target_gap), "GAP", "shaper: the best token's lead in score ..."},
    {"hlg-ref-gap", SETTING_FLOAT, REQUEST(hlg_ref_gap), "NATS", "... over one this far below it"},
};
const setting_table sampling_settings = SETTING_TABLE(
    "Sampling (defaults are the checkpoint's; filters, penalties and curves are not for diffusion)", sampling_rows);

static const setting diffusion_rows[] = {
    {"diffusion-sampler", SETTING_ENUM, REQUEST(diffusion_sampler), "confidence-threshold|entropy-bound",
     "how a step chooses the positions to keep"},
    {"diffusion-threshold", SETTING_FRACTION, REQUEST(diffusion_threshold), "P",
     "the probability that reveals a position"},
    {"entropy-bound", SETTING_FLOAT, REQUEST(entropy_bound), "NATS", "the entropy that a step may accept"},
    {"max-denoising-steps", SETTING_INT, REQUEST(max_denoising_steps), "N", "the most steps for one block"},
    {"t-max", SETTING_FLOAT, REQUEST(t_max), "T", "the logits' divisor at a block's first step"},
    {"t-min", SETTING_FLOAT, REQUEST(t_min), "T", "what that divisor falls towards"},
    {"stability-threshold", SETTING_INT, REQUEST(stability_threshold), "N",
     "end a block unchanged for this many steps,"},
    {"confidence-threshold", SETTING_FLOAT, REQUEST(confidence_threshold), "H", "if its mean entropy is under this"},
    {"min-canvas-length", SETTING_INT, REQUEST(min_canvas_length), "N", "the narrowest block"},
    {"max-canvas-length", SETTING_INT, REQUEST(max_canvas_length), "N", "the widest block"},
    {"full-canvas", SETTING_BOOL, REQUEST(full_canvas), NULL, "give every block the model's full width"},
    {"max-repairs", SETTING_INT, REQUEST(max_repairs), "N", "fresh tries of the part of a block that breaks a schema"},
    {"empty-retries", SETTING_INT, REQUEST(empty_retries), "N", "fresh tries of a chat reply that comes out empty"},
};
const setting_table diffusion_settings = SETTING_TABLE("Diffusion", diffusion_rows);

static gesso_status find_or_download(const char *repo, hub_parts parts, char folder[PATH_MAX], gesso_error *err) {
    hub_settings hub;
    TRY(hub_settings_from_environment(&hub, err));
    if (hub_cache_find(hub.cache, repo, "main", parts, folder)) return GESSO_OK;

    hub_snapshot snapshot;
    const hub_request request = {
        .repo = repo, .parts = parts, .check_config = parts == HUB_MODEL ? catalog_check_config : NULL};
    const gesso_status status = download_with_progress(&hub, &request, &snapshot, err);
    if (status == GESSO_OK) memcpy(folder, snapshot.folder, PATH_MAX);
    if (status != GESSO_OK) error_prefix(err, "%s is neither a folder nor in the cache", repo);
    return status;
}

gesso_status model_locate(const char *name, hub_parts parts, char folder[PATH_MAX], gesso_error *err) {
    if (catalog_is_hub_id(name)) return find_or_download(name, parts, folder, err);
    local_model found;
    TRY(catalog_find(name, parts, &found, err));
    memcpy(folder, found.folder, PATH_MAX);
    return GESSO_OK;
}

gesso_status model_find(const char *name, hub_parts parts, char folder[PATH_MAX], gesso_error *err) {
    TRY(model_locate(name, parts, folder, err));
    folder_pin(folder);
    return GESSO_OK;
}

gesso_status model_open(const gesso_model_options *options, gesso_model **out, gesso_error *err) {
    TRY(gesso_model_open(options, out, err));
    const gesso_model_info *info = gesso_model_describe(*out);
    if (info->gpu_passed_over) note("running on %s: %s", info->device, info->gpu_passed_over);
    return GESSO_OK;
}

gesso_status model_open_named(const char *name, const arguments *args, gesso_model **out, gesso_error *err) {
    return model_open_with(name, args, GESSO_MODEL_OPTIONS(.path = NULL), out, err);
}

gesso_status model_open_with(const char *name, const arguments *args, gesso_model_options options, gesso_model **out,
                             gesso_error *err) {
    char folder[PATH_MAX];
    *out = NULL;
    TRY(model_find(name, HUB_MODEL, folder, err));
    options.path = folder;
    flags_apply(args, &model_settings, &options);
    return model_open(&options, out, err);
}

gesso_request_options request_from_flags(const gesso_model *model, const arguments *args) {
    gesso_request_options options;
    gesso_request_defaults(model, &options, sizeof options);
    flags_apply(args, &sampling_settings, &options);
    flags_apply(args, &diffusion_settings, &options);
    return options;
}
