/* A family reads its config.json, and writes its model's program in the words of steps.h and encoder_steps.h. */
#pragma once

#include "runtime/model/encoder_steps.h"

/* Each model_type, and the function that describes it. */
#define FAMILIES(ROW)                                                                                                  \
    ROW("diffusion_gemma", describe_diffusion_gemma)                                                                   \
    ROW("llada2_moe", describe_llada2)                                                                                 \
    ROW("nemotron_labs_diffusion", describe_nemotron_diffusion)                                                        \
    ROW("gemma4", describe_gemma4)                                                                                     \
    ROW("gemma4_text", describe_gemma4)                                                                                \
    ROW("gemma4_unified", describe_gemma4_unified)                                                                     \
    ROW("gemma4_unified_text", describe_gemma4_unified)                                                                \
    ROW("gemma3", describe_gemma3)                                                                                     \
    ROW("gemma3_text", describe_gemma3)                                                                                \
    ROW("gpt_oss", describe_gpt_oss)                                                                                   \
    ROW("lfm2", describe_lfm2)                                                                                         \
    ROW("mistral", describe_mistral)                                                                                   \
    ROW("ministral", describe_mistral)                                                                                 \
    ROW("ministral3", describe_mistral)                                                                                \
    ROW("mistral3", describe_mistral)                                                                                  \
    ROW("phi3", describe_phi3)                                                                                         \
    ROW("llama", describe_llama)                                                                                       \
    ROW("qwen2", describe_qwen2)                                                                                       \
    ROW("qwen3", describe_qwen3)                                                                                       \
    ROW("qwen3_moe", describe_qwen3_moe)                                                                               \
    ROW("qwen3_5", describe_qwen3_5)                                                                                   \
    ROW("qwen3_5_text", describe_qwen3_5)                                                                              \
    ROW("qwen3_5_moe", describe_qwen3_5_moe)                                                                           \
    ROW("qwen3_5_moe_text", describe_qwen3_5_moe)                                                                      \
    ROW("smollm3", describe_smollm3)                                                                                   \
    ROW("bert", describe_bert)                                                                                         \
    ROW("roberta", describe_roberta)                                                                                   \
    ROW("xlm-roberta", describe_roberta)                                                                               \
    ROW("mpnet", describe_mpnet)                                                                                       \
    ROW("nomic_bert", describe_nomic_bert)                                                                             \
    ROW("modernbert", describe_modernbert)                                                                             \
    ROW("GLiClass", describe_gliclass)

/* The same for checkpoints that only draft for another model. */
#define DRAFT_HEADS(ROW)                                                                                               \
    ROW("gemma4_assistant", describe_gemma4_assistant)                                                                 \
    ROW("gemma4_unified_assistant", describe_gemma4_assistant)                                                         \
    ROW("qwen3_5_mtp", describe_qwen3_5_mtp)

#define DECLARE_FAMILY(model_type, describe) void describe(builder *b);
FAMILIES(DECLARE_FAMILY)
DRAFT_HEADS(DECLARE_FAMILY)

/* For a checkpoint whose vision tower gesso does not run. */
static inline void refuse_images(const builder *b, const char *name) {
    error_record(&b->m->no_vision, GESSO_UNSUPPORTED, "gesso runs only %s's text model, so it cannot take images",
                 name);
}

/* All of a Mistral, or if `third` a Ministral 3, under the builder's root. */
void mistral_layers(builder *b, config c, bool third, const char *head, bool tied);

/* The router and the experts of the layer in scope, as Qwen's MoE models store them. */
value qwen_moe(builder *b, config c, value x, bool softmax_of_all);

/* Ends an encoder with its pooling, or a cross-encoder with classifier(tanh(pooler(the first row))). */
void end_like_bert(builder *b, value x, const char *pooler, const char *classifier);
/* All of a ModernBERT up to its final norm, from this section of the config. */
value modernbert_layers(builder *b, config c, const char *wrapper);

/* A ModernBERT checkpoint that has Laya's head. */
void describe_laya(builder *b);

/* The layers and the final norm of a Gemma 4 whose attention all reads its target's KV cache. */
void gemma_assistant_layers(builder *b, config c, value x);

/* Gemma 4's tower, or if `unified` its patch embedder; and Qwen3.5's tower. Each only if the checkpoint has one. */
void describe_gemma_vision(const builder *text, bool unified);
void describe_qwen_vision(const builder *text);
