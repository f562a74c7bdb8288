/* Each family maps its config.json and tensor names onto a model's description. */
#pragma once

#include "runtime/model/builder.h"

void describe_diffusion_gemma(builder *b);
void describe_gemma4(builder *b);
void describe_gemma4_unified(builder *b);
void describe_llama(builder *b);
void describe_qwen2(builder *b);
void describe_qwen3(builder *b);
void describe_qwen3_moe(builder *b);
void describe_qwen3_5(builder *b);
void describe_qwen3_5_moe(builder *b);

/* The router and experts of the layer in scope. */
void describe_qwen_experts(builder *b, config c, layer *l);

/* Gemma 4's tower, or if `unified` its patch embedder, if the checkpoint has one under `prefix`. A fault in it leaves
 * the model without vision, and with the reason, since the text model is still of use. */
void describe_gemma_vision(const builder *text, const char *prefix, bool unified);
