#include "api/options.h"

#include <string.h>

#include "base/size.h"

/* No struct will grow to this, so a larger size was never set. */
enum { LARGEST_SIZE = 4096 };

/* Padding at the end of a struct would be read, from older programs, as whatever member came next. */
#define ENDS_WITH(type, member)                                                                                        \
    _Static_assert(offsetof(type, member) + sizeof(((type *)0)->member) == sizeof(type), #type " ends in padding")
ENDS_WITH(gesso_model_options, pooling);
ENDS_WITH(gesso_request_options, reserved);
ENDS_WITH(gesso_prompt_options, max_tokens);
ENDS_WITH(gesso_score_options, decoding);
ENDS_WITH(gesso_embed_options, prompt_name);
ENDS_WITH(gesso_rerank_options, progress);
ENDS_WITH(gesso_decide_options, progress);

gesso_status options_adopt(void *whole, size_t whole_size, const void *given, const char *name, gesso_error *err) {
    if (!given) return error_set(err, GESSO_INVALID, "the %s are NULL", name);
    const size_t size = *(const size_t *)given;
    if (size < sizeof size || size > LARGEST_SIZE)
        return error_set(err, GESSO_INVALID, "the %s have a size of %zu; set `size` to that of the struct", name, size);
    for (size_t i = whole_size; i < size; i++)
        if (((const unsigned char *)given)[i])
            return error_set(err, GESSO_UNSUPPORTED, "the %s set a member that gesso %s lacks", name, GESSO_VERSION);
    memcpy(whole, given, size_min(size, whole_size));
    memcpy(whole, &whole_size, sizeof whole_size);
    return GESSO_OK;
}

void options_give(const void *whole, size_t whole_size, void *out, size_t size) {
    if (size < sizeof size) return;
    memset(out, 0, size);
    memcpy(out, whole, size_min(size, whole_size));
    memcpy(out, &size, sizeof size);
}
