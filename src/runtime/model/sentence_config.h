/* How a checkpoint's outputs become an embedding or a score, as sentence-transformers' files say: modules.json, the
 * pooling module's config.json, sentence_bert_config.json and config_sentence_transformers.json. */
#pragma once

#include "runtime/checkpoint/config.h"

/* After the first, in the order of POOLING_NAMES. */
typedef enum { POOLING_NONE, POOLING_CLS, POOLING_MEAN, POOLING_MAX, POOLING_LAST } pooling_mode;

typedef struct {
    pooling_mode pooling;
    gesso_error no_pooling; /* why it is POOLING_NONE */
    bool normalize;         /* vectors are scaled to length 1 */
    bool skips_prompt;      /* a prompt's tokens are not pooled */
    bool lowercase;
    size_t max_tokens;      /* of an input, as the model was tuned; 0 if no file says */
    bool keeps_end;         /* a text that is cut loses its start */
    size_t dimensions;      /* that a vector keeps unless the caller says; 0: all */
    bool raw_scores;        /* a cross-encoder's score is its logit, with no sigmoid */
    bool has_modules;       /* there is a modules.json */
    bool pooling_file_lost; /* modules.json lists a pooling module, but a conversion has dropped its folder */

    json_t *settings; /* config_sentence_transformers.json, which has the named prompts; or NULL */
} sentence_config;

/* `top` is config.json, and takes any fault. `folder` may be NULL. `pooling`, if not NULL, replaces the checkpoint's
 * modules. The caller releases `settings`. */
sentence_config sentence_config_read(const char *folder, config top, const char *pooling);
/* A causal model can only be pooled at its last token. `headless` says that it was saved with no LM head. */
void sentence_config_for_causal(sentence_config *s, bool headless);
/* The prompt of this name, or for NULL the default prompt, which may be "". It belongs to the config. */
gesso_status sentence_config_prompt(const sentence_config *s, const char *name, const char **out, gesso_error *err);
