#include "workbench/hub/lfs.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "workbench/digest.h"

enum { HASHED_AT_ONCE = 16 << 20 };

static const char lfs_json[] = "application/vnd.git-lfs+json";

static void compute_oid(lfs_object *object) {
    struct sha256_ctx context;
    sha256_init(&context);
    for (size_t done = 0, length; done < object->bytes; done += length) {
        length = size_min(HASHED_AT_ONCE, object->bytes - done);
        sha256_update(&context, length, object->data + done);
        mapping_release(object->data + done, length);
    }
    digest_finish(&nettle_sha256, &context, SHA256_DIGITS, object->oid);
}

static json_t *object_json(const lfs_object *object) {
    return json_pack("{ss sI}", "oid", object->oid, "size", (json_int_t)object->bytes);
}

static gesso_status malformed(gesso_error *err) {
    return error_set(err, GESSO_IO, "the Hub's instructions for storing it make no sense");
}

/* The addresses are signed, so they need no token. */
static gesso_status put(hub_client *client, const char *address, const unsigned char *data, size_t bytes,
                        hub_reply *reply, gesso_error *err) {
    if (!address) return malformed(err);
    const hub_message message = {
        .method = "PUT", .address = address, .body = data, .bytes = bytes, .anonymous = true, .reply = reply};
    const gesso_status status = hub_send(client, &message, NULL, err);
    mapping_release(data, bytes);
    return status;
}

static bool is_number(const char *text) { return *text && !text[strspn(text, "0123456789")]; }

/* The address under the least all-digit key from *number on, which then moves past it. Keys may be padded with zeros.
 */
static const char *next_part(json_t *header, unsigned long *number) {
    const char *key, *address = NULL;
    const json_t *value;
    unsigned long least = ULONG_MAX;
    json_object_foreach (header, key, value) {
        const unsigned long candidate = is_number(key) ? strtoul(key, NULL, 10) : ULONG_MAX;
        if (candidate < *number || candidate >= least) continue;
        least = candidate;
        address = json_string_value(value);
    }
    *number = least + 1;
    return address;
}

static gesso_status put_parts(hub_client *client, const lfs_object *object, json_t *header, json_t *parts,
                              gesso_error *err) {
    const json_t *given = json_member(header, "chunk_size");
    const json_int_t chunk =
        json_is_string(given) ? strtoll(json_string_value(given), NULL, 10) : json_integer_value(given);
    if (chunk <= 0) return malformed(err);
    unsigned long number = 0;
    for (size_t done = 0, length; done < object->bytes; done += length) {
        hub_reply reply;
        length = size_min((size_t)chunk, object->bytes - done);
        TRY(put(client, next_part(header, &number), object->data + done, length, &reply, err));
        if (!*reply.etag) return error_set(err, GESSO_IO, "the store gave no ETag for a part");
        json_t *part =
            json_pack("{sI so}", "partNumber", (json_int_t)json_array_size(parts) + 1, "etag", text_json(reply.etag));
        if (json_array_append_new(parts, part) != 0) return error_no_memory(err);
    }
    return next_part(header, &number) ? malformed(err) : GESSO_OK;
}

static gesso_status transfer(hub_client *client, const lfs_object *object, const json_t *action, gesso_error *err) {
    const char *address = json_text_or_null(action, "href");
    json_t *header = json_member(action, "header");
    if (!address) return malformed(err);
    if (!json_member(header, "chunk_size")) return put(client, address, object->data, object->bytes, NULL, err);

    json_t *parts = json_array();
    gesso_status status = put_parts(client, object, header, parts, err);
    if (status == GESSO_OK)
        status = hub_post_json(client, (hub_message){.address = address, .type = lfs_json, .anonymous = true},
                               json_pack("{ss sO}", "oid", object->oid, "parts", parts), NULL, err);
    json_decref(parts);
    return status;
}

static gesso_status follow(hub_client *client, const lfs_object *object, const json_t *answer, gesso_error *err) {
    const json_t *refusal = json_member(answer, "error"), *actions = json_member(answer, "actions");
    if (refusal) return hub_quote_refusal(client, "the Hub will not store it", json_text(refusal, "message"), err);
    if (!json_is_object(answer)) return malformed(err);
    if (!actions) return GESSO_OK;
    TRY(transfer(client, object, json_member(actions, "upload"), err));
    const char *verifier = json_text_or_null(json_member(actions, "verify"), "href");
    return verifier ? hub_post_json(client, (hub_message){.address = verifier}, object_json(object), NULL, err)
                    : GESSO_OK;
}

/* A batch is one object, asked for just before it is sent, so that its signed addresses cannot expire in a queue. */
gesso_status lfs_store(hub_client *client, const char *repo_route, lfs_object *object, gesso_error *err) {
    compute_oid(object);
    char route[PATH_MAX];
    snprintf(route, sizeof route, "%s.git/info/lfs/objects/batch", repo_route);
    json_t *answer = NULL;
    json_t *batch = json_pack("{ss s[ss] ss s{ss} s[o]}", "operation", "upload", "transfers", "basic", "multipart",
                              "hash_algo", "sha256", "ref", "name", "main", "objects", object_json(object));
    gesso_status status = hub_post_json(client, (hub_message){.address = route, .type = lfs_json}, batch, &answer, err);
    if (status == GESSO_OK) status = follow(client, object, json_array_get(json_member(answer, "objects"), 0), err);
    if (status != GESSO_OK) error_prefix(err, "%s", object->name);
    json_decref(answer);
    return status;
}
