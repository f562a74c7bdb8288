#include "apps/cli/model.h"

#include <string.h>

#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "workbench/catalog/catalog.h"
#include "workbench/catalog/find.h"

#define MODEL(member) offsetof(gesso_model_options, member)
#define REQUEST(member) offsetof(gesso_request_options, member)

static const flag model_rows[] = {
    {"device", FLAG_WORD, MODEL(device), "auto|cpu|cuda|cuda:N", "auto takes a GPU that the model fits"},
    {"threads", FLAG_COUNT, MODEL(threads), "N", "default: the cores that this process may use"},
    {"precision", FLAG_CHOICE, MODEL(precision), "fast|exact", "exact computes in float32, on the CPU"},
    {"kernels", FLAG_WORD, MODEL(kernels), "auto|portable|avx2|avx512|neon|sm80|sm90", "force one set of kernels"},
    {"memory-budget", FLAG_BYTES, MODEL(memory_budget), "SIZE", "for weights, scratch and cache, such as 24G"},
    {"chat-template", FLAG_TEXT, MODEL(chat_template), "FILE", "use this template, not the checkpoint's"},
    /* loading_flags ends here. */
    {"context", FLAG_COUNT, MODEL(context), "N", "the most tokens of a prompt and its reply"},
    {"prefill-step-size", FLAG_COUNT, MODEL(prefill_step_size), "N", "the most prompt tokens in one pass"},
    {"activations", FLAG_CHOICE, MODEL(activations), "bf16|int8",
     "on a GPU; int8 is faster and a little less accurate"},
    {"deterministic", FLAG_SWITCH, MODEL(deterministic), NULL, "on a GPU, keep replies the same whatever else runs"},
    {"adapter", FLAG_TEXTS, MODEL(adapters), "DIR", "apply a LoRA adapter (repeatable)"},
    {"kv-bits", FLAG_COUNT, MODEL(kv_bits), "4|8", "quantize the cache"},
    {"kv-group-size", FLAG_COUNT, MODEL(kv_group_size), "N", "32, 64 (the default) or 128"},
    {"kv-config", FLAG_TEXT, MODEL(kv_config), "FILE|auto", "quantize the cache layer by layer"},
    {"quantized-kv-start", FLAG_COUNT, MODEL(quantized_kv_start), "N",
     "leave the cache of this many first tokens as it is"},
    {"image-tokens", FLAG_COUNT, MODEL(image_tokens), "N", "the most that an image takes; default: the checkpoint's"},
    {"fetch-images", FLAG_CHOICE, MODEL(fetch_images), "none|public|any", "the image URLs to follow; default: none"},
};
const flag_table model_flags = FLAG_TABLE("Model", model_rows);
const flag_table loading_flags = {"Model", model_rows, 6};

