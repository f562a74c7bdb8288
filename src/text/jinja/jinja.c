/* The two runs of a template's life: the one that parses it, whose arena keeps the tree, and one for each rendering. */
#include "text/jinja/jinja.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "base/utf8.h"
#include "text/jinja/syntax.h"

enum { LEAST_STEPS = 5000000, STEPS_PER_VALUE = 50000, STEPS_PER_BYTE = 100 };

struct jinja_template {
    jinja_arena arena;
    const char *name;
    const node *body;
};

typedef struct {
    jinja_template *template;
    string source;
} parse_job;

static void parse(jinja_run *r, void *context) {
    const parse_job *job = context;
    job->template->name = jinja_terminated(r, string_of(r->name));
    const size_t valid = utf8_valid_prefix(job->source.data, job->source.length);
    if (valid < job->source.length) {
        for (size_t i = 0; i < valid; i++) r->line += job->source.data[i] == '\n';
        jinja_fail(r, "the text is not UTF-8");
    }
    job->template->body = jinja_parse_tokens(r, jinja_lex(r, job->source));
}

gesso_status jinja_parse(const char *source, size_t length, const char *name, jinja_template **out, gesso_error *err) {
    *out = NULL;
    parse_job job = {.template = calloc(1, sizeof *job.template), .source = string_at(source, length)};
    if (!job.template) return error_no_memory(err);
    jinja_run run = {.name = name, .line = 1, .most_steps = JINJA_MAX_STEPS, .err = err};
    const gesso_status status = jinja_protect(&run, parse, &job);
    job.template->arena = run.arena;
    if (status == GESSO_OK)
        *out = job.template;
    else
        jinja_free(job.template);
    return status;
}

void jinja_free(jinja_template *template) {
    if (!template) return;
    jinja_arena_free(&template->arena);
    free(template);
}

typedef struct {
    const node *body;
    const json_t *variables;
    string output;
} render_job;

static void render(jinja_run *r, void *context) {
    render_job *job = context;
    job->output = jinja_execute(r, job->body, jinja_from_json(r, job->variables).dict);
}

/* The steps follow the input, so that a runaway template is stopped soon. A value is worth many, since Gemma 4's
 * template scans the rest of the conversation at each message. */
static size_t steps_earned(json_t *input) {
    size_t steps = STEPS_PER_VALUE + STEPS_PER_BYTE * json_string_length(input), index;
    const char *key;
    json_t *part;
    json_object_foreach (input, key, part) steps += STEPS_PER_BYTE * strlen(key) + steps_earned(part);
    json_array_foreach (input, index, part) steps += steps_earned(part);
    return steps;
}

gesso_status jinja_render(const jinja_template *template, const json_t *variables, time_t now, buffer *out,
                          gesso_error *err) {
    if (!json_is_object(variables)) return error_set(err, GESSO_INVALID, "a template's variables must be an object");
    render_job job = {.body = template->body, .variables = variables};
    jinja_run run = {.name = template->name, .line = 1, .now = now, .err = err};
    run.most_steps = size_min(LEAST_STEPS + steps_earned((json_t *)variables), JINJA_MAX_STEPS);
    const gesso_status status = jinja_protect(&run, render, &job);
    if (status == GESSO_OK) buffer_append(out, job.output.data, job.output.length);
    jinja_arena_free(&run.arena);
    return status == GESSO_OK && out->failed ? error_no_memory(err) : status;
}
