#include "workbench/chats/attachment.h"

#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/account.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/chats/process.h"

enum { TEXT_BYTES_MAX = 16 << 20, PDF_TIMEOUT_MS = 30 * 1000, POLL_MS = 100 };

/* False if the time ran out. It stops once the text is too long. */
static bool read_output(int socket, buffer *out) {
    char piece[1 << 14];
    for (const double until_ms = clock_ms() + PDF_TIMEOUT_MS; clock_ms() < until_ms;) {
        if (poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, POLL_MS) <= 0) continue;
        const ssize_t count = read(socket, piece, sizeof piece);
        if (count > 0) buffer_append(out, piece, (size_t)count);
        if (count <= 0 || out->failed || out->length > TEXT_BYTES_MAX) return true;
    }
    return false;
}

/* Poppler runs in a process of its own, so that a damaged PDF cannot crash or stall a server. */
static gesso_status extract_text(const char *name, buffer *file, gesso_error *err) {
    const size_t pdf_bytes = file->length;
    if (!account_charge(pdf_bytes)) return error_no_memory(err);
    const int copy = memfd_create("pdf", MFD_CLOEXEC);
    if (copy < 0) return error_from_errno(err, "copy", name);
    process reader = {0};
    char *const command[] = {"pdftotext", "-q", "-layout", "-nopgbrk", "-enc", "UTF-8", "/dev/stdin", "-", NULL};
    const gesso_status status = write(copy, file->data, pdf_bytes) == (ssize_t)pdf_bytes
                                    ? process_start((process_options){.command = command, .input = copy}, &reader, err)
                                    : error_from_errno(err, "copy", name);
    close(copy);
    if (status == GESSO_NOT_FOUND)
        return error_set(err, GESSO_UNSUPPORTED, "reading a PDF needs pdftotext; install poppler-utils");
    TRY(status);
    buffer_truncate(file, 0);
    const bool in_time = read_output(reader.socket, file), succeeded = process_end(&reader);
    account_credit(pdf_bytes);
    if (file->failed) return error_no_memory(err);
    if (file->length > TEXT_BYTES_MAX) return GESSO_OK; /* the caller refuses it */
    if (!in_time) return error_set(err, GESSO_INVALID, "%s took over %d seconds to read", name, PDF_TIMEOUT_MS / 1000);
    return succeeded ? GESSO_OK : error_set(err, GESSO_INVALID, "%s is a damaged PDF, or needs a password", name);
}

/* Makes the line ends LF, and drops blank lines at the end, and any NUL from a PDF. */
static void tidy_lines(buffer *text) {
    size_t kept = 0, filled = 0;
    for (size_t i = 0; i < text->length; i++) {
        const char byte = text->data[i];
        if (byte && (byte != '\r' || text->data[i + 1] != '\n')) text->data[kept++] = byte;
        if (!strchr(" \t\r\n", byte)) filled = kept;
    }
    const char *line_end = filled ? memchr(text->data + filled, '\n', kept - filled) : NULL;
    buffer_truncate(text, line_end ? (size_t)(line_end + 1 - text->data) : filled);
}

gesso_status attachment_read(const char *name, buffer *file, json_t **out, gesso_error *err) {
    const bool is_pdf = text_starts_with(buffer_text(file), "%PDF-");
    if (is_pdf) TRY(extract_text(name, file, err));
    if (file->length > TEXT_BYTES_MAX)
        return error_set(err, GESSO_INVALID, "%s has over %d MiB of text", name, TEXT_BYTES_MAX >> 20);
    if (!is_pdf) TRY(text_from_saved(file, name, err));
    tidy_lines(file);
    if (!file->length)
        return error_set(err, GESSO_INVALID, "%s has no text%s", name,
                         is_pdf ? "; if it is a scan, attach its pages as images" : "");
    return json_give(json_pack("{so so}", "name", text_json(name), "text", json_repaired(file->data, file->length)),
                     out, err);
}

void append_fenced(buffer *out, const char *text) {
    size_t fence = 3;
    for (const char *run = text; (run = strchr(run, '`')); run += strspn(run, "`"))
        fence = size_max(fence, strspn(run, "`") + 1);
    for (size_t i = 0; i < fence; i++) buffer_append_byte(out, '`');
    buffer_printf(out, "\n%s%s", text, text_ends_with(text, "\n") ? "" : "\n");
    for (size_t i = 0; i < fence; i++) buffer_append_byte(out, '`');
    buffer_append_byte(out, '\n');
}

void attachments_write(buffer *out, const json_t *files) {
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        buffer_printf(out, "File: %s\n", json_text(file, "name"));
        append_fenced(out, json_text(file, "text"));
        buffer_append_byte(out, '\n');
    }
}
