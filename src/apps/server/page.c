/* GET / and /web/...: the page. Its files hold no secret, so they need no key; the page then asks the user for one. */
#include "apps/server/page.h"

#include "apps/server/routes.h"
#include "base/size.h"
#include "base/text.h"

/* Nothing inline runs, nothing loads from elsewhere, and no other site may frame the buttons that approve a tool. */
static const char policy[] = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:;"
                             " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

static const char *content_type(const char *name) {
    static const char *const types[][2] = {
        {".html", "text/html; charset=utf-8"},
        {".js", "text/javascript; charset=utf-8"},
        {".css", "text/css; charset=utf-8"},
        {".svg", "image/svg+xml"},
    };
    for (size_t i = 0; i < COUNT(types); i++)
        if (text_ends_with(name, types[i][0])) return types[i][1];
    return "application/octet-stream";
}

void route_page(exchange *x) {
    const char *name = *x->tail ? x->tail : "index.html";
    for (const page_file *file = page_files; file < page_files + page_file_count; file++) {
        if (strcmp(file->name, name) != 0) continue;
        struct MHD_Response *response =
            MHD_create_response_from_buffer(file->length, (void *)file->bytes, MHD_RESPMEM_PERSISTENT);
        if (response) {
            MHD_add_response_header(response, "Content-Security-Policy", policy);
            MHD_add_response_header(response, "Referrer-Policy", "no-referrer");
        }
        answer(x, MHD_HTTP_OK, content_type(name), response);
        return;
    }
    refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "the page has no file %.200s", name);
}
