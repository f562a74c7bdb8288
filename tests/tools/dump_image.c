/* Writes what gesso makes of image files, for the comparisons with Pillow and transformers.
 *
 *     dump_image TOKENS FILE...
 *
 * Each FILE.ppm gets the pixels: as decoded if TOKENS is 0, and else fitted to that many of Gemma 4's tokens. Standard
 * output gets a line for each file: "ok", or why it was refused. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "runtime/image/image.h"
#include "support/check.h"

static void write_pixels(const char *source, const bitmap *b) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.ppm", source);
    FILE *out = fopen(path, "wb");
    CHECK(out, "cannot create %s", path);
    fprintf(out, "P6 %zu %zu 255\n", b->width, b->height);
    CHECK(fwrite(b->rgb, b->width * CHANNELS, b->height, out) == b->height && fclose(out) == 0, "cannot write %s",
          path);
}

int main(int argc, char **argv) {
    CHECK(argc > 2, "usage: dump_image TOKENS FILE...");
    const image_budget budget = {.patch = 16, .pool = 3, .most_tokens = strtoul(argv[1], NULL, 10)};
    for (int i = 2; i < argc; i++) {
        gesso_error err;
        buffer file = {0};
        bitmap decoded = {0};
        const image *fitted = NULL;
        CHECK_OK(file_read(argv[i], &file, &err));
        const gesso_status status = budget.most_tokens ? image_new(file.data, file.length, budget, &fitted, &err)
                                                       : bitmap_decode(file.data, file.length, &decoded, &err);
        if (status == GESSO_OK) write_pixels(argv[i], fitted ? &fitted->pixels : &decoded);
        puts(status == GESSO_OK ? "ok" : err.message);
        image_release(fitted);
        free(decoded.rgb);
        buffer_free(&file);
    }
    return 0;
}
