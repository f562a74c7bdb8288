/* Turns a message's content parts, in any protocol's form, into one text with a mark for each image. */
#pragma once

#include "api/chat/images.h"

typedef struct {
    image_marks *images;
    const json_t *tools; /* which a tool_reference may name */
    /* The message is an earlier one, or a tool's result. A client sends those again with every turn, so a part that the
     * model cannot take becomes a note, and not an error that would end the conversation. */
    bool replayed;
    size_t images_to_omit; /* of the replayed ones, from the oldest on */
} part_reader;

gesso_status parts_append(part_reader *r, const json_t *parts, buffer *out, gesso_error *err);
size_t parts_count_images(const json_t *parts);
/* Whether any of it is words, and not a file or an image. */
bool parts_have_words(const json_t *content);

#define IMAGE_NOTE "[An image was left out here, because the model cannot see it.]"
/* Whether an image's part came from a replayed message. */
bool part_is_replayed(const json_t *part);
