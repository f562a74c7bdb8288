#include "apps/cli/progress.h"

#include <math.h>
#include <string.h>

#include "apps/cli/output.h"
#include "apps/cli/terminal.h"
#include "base/clock.h"
#include "base/size.h"

enum { REDRAW_MS = 100, WIDEST_BAR = 40, NARROWEST_BAR = 8 };

void progress_erase(progress_bar *bar) {
    if (bar->on_screen) fputs("\r\033[K", stderr);
    bar->on_screen = false;
}

/* `fresh` is the part of `done` that this run did, and sets the pace. */
static void draw(progress_bar *bar, double done, double fresh, double total) {
    const double now_ms = clock_ms();
    if (!bar->start_ms) bar->start_ms = now_ms;
    if (now_ms - bar->drawn_ms < REDRAW_MS) return;
    bar->drawn_ms = now_ms;
    if (!terminal_can_redraw(STDERR_FILENO)) return;

    total = fmax(total, 1);
    const double per_s = fresh / fmax(now_ms - bar->start_ms, 1) * 1000, percent = floor(100 * done / total);
    char figures[128];
    int length = bar->unit
                     ? snprintf(figures, sizeof figures, "%3.0f%%  %.0f of %.0f %.20s", percent, done, total, bar->unit)
                     : snprintf(figures, sizeof figures, "%3.0f%%  %s of %s  %s/s", percent, format_bytes(done).text,
                                format_bytes(total).text, format_bytes(per_s).text);
    if (per_s > 0) {
        const long left_s = lround((total - done) / per_s);
        length +=
            snprintf(figures + length, sizeof figures - (size_t)length, "  %ld:%02ld left", left_s / 60, left_s % 60);
    }

    /* A line that wrapped could not be drawn over, so the bar gives way first and then the figures are cut. */
    size_t columns = terminal_measure(STDERR_FILENO).columns - 1;
    buffer line = {0};
    if (bar->what && strlen(bar->what) + (size_t)length + 2 <= columns) buffer_printf(&line, "%s ", bar->what);
    columns -= line.length;
    const size_t width = size_min(WIDEST_BAR, columns - size_min(columns, (size_t)length + 1));
    for (size_t i = 0; width >= NARROWEST_BAR && i <= width; i++)
        buffer_append_string(&line, i == width ? " " : (double)i < done / total * (double)width ? "█" : "░");
    fprintf(stderr, "\r%s%.*s\033[K", buffer_text(&line), (int)columns, figures);
    buffer_free(&line);
    bar->on_screen = true;
}

void progress_show(progress_bar *bar, double done, double total) { draw(bar, done, done, total); }

typedef struct {
    const char *repo;
    bool announced;
    progress_bar bar;
} download_view;

static void show_download(void *context, const hub_progress *progress) {
    download_view *view = context;
    if (progress->retry_in_s) {
        progress_erase(&view->bar);
        note("the Hub asks for a pause; going on in %ld s", progress->retry_in_s);
        return;
    }
    if (!view->announced) note("downloading %s (%s)", view->repo, format_bytes((double)progress->total_bytes).text);
    view->announced = true;
    if (progress->waiting) {
        progress_erase(&view->bar);
        note("waiting for another program that is downloading %s", progress->file);
    } else {
        draw(&view->bar, (double)progress->done_bytes, (double)progress->fetched_bytes, (double)progress->total_bytes);
    }
}

gesso_status download_with_progress(const hub_settings *hub, const hub_request *request, hub_snapshot *out,
                                    gesso_error *err) {
    download_view view = {.repo = request->repo};
    hub_request watched = *request;
    watched.on_progress = show_download;
    watched.context = &view;
    const gesso_status status = hub_download(hub, &watched, out, err);
    progress_erase(&view.bar);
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

bool progress_follow(void *bar, size_t done, size_t total) {
    progress_show(bar, (double)done, (double)total);
    return true;
}
