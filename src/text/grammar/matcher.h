/* Constrained decoding: follows one reply through a grammar, token by token, and gives the mask of the tokens that may
 * come next. Tokens are first tried, and later committed, since a block may be cut short after it was checked. One
 * thread at a time may use it. */
#pragma once

#include "base/error.h"

typedef struct matcher matcher;
struct grammar;
struct token_trie;

/* Takes over the grammar, even on failure. The token trie must outlive the matcher. */
gesso_status matcher_new(struct grammar *g, const struct token_trie *l, matcher **out, gesso_error *err);
/* A matcher at the start of the same grammar. Another thread may be using `original` during this call, but the two
 * share the states that they work out, so from then on one thread at a time may use either. */
gesso_status matcher_clone(const matcher *original, matcher **out, gesso_error *err);
void matcher_free(matcher *m); /* accepts NULL */
/* The reply is over: frees what it alone needed. Only matcher_clone and matcher_free may follow. */
void matcher_end(matcher *m);
/* The memory that it has touched, without what it shares. */
size_t matcher_bytes(const matcher *m);

/* Sets the stop tokens, which are allowed exactly where the grammar may end, whatever their text. The array is
 * borrowed. Call this before trying any token. */
void matcher_set_stops(matcher *m, const int32_t *ids, size_t count);

/* Moves on if the token is allowed. A stop id leaves the matcher where it is. */
bool matcher_try(matcher *m, int32_t id);
/* Undoes all that was tried, and moves on for good. False if a token is not allowed. */
bool matcher_commit(matcher *m, const int32_t *ids, size_t count);
/* Whether the grammar has ended, and nothing can follow. */
bool matcher_is_over(matcher *m);

/* The set of the tokens that are allowed, valid until the next call of any function below. Fails if it is empty, as it
 * may be where the vocabulary lacks a byte. Under a very ambiguous grammar it leaves out some longer tokens. */
gesso_status matcher_mask(matcher *m, const uint32_t **out, gesso_error *err);
/* For jump-forward decoding: where the grammar dictates the next bytes, allows only the token that the tokenizer starts
 * them with, and gives it in *forced. Elsewhere, that is -1 and this is matcher_mask. */
gesso_status matcher_forcing_mask(matcher *m, const uint32_t **out, int32_t *forced, gesso_error *err);
/* Only that token, or -1. */
int32_t matcher_forced(matcher *m);
