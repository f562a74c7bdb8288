#include "cli/progress.h"

#include <math.h>

#include "base/clock.h"
#include "base/size.h"
#include "cli/output.h"
#include "cli/terminal.h"

enum { REDRAW_MS = 100, WIDEST_BAR = 40, NARROWEST_BAR = 8 };

typedef struct {
    const char *repo;
    bool redraws, announced, on_screen;
    double start_ms, drawn_ms;
} progress_bar;

static void erase(progress_bar *bar) {
    if (bar->on_screen) fputs("\r\033[K", stderr);
    bar->on_screen = false;
}

static void draw(progress_bar *bar, const hub_progress *progress, double now_ms) {
    const double done = (double)progress->done_bytes, total = fmax((double)progress->total_bytes, 1);
    const double per_s = (double)progress->fetched_bytes / fmax(now_ms - bar->start_ms, 1) * 1000;
    char figures[96];
    int length = snprintf(figures, sizeof figures, "%3.0f%%  %s of %s  %s/s", floor(100 * done / total),
                          format_bytes(done).text, format_bytes(total).text, format_bytes(per_s).text);
    if (per_s > 0) {
        const long left_s = lround((total - done) / per_s);
        length +=
            snprintf(figures + length, sizeof figures - (size_t)length, "  %ld:%02ld left", left_s / 60, left_s % 60);
    }

    /* A line that wrapped could not be drawn over, so the bar gives way first and then the figures are cut. */
    const size_t columns = terminal_measure(STDERR_FILENO).columns - 1;
    const size_t width = size_min(WIDEST_BAR, columns - size_min(columns, (size_t)length + 1));
    buffer line = {0};
    for (size_t i = 0; width >= NARROWEST_BAR && i <= width; i++)
        buffer_append_string(&line, i == width ? " " : (double)i < done / total * (double)width ? "█" : "░");
    fprintf(stderr, "\r%s%.*s\033[K", buffer_text(&line), (int)columns, figures);
    buffer_free(&line);
    bar->on_screen = true;
    bar->drawn_ms = now_ms;
}

static void show_progress(void *context, const hub_progress *progress) {
    progress_bar *bar = context;
    const double now_ms = clock_ms();
    if (!bar->announced) {
        note("downloading %s (%s)", bar->repo, format_bytes((double)progress->total_bytes).text);
        bar->announced = true;
        bar->start_ms = now_ms;
    }
    if (progress->waiting) {
        erase(bar);
        note("waiting for another program that is downloading %s", progress->file);
    } else if (bar->redraws && now_ms - bar->drawn_ms >= REDRAW_MS) {
        draw(bar, progress, now_ms);
    }
}

gesso_status download_with_progress(const hub_settings *hub, const hub_request *request, hub_snapshot *out,
                                    gesso_error *err) {
    progress_bar bar = {.repo = request->repo, .redraws = terminal_can_redraw(STDERR_FILENO)};
    hub_request watched = *request;
    watched.on_progress = show_progress;
    watched.context = &bar;
    const gesso_status status = hub_download(hub, &watched, out, err);
    erase(&bar);
    return status;
}

static void announce_file(void *context, const char *path, uint64_t bytes) {
    (void)context;
    note("uploading %s (%s)", path, format_bytes((double)bytes).text);
}

gesso_status upload_with_progress(const hub_settings *hub, const hub_upload_request *request, hub_uploaded *out,
                                  gesso_error *err) {
    hub_upload_request watched = *request;
    watched.on_file = announce_file;
    return hub_upload(hub, &watched, out, err);
}
