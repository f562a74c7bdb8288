/* Where a checkpoint's folder has its config and its tokenizer. Nearly all have both at the top, but a Laya checkpoint
 * has each in a folder of its own. */
#pragma once

#include "base/folder.h"

#define LAYA_SETTINGS_FILE "rl_agent_config.json"
#define LAYA_CONFIG_FILE "encoder/config.json"

static inline const char *model_config_file(const char *folder) {
    return path_exists_in(folder, LAYA_SETTINGS_FILE) ? LAYA_CONFIG_FILE : "config.json";
}

static inline const char *model_tokenizer_file(const char *folder) {
    return path_exists_in(folder, LAYA_SETTINGS_FILE) ? "tokenizer/tokenizer.json" : "tokenizer.json";
}

static inline const char *model_tokenizer_config_file(const char *folder) {
    return path_exists_in(folder, LAYA_SETTINGS_FILE) ? "tokenizer/tokenizer_config.json" : "tokenizer_config.json";
}
