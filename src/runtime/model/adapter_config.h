/* adapter_config.json, as mlx-lm and PEFT write it. */
#pragma once

#include "runtime/checkpoint/config.h"

/* Refuses what is more than plain LoRA. */
void adapter_config_check(config c);
/* The factor of a module's b a. */
float adapter_config_scale(config c, const char *name, size_t rank);