static const flag sampling_rows[] = {
    {"max-tokens", FLAG_COUNT, REQUEST(max_tokens), "N", "default: until a stop or the end of the context"},
    {"seed", FLAG_SEED, REQUEST(seed), "N", "default: a fresh one, which is reported"},
    {"temperature", FLAG_REAL, REQUEST(temperature), "T", "0 takes the likeliest token"},
    {"top-p", FLAG_FRACTION, REQUEST(top_p), "P", "keep the likeliest tokens, up to this mass; 1 is off"},
    {"top-k", FLAG_COUNT, REQUEST(top_k), "K", "keep this many of the likeliest tokens; 0 is off"},
    {"stop", FLAG_TEXTS, REQUEST(stop_strings), "TEXT", "end the reply before this text (repeatable)"},
    {"stop-id", FLAG_IDS, REQUEST(stop_ids), "IDS", "end the reply before these tokens (repeatable)"},
    {"hide-id", FLAG_IDS, REQUEST(hidden_ids), "IDS", "leave these tokens out of the text (repeatable)"},
    {"ignore-eos", FLAG_SWITCH, REQUEST(ignore_eos), NULL, "run on through the model's own end tokens"},
    {"min-p", FLAG_FRACTION, REQUEST(min_p), "P", "keep tokens with this share of the best one's probability"},
    {"min-tokens-to-keep", FLAG_COUNT, REQUEST(min_tokens_to_keep), "N", "that --min-p always leaves"},
    {"xtc-probability", FLAG_FRACTION, REQUEST(xtc_probability), "P", "how often the likeliest tokens are left out"},
    {"xtc-threshold", FLAG_FRACTION, REQUEST(xtc_threshold), "P",
     "the probability above which a token counts as likely"},
    {"xtc-exempt", FLAG_IDS, REQUEST(xtc_exempt), "IDS", "default: the end tokens and the newline"},
    {"logit-bias", FLAG_BIASES, REQUEST(logit_bias), "ID=BIAS,...", "add to these tokens' logits (repeatable)"},
    {"suppress-tokens", FLAG_IDS, REQUEST(suppress_tokens), "IDS", "never write these tokens (repeatable)"},
    {"repetition-penalty", FLAG_REAL, REQUEST(repetition_penalty), "R", "divide the logits of recent tokens by this"},
    {"presence-penalty", FLAG_SIGNED, REQUEST(presence_penalty), "X",
     "subtract this from the logits of tokens in the reply"},
    {"frequency-penalty", FLAG_SIGNED, REQUEST(frequency_penalty), "X", "subtract this for each use in the reply"},
    {"repetition-context-size", FLAG_COUNT, REQUEST(repetition_context_size), "N",
     "the tokens that count as recent; 0: all"},
    {"presence-context-size", FLAG_COUNT, REQUEST(presence_context_size), "N",
     "penalize the last N tokens instead, the prompt's too; 0: all"},
    {"frequency-context-size", FLAG_COUNT, REQUEST(frequency_context_size), "N", "likewise"},
    {"logprobs", FLAG_SWITCH, REQUEST(logprobs), NULL, "report each token's logprob"},
    {"top-logprobs", FLAG_COUNT, REQUEST(top_logprobs), "K", "and those of the K best, up to 20"},
    {"curve", FLAG_POINTS, REQUEST(curve), "X:Y,...", "draw a token of X percent with the weight Y"},
    {"hlg", FLAG_SWITCH, REQUEST(hlg), NULL, "draw through an HLG tone curve"},
    {"hlg-mode", FLAG_CHOICE, REQUEST(hlg_mode), "piecewise|oetf|eotf|pipeline|shaper", "which one"},
    {"hlg-gain", FLAG_REAL, REQUEST(hlg_gain), "M", "piecewise: the middle's slope; default: 1 / temperature"},
    {"hlg-width", FLAG_REAL, REQUEST(hlg_width), "NATS", "piecewise: half of the straight part"},
    {"hlg-shoulder", FLAG_SIGNED, REQUEST(hlg_shoulder), "B", "piecewise: the roll-off above it; 0: none"},
    {"hlg-toe", FLAG_SIGNED, REQUEST(hlg_toe), "B", "piecewise: the roll-off below it; 0: none"},
    {"hlg-pivot", FLAG_CHOICE, REQUEST(hlg_pivot), "top|entropy|median", "piecewise: what the middle is measured from"},
    {"hlg-pivot-offset", FLAG_SIGNED, REQUEST(hlg_pivot_offset), "NATS", "piecewise: how far below that it lies"},
    {"hlg-lw", FLAG_REAL, REQUEST(hlg_lw), "NITS", "eotf, pipeline, shaper: the luminance that sets gamma"},
    {"hlg-max-brightness", FLAG_REAL, REQUEST(hlg_max_brightness), "S", "pipeline, shaper: the best token's score"},
    {"hlg-window", FLAG_REAL, REQUEST(hlg_window), "NATS", "shaper: the range below the best token that it spans"},
    {"hlg-x-m", FLAG_FRACTION, REQUEST(hlg_x_m), "X", "shaper: where the shoulder begins"},
    {"hlg-y-m", FLAG_REAL, REQUEST(hlg_y_m), "Y", "shaper: the height there"},
    {"hlg-s-m", FLAG_REAL, REQUEST(hlg_s_m), "S", "shaper: the slope there"},
    {"hlg-x-floor", FLAG_FRACTION, REQUEST(hlg_x_floor), "X", "shaper: where the toe begins"},
    {"hlg-y-floor", FLAG_REAL, REQUEST(hlg_y_floor), "Y", "shaper: the height there"},
    {"hlg-p", FLAG_REAL, REQUEST(hlg_p), "P", "shaper: the toe's power"},
    {"hlg-shoulder-a", FLAG_REAL, REQUEST(hlg_shoulder_a), "A", "shaper: the shoulder's softness"},
    {"hlg-target-gap", FLAG_REAL, REQUEST(hlg_target_gap), "GAP", "shaper: the best token's lead in score ..."},
    {"hlg-ref-gap", FLAG_REAL, REQUEST(hlg_ref_gap), "NATS", "... over one this far below it"},
};
const flag_table sampling_flags = FLAG_TABLE(
    "Sampling (defaults are the checkpoint's; filters, penalties and curves are not for diffusion)", sampling_rows);

static const flag diffusion_rows[] = {
    {"diffusion-sampler", FLAG_CHOICE, REQUEST(diffusion_sampler), "confidence-threshold|entropy-bound",
     "how a step chooses the positions to keep"},
    {"diffusion-threshold", FLAG_FRACTION, REQUEST(diffusion_threshold), "P",
     "the probability that reveals a position"},
    {"entropy-bound", FLAG_REAL, REQUEST(entropy_bound), "NATS", "the entropy that a step may accept"},
    {"max-denoising-steps", FLAG_COUNT, REQUEST(max_denoising_steps), "N", "the most steps for one block"},
    {"t-max", FLAG_REAL, REQUEST(t_max), "T", "the logits' divisor at a block's first step"},
    {"t-min", FLAG_REAL, REQUEST(t_min), "T", "what that divisor falls towards"},
    {"stability-threshold", FLAG_COUNT, REQUEST(stability_threshold), "N",
     "end a block unchanged for this many steps,"},
    {"confidence-threshold", FLAG_REAL, REQUEST(confidence_threshold), "H", "if its mean entropy is under this"},
    {"min-canvas-length", FLAG_COUNT, REQUEST(min_canvas_length), "N", "the narrowest block"},
    {"max-canvas-length", FLAG_COUNT, REQUEST(max_canvas_length), "N", "the widest block"},
    {"full-canvas", FLAG_SWITCH, REQUEST(full_canvas), NULL, "give every block the model's full width"},
    {"max-repairs", FLAG_COUNT, REQUEST(max_repairs), "N", "fresh tries of the part of a block that breaks a schema"},
    {"empty-retries", FLAG_COUNT, REQUEST(empty_retries), "N", "fresh tries of a chat reply that comes out empty"},
};
const flag_table diffusion_flags = FLAG_TABLE("Diffusion", diffusion_rows);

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
    flags_apply(args, &model_flags, &options);
    return model_open(&options, out, err);
}

gesso_request_options request_from_flags(const gesso_model *model, const arguments *args) {
    gesso_request_options options;
    gesso_request_defaults(model, &options, sizeof options);
    flags_apply(args, &sampling_flags, &options);
    flags_apply(args, &diffusion_flags, &options);
    return options;
}
