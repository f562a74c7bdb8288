/* llama.cpp's converter stores a multi-token prediction (MTP) head as more layers, after the model's own. */
#pragma once

#include "runtime/checkpoint/checkpoint.h"

/* Gives Qwen3.5's head, whose layers start at number `first`, the names and the config that Hugging Face has. A file
 * with the head alone becomes a checkpoint of the type qwen3_5_mtp. */
gesso_status gguf_name_mtp(checkpoint *c, size_t first, size_t layers, gesso_error *err);
