#include "runtime/model/modules.h"

#include <stdlib.h>
#include <string.h>

static gesso_status add_modules(matrix *m, module_list *list, gesso_error *err) {
    size_t row = 0;
    for (const weight *part = m->source.parts; row < m->source.rows; row += part++->rows) {
        if (part->first_row || !part->module) continue; /* a later expert's share, or a table that is no module */
        const bool stacked = part->experts > 0, whole = stacked && part->rows == m->source.rows;
        if (!ARRAY_RESERVE(list->modules, list->capacity, list->count + 1)) return error_no_memory(err);
        list->modules[list->count++] = (module){.name = part->module,
                                                .stored = part,
                                                .in = m,
                                                .first_row = row % m->rows,
                                                .rows = whole ? m->rows : part->rows,
                                                .first_expert = row / m->rows,
                                                .experts = stacked ? m->count : 1,
                                                .stacked = stacked};
    }
    return GESSO_OK;
}

gesso_status modules_list(const program *p, module_list *out, gesso_error *err) {
    for (size_t i = 0; i < p->matrix_count; i++) TRY(add_modules(p->matrices[i], out, err));
    return GESSO_OK;
}

size_t module_layer(const char *name) {
    const char *mark = strstr(name, "layers.");
    return mark ? strtoul(mark + strlen("layers."), NULL, 10) : SIZE_MAX;
}
