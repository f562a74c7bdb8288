/* SHA-1 and SHA-256 digests, as hexadecimal text. */
#pragma once

#include <nettle/base16.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>

typedef union {
    struct sha1_ctx sha1;
    struct sha256_ctx sha256;
} digest_context;

/* Ends a digest, and writes its first `digits`, an even number, and a NUL. */
static inline void digest_finish(const struct nettle_hash *hash, void *context, size_t digits, char *out) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    hash->digest(context, digits / 2, digest);
    base16_encode_update(out, digits / 2, digest);
    out[digits] = '\0';
}

static inline void digest_bytes(const struct nettle_hash *hash, const void *data, size_t bytes, size_t digits,
                                char *out) {
    digest_context context;
    hash->init(&context);
    hash->update(&context, bytes, data);
    digest_finish(hash, &context, digits, out);
}
