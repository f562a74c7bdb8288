/* The words that an encoder's family writes its program in, beside those of steps.h. A post-norm layer reads:
 *
 *     x = post_norm(b, "output.LayerNorm", add(b, x, plain_mlp(b, "intermediate.dense", "output.dense", x, ...)),
 * true);
 *
 * An encoder's program ends in float32 rows, one for each output of a span: pooled states, or what a head makes of
 * them.
 */
#pragma once

#include "runtime/model/rope.h"
#include "runtime/model/steps.h"

/* ---- The frame ---- */

/* Makes the model an encoder of at most `positions` tokens, and looks its tokens up in `table`. Its tensors are under
 * `wrapper` if it was saved with a head, and else have no prefix. The model's hidden size and vocabulary must be set.
 */
value begin_encoder(builder *b, const char *wrapper, const char *table, size_t positions);
/* As begin_layer, with the scope <root><layers>.<index>. */
void begin_encoder_layer(builder *b, const char *layers, size_t index);
/* Whether the checkpoint has a head that gives one score for a pair of texts, and is to be used for that. */
bool is_cross_encoder(const builder *b);
/* Ends the program with the pooling that the model's embeddings have. */
void end_with_pooling(builder *b, value x);
/* Ends a cross-encoder's program with the linear layer that gives the score. */
void end_with_score(builder *b, const char *module, value x);
/* Says that the program's outputs are for decisions, which the model was trained to make in this many tokens. */
void make_decision_model(builder *b, size_t tokens);

/* ---- Steps on all rows ---- */

/* Adds learned embeddings to the residual stream. Either module may be NULL. See add_embeddings_op. */
value add_embeddings(builder *b, value x, const char *positions, int32_t padding_id, const char *segments,
                     size_t segment_count);
/* A LayerNorm for a sublayer to read; and one whose result goes on as the residual stream, or as a head's rows. */
value layer_norm(builder *b, const char *module, value x, bool biased);
value post_norm(builder *b, const char *module, value x, bool biased);
/* kind(x), or if `gated`, kind(the first half of x) * (the second half). */
value activate(builder *b, value x, activation kind, bool gated);
/* down(kind(up(x))), with biases. */
value plain_mlp(builder *b, const char *up, const char *down, value x, size_t width, activation kind);

/* Attention with this many heads over this hidden size, with no RoPE, window or bias. */
encoder_attention_op encoder_heads(builder *b, size_t hidden, size_t heads);
/* Gives the heads RoPE, for all of the model's positions. */
void add_rope(builder *b, config parameters, float theta, encoder_attention_op *heads);
/* Of queries, keys and values side by side. */
value attend_both_ways(builder *b, encoder_attention_op heads, value qkv);

/* ---- Steps on the outputs' rows ---- */

value pool_rows(builder *b, value x, row_reduction reduction);
value dense(builder *b, const char *module, value x, size_t width, bool biased, activation kind);

/* As config_activation, for `activate` and `dense`, which also have exact GELU and ReLU. */
activation config_any_activation(config c, const char *key, const char *fallback);
