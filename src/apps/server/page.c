/* GET / and /web/...: the page. Its files hold no secret, so they need no key; the page then asks the user for one. */
#include "apps/server/page.h"

#include "apps/server/routes.h"
#include "base/size.h"
#include "base/text.h"

/* No inline script runs, nothing loads from elsewhere, and no other site may frame the buttons that approve a tool.
 * KaTeX sizes some of its parts with style attributes, which DOMPurify strips from all that a model writes. */
static const char policy[] = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:;"
                             " style-src-attr 'unsafe-inline'; font-src 'self';"
                             " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

static const char *content_type(const char *name) {
    static const char *const types[][2] = {
        {".html", "text/html; charset=utf-8"},
        {".js", "text/javascript; charset=utf-8"},
        {".css", "text/css; charset=utf-8"},
        {".svg", "image/svg+xml"},
        {".woff2", "font/woff2"},
    };
    for (size_t i = 0; i < COUNT(types); i++)
        if (text_ends_with(name, types[i][0])) return types[i][1];
    return "application/octet-stream";
}

static const page_file *find(const page_file *files, const char *name) {
    while (files->name && strcmp(files->name, name) != 0) files++;
    return files->name ? files : NULL;
}

void route_page(exchange *x) {
    const char *name = *x->tail ? x->tail : "index.html";
    const page_file *file = find(text_starts_with(name, "vendor/") ? vendor_files : page_files, name);
    if (!file) {
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "the page has no file %.200s", name);
        return;
    }
    struct MHD_Response *response =
        MHD_create_response_from_buffer(file->length, (void *)file->bytes, MHD_RESPMEM_PERSISTENT);
    if (response) {
        MHD_add_response_header(response, "Content-Security-Policy", policy);
        MHD_add_response_header(response, "Referrer-Policy", "no-referrer");
    }
    answer(x, MHD_HTTP_OK, content_type(name), response);
}
