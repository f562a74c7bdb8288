/* The images of a conversation. A template is shown a mark in place of each, which no text can forge, and the marks are
 * found again in what it writes. So images follow their messages however those are reordered, joined or dropped. */
#pragma once

#include "base/json.h"
#include "runtime/image/image.h"

enum { CHAT_IMAGES_MAX = 100 };

/* Starts as {0}; release `parts`. */
typedef struct {
    json_t *parts; /* the content parts that are images */
    char mark[32]; /* how each mark starts */
} image_marks;

/* Whether a content part is an image, in any of the protocols' forms. */
bool part_is_image(const json_t *part);
/* Notes the part, and appends its mark to a message's text. */
gesso_status image_marks_add(image_marks *marks, json_t *part, buffer *text, gesso_error *err);

/* An image in a rendered prompt. */
typedef struct {
    json_t *part;
    size_t start, end; /* the bytes that stand for it */
} image_range;

/* Replaces each mark in `text` by `spelling`. The caller frees *ranges; their parts are those of `marks`. */
gesso_status image_marks_resolve(const image_marks *marks, const char *spelling, size_t spelling_length, buffer *text,
                                 image_range **ranges, size_t *count, gesso_error *err);

/* Decodes, or fetches, the image that a part names. */
gesso_status image_from_part(const json_t *part, gesso_fetching fetching, image_budget budget, const image **out,
                             gesso_error *err);
