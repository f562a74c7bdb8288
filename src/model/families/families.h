/* Each family maps its config.json and tensor names onto a model's description. */
#pragma once

#include "model/builder.h"

void describe_diffusion_gemma(builder *b);
void describe_gemma4(builder *b);
void describe_llama(builder *b);
void describe_qwen2(builder *b);
void describe_qwen3(builder *b);

/* Asks for the tensors of Gemma 4's vision tower and its projection, so that a synthetic checkpoint is whole. */
void list_gemma_vision(builder *b, const char *prefix);
