/* The stages of encoders' tokenizers, which GGUF only names, as tokenizer.json has them. Each is NULL if memory ran
 * out. */
#pragma once

#include "base/gguf.h"

/* BERT's WordPiece. */
json_t *gguf_wordpiece_stages(const gguf_file *f);
/* XLM-R's Unigram. */
json_t *gguf_unigram_stages(const gguf_file *f);
/* The post-processor that frames a text or a pair: `type` is BertProcessing or RobertaProcessing. */
json_t *gguf_cls_and_sep(const gguf_file *f, const char *type);
