/* `assets`, in which TypeSafe's SDK sends images: each is named by a placeholder that stands in the request's texts. */
#pragma once

#include "base/json.h"

/* A new body in which the assets follow the `images`, and "[image N]" stands for each placeholder. The body's shape
 * must be right. NULL if memory runs out. */
json_t *assets_as_images(json_t *body);
