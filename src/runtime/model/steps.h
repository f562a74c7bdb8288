/* The words that a family writes its program in. Each function finds its weights under the builder's scope, appends
 * steps, and returns the last one's value, so a family reads like its model's equations:
 *
 *     x = add(b, x, gated_mlp(b, "mlp", rms_norm(b, "post_attention_layernorm", x), width, ACTIVATION_SILU, false));
 *
 * After a fault they return a value of no width, so a family checks no results. */
#pragma once

#include "base/size.h"
#include "runtime/model/builder.h"

typedef step_value value;

/* Appends any step of program.h. Its rows are its first input's unless it names others. */
value add_step(builder *b, program_step s);

/* ---- The frame of a text model ---- */

/* The tokens' embeddings, from <root>embed_tokens. Also finds the head, which is the same matrix if `tied`. */
value embed_tokens(builder *b, bool tied);
/* The same, for a family with other names for the two. */
value embed_tokens_as(builder *b, const char *module, const char *head, bool tied);
/* Sets the number of layers. */
size_t set_layer_count(builder *b, size_t count);
/* The steps that follow are this layer's, and their scope is <root>layers.<index>. */
void begin_layer(builder *b, size_t index);
/* Ends the program with an RMSNorm under the root. */
void final_norm(builder *b, const char *module, value x);

/* ---- The frame of a draft head ---- */

/* Its first step: the target's hidden states. The head must have been made for this hidden size and vocabulary. */
value target_states(builder *b, size_t hidden);
/* The tokens' embeddings in the target. */
value target_embedding(builder *b);
/* A residual stream that starts as x. `table` is any embedding table that is as wide. */
value start_stream(builder *b, const matrix *table, value x);
/* x and y side by side. */
value concatenate(builder *b, value x, value y);

/* ---- Steps ---- */

value matmul(builder *b, const matrix *w, value x);
/* x <module>.weight^T, plus <module>.bias if `biased`. */
value linear(builder *b, const char *module, value x, size_t width, bool biased);
value rms_norm(builder *b, const char *module, value x);
value rms_norm_by(builder *b, const vector *weights, value x);
/* x is the residual stream, unless both are parts of one branch. */
value add(builder *b, value x, value y);

/* gate(the first half) * (the second half) of the parts' stack, times x. */
value gated_linear(builder *b, const matrix_part *parts, size_t count, value x, activation gate, bool biased);
/* down_proj(gate(gate_proj(x)) * up_proj(x)), under <module>. */
value gated_mlp(builder *b, const char *module, value x, size_t width, activation gate, bool biased);
/* The router scores `router_x`, and the experts that it picks read x. */
value moe(builder *b, moe_op experts, value x, value router_x);

/* Attention alone, of queries, keys and values side by side. With `kv_owner`, which is an earlier result of this
 * function, there are only queries, and they read that step's KV cache. */
value attend(builder *b, attention_shape heads, value qkv, value kv_owner);

typedef struct {
    attention_shape shape;
    bool qkv_biased, out_biased;
    value kv_owner;        /* as for attend */
    const char *qkv, *out; /* NULL, or the one module for q, k and v; and the module in place of o_proj */
} attention_config;

/* Attention between self_attn.{q,k,v}_proj and self_attn.o_proj. */
value self_attention(builder *b, value x, attention_config c);
