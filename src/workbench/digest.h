/* Digests, as hexadecimal text. */
#pragma once

#include <nettle/base16.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha2.h>

/* Ends a SHA-1 or a SHA-256, and writes its first `digits`, an even number, and a NUL. */
static inline void digest_finish(const struct nettle_hash *hash, void *context, size_t digits, char *out) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    hash->digest(context, digits / 2, digest);
    base16_encode_update(out, digits / 2, digest);
    out[digits] = '\0';
}

static inline void digest_sha256(const void *data, size_t bytes, size_t digits, char *out) {
    struct sha256_ctx context;
    sha256_init(&context);
    sha256_update(&context, bytes, data);
    digest_finish(&nettle_sha256, &context, digits, out);
}
