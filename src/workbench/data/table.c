/* CSV and TSV as spreadsheets save them. libcsv reads the fields; this finds the separator and the header, which may
 * stand below a title, and makes each record an object. */
#include <csv.h>
#include <string.h>

#include "base/size.h"
#include "workbench/data/formats.h"

enum { HEADER_SEARCH_RECORDS = 20 };

typedef struct {
    char separator, quote;
    const char *name;
} dialect;

/* Some programs, Google Sheets among them, write TSV in which a quote is an ordinary character. */
static const dialect dialects[] = {
    {',', '"', "CSV"}, {';', '"', "CSV"}, {'\t', '"', "TSV"}, {'\t', '\0', "TSV"}, {'|', '"', "CSV"}};

/* ---- Records ---- */

typedef struct {
    const data_file *file;
    struct csv_parser parser;
    const char *rest;
    size_t next_line;
    size_t line, start; /* where the record began */
    json_t *fields;     /* of the record: strings, and null for an empty field without quotes */
    bool ended, out_of_memory;
} records;

static void take_field(void *bytes, size_t length, void *context) {
    records *r = context;
    r->out_of_memory |= json_array_append_new(r->fields, bytes ? json_stringn(bytes, length) : json_null()) != 0;
}

static void end_record(int terminator, void *context) {
    (void)terminator;
    ((records *)context)->ended = true;
}

static records records_open(const data_file *f, const dialect *d) {
    records r = {.file = f, .rest = f->text.data, .next_line = 1, .fields = json_array()};
    csv_init(&r.parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL | CSV_EMPTY_IS_NULL);
    csv_set_delim(&r.parser, (unsigned char)d->separator);
    csv_set_quote(&r.parser, (unsigned char)d->quote);
    csv_set_blk_size(&r.parser, 1 << 16);
    return r;
}

static void records_close(records *r) {
    csv_free(&r->parser);
    json_decref(r->fields);
}

/* The parser is fed a line at a time, so that the record's line is known. */
static gesso_status read_record(records *r, gesso_error *err) {
    json_array_clear(r->fields);
    r->line = r->next_line;
    r->start = (size_t)(r->rest - r->file->text.data);
    for (r->ended = false; !r->ended && *r->rest; r->next_line++) {
        const size_t length = strcspn(r->rest, "\n");
        if (csv_parse(&r->parser, r->rest, length, take_field, end_record, r) != length ||
            csv_parse(&r->parser, "\n", 1, take_field, end_record, r) != 1)
            return csv_error(&r->parser) != CSV_EPARSE
                       ? error_no_memory(err)
                       : error_set(err, GESSO_INVALID,
                                   "%s:%zu: a stray quote; put the field in quotes, and double those inside it",
                                   r->file->name, r->next_line);
        r->rest += length + (r->rest[length] == '\n');
    }
    if (r->out_of_memory) return error_no_memory(err);
    return r->ended ? GESSO_OK
                    : error_set(err, GESSO_INVALID, "%s:%zu: a quote is never closed", r->file->name, r->line);
}

/* A header's field without the spaces around it, even in quotes. NULL if memory runs out. */
static json_t *name_of(const json_t *field) {
    const char *text = json_is_string(field) ? json_string_value(field) : "";
    text += strspn(text, " \t\n");
    size_t length = strlen(text);
    while (length && strchr(" \t\n", text[length - 1])) length--;
    return json_stringn(text, length);
}

static size_t count_filled(const json_t *fields, size_t first) {
    size_t count = 0;
    for (size_t i = first; i < json_array_size(fields); i++) count += json_string_length(json_array_get(fields, i)) > 0;
    return count;
}

/* ---- The header ---- */

typedef struct {
    size_t line;    /* 0: there is no record */
    size_t known;   /* of its names, where one that the user gave counts twice */
    size_t width;   /* its filled fields beside the first, which is empty above an index */
    size_t support; /* how many of those the first records fill, in all */
} header;

static header judge(const records *r) {
    header h = {.line = r->line, .width = count_filled(r->fields, 1)};
    for (size_t i = 0; i < json_array_size(r->fields); i++) {
        json_t *name = name_of(json_array_get(r->fields, i));
        const column_names *given = &r->file->options.columns;
        h.known += name && column_is_known(given, json_string_value(name));
        h.known += name && column_is_given(given, json_string_value(name));
        json_decref(name);
    }
    return h;
}

/* The first record with the most known names. Without any, it is the first that is as full as most are. One known name
 * below a record that is as full, with no empty one between, is more likely a value, such as a ticket's type. */
static header find_header(const data_file *f, const dialect *d) {
    header found[HEADER_SEARCH_RECORDS], best = {0};
    size_t count = 0;
    records r = records_open(f, d);
    for (size_t width_above = 0; count < COUNT(found) && *r.rest && read_record(&r, NULL) == GESSO_OK;) {
        if (!count_filled(r.fields, 0)) {
            width_above = 0;
            continue;
        }
        header h = judge(&r);
        if (h.known == 1 && width_above && width_above >= h.width) h.known = 0;
        width_above = size_max(width_above, h.width);
        found[count++] = h;
    }
    records_close(&r);
    for (size_t i = 0; i < count; i++)
        if (found[i].known > best.known) best = found[i];
    for (size_t i = 0; !best.line && i < count; i++) {
        size_t fuller = 0;
        for (size_t j = 0; j < count; j++) fuller += found[j].width > found[i].width;
        if (2 * fuller <= count) best = found[i];
    }
    for (size_t i = 0; i < count; i++) best.support += size_min(found[i].width, best.width);
    return best;
}

static bool is_better(header a, header b) { return a.known != b.known ? a.known > b.known : a.support > b.support; }

static header find_headers(const data_file *f, header each[COUNT(dialects)]) {
    header best = {0};
    for (size_t i = 0; i < COUNT(dialects); i++) {
        each[i] = find_header(f, &dialects[i]);
        if (!best.line || is_better(each[i], best)) best = each[i];
    }
    return best;
}

bool table_recognized(const data_file *f) {
    header each[COUNT(dialects)];
    const header best = find_headers(f, each);
    return best.known > 1 || (best.known && best.width && best.line == 1);
}

/* ---- Rows ---- */

/* A column without a name is called by its number. Those after the last name are no columns. */
static gesso_status take_names(const records *r, json_t *names, gesso_error *err) {
    for (size_t i = 0; count_filled(r->fields, i); i++) {
        json_t *name = name_of(json_array_get(r->fields, i));
        if (name && !json_string_length(name)) {
            json_decref(name);
            name = json_sprintf("column %zu", i + 1);
        }
        if (json_array_append_new(names, name) != 0) return error_no_memory(err);
        for (size_t j = 0; j < i; j++)
            if (json_equal(json_array_get(names, j), name))
                return error_set(err, GESSO_INVALID, "%s:%zu: two columns are called \"%.40s\"", r->file->name, r->line,
                                 json_string_value(name));
    }
    return GESSO_OK;
}

static gesso_status add_record(data_file *f, const records *r, const dialect *d, gesso_error *err) {
    const size_t width = json_array_size(f->names);
    const bool empty_text =
        width == 1 && json_array_size(r->fields) == 1 && json_is_string(json_array_get(r->fields, 0));
    if (!count_filled(r->fields, 0) && !empty_text) return GESSO_OK;
    if (count_filled(r->fields, width))
        return error_set(err, GESSO_INVALID, "%s:%zu: more fields than the header has; quote text that holds %s",
                         f->name, r->line, d->separator == '\t' ? "a tab" : (char[]){'"', d->separator, '"', 0});
    /* A record may leave out its last empty fields. But a lone field, or a short record where nothing is quoted, is
     * more likely the rest of a text that was broken over lines. */
    if (json_array_size(r->fields) < (d->quote ? size_min(width, 2) : width))
        return error_set(err, GESSO_INVALID, "%s:%zu: fewer fields than the header has; quote text that spans lines",
                         f->name, r->line);
    const size_t length = (size_t)(r->rest - f->text.data) - r->start;
    return data_file_add(f, (data_row){.line = r->line, .start = r->start, .length = length}, err);
}

static gesso_status read_table(data_file *f, const dialect *d, size_t header_line, gesso_error *err) {
    f->count = 0;
    json_decref(f->names);
    f->names = json_array();
    f->dialect = (size_t)(d - dialects);
    f->layout = d->name;
    f->header_line = header_line > 1 ? header_line : 0;
    records r = records_open(f, d);
    gesso_status status = GESSO_OK;
    while (status == GESSO_OK && *r.rest && (status = read_record(&r, err)) == GESSO_OK) {
        if (r.line == header_line) status = take_names(&r, f->names, err);
        if (r.line > header_line) status = add_record(f, &r, d, err);
    }
    records_close(&r);
    return status;
}

/* Several dialects may give the header alike, as all do for one column. Then the first that reads every row is taken.
 */
gesso_status table_split(data_file *f, gesso_error *err) {
    header each[COUNT(dialects)];
    const header best = find_headers(f, each);
    gesso_status first = GESSO_OK;
    for (size_t i = 0; i < COUNT(dialects); i++) {
        if (is_better(best, each[i]) || (!dialects[i].quote && !best.width)) continue;
        const gesso_status status = read_table(f, &dialects[i], each[i].line, first ? NULL : err);
        if (status == GESSO_OK) return GESSO_OK;
        if (status == GESSO_NO_MEMORY) return error_no_memory(err);
        first = status;
    }
    return first;
}

/* A cell has only text in which to write a list of messages. NULL if memory runs out. */
static json_t *value_of(json_t *field) {
    if (!json_is_string(field)) return json_string("");
    json_t *list = NULL;
    if (*json_string_value(field) == '[' &&
        json_parse_if_valid(json_string_value(field), json_string_length(field), &list, NULL) != GESSO_OK)
        return NULL;
    const json_t *first = json_array_get(list, 0);
    if ((json_member(first, "role") && json_member(first, "content")) ||
        (json_member(first, "from") && json_member(first, "value")))
        return list;
    json_decref(list);
    return json_incref(field);
}

gesso_status table_row(const data_file *f, const data_row *row, json_t **out, gesso_error *err) {
    records r = records_open(f, &dialects[f->dialect]);
    r.rest += row->start;
    json_t *record = *out = json_object();
    gesso_status status = read_record(&r, err);
    for (size_t i = 0; status == GESSO_OK && i < json_array_size(f->names); i++)
        if (json_object_set_new(record, json_string_value(json_array_get(f->names, i)),
                                value_of(json_array_get(r.fields, i))) != 0)
            status = error_no_memory(err);
    records_close(&r);
    return json_keep_if_ok(status, out);
}
