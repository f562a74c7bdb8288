/* A MoE layer as nodes. The rows are sorted by expert, so each expert is one plain matmul.
 *
 * The choice of experts has no gradient, but their weights do, through the router's softmax. */
#include "workbench/train/nodes.h"

#include <stdlib.h>
#include <string.h>

/* A slot is one of a row's chosen experts, numbered row * per_row + its rank. Its place is its index once the slots are
 * sorted by expert. On the host and on the device the arrays are consecutive, so they are copied as one. */
typedef struct {
    int32_t *row_at, *place_of;
    float *gain_at, *gain_of;
    float *dot_at; /* of an expert's result and the gradient of its row's sum */
} slot_tables;

enum { TABLES = 5 };

struct route_plan {
    routing_rule rule;
    size_t capacity;
    slot_tables host, device;
    uint32_t *chosen; /* [slots] */
    size_t *ends;     /* [experts], of their places */
    float *scores;    /* [rows, experts] */
    float *masses;    /* [rows] */
};

static slot_tables tables_in(int32_t *memory, size_t slots) {
    if (!memory) return (slot_tables){0};
    return (slot_tables){memory, memory + slots, (float *)(memory + 2 * slots), (float *)(memory + 3 * slots),
                         (float *)(memory + 4 * slots)};
}

route_plan *route_plan_new(backend *be, const backend_limits *limits) {
    const size_t slots = limits->rows * limits->experts_per_row, bytes = TABLES * slots * sizeof(float);
    route_plan *p = malloc(sizeof *p);
    if (!p) return NULL;
    *p = (route_plan){.capacity = slots,
                      .host = tables_in(calloc(1, bytes), slots),
                      .device = tables_in(be->ops->allocate(be, bytes), slots),
                      .chosen = calloc(slots, sizeof *p->chosen),
                      .ends = calloc(limits->experts, sizeof *p->ends),
                      .scores = calloc(limits->rows, limits->experts * sizeof *p->scores),
                      .masses = calloc(limits->rows, sizeof *p->masses)};
    if (p->host.row_at && p->device.row_at && p->chosen && p->ends && p->scores && p->masses) return p;
    route_plan_free(be, p);
    return NULL;
}

void route_plan_free(backend *be, route_plan *p) {
    if (!p) return;
    be->ops->release(be, p->device.row_at);
    free(p->host.row_at);
    free(p->chosen);
    free(p->ends);
    free(p->scores);
    free(p->masses);
    free(p);
}

static void make_plan(graph *g, tensor_view scores) {
    route_plan *p = g->routes;
    const size_t experts = p->rule.experts, per_row = p->rule.per_row, slots = scores.rows * per_row;
    graph_download(g, p->scores, scores.data, scores.rows * experts * sizeof(float));
    for (size_t row = 0; row < scores.rows; row++)
        p->masses[row] = route_scores(p->rule, p->scores + row * experts, p->chosen + row * per_row,
                                      p->host.gain_of + row * per_row);

    memset(p->ends, 0, experts * sizeof *p->ends);
    for (size_t slot = 0; slot < slots; slot++) p->ends[p->chosen[slot]]++;
    for (size_t e = 0, start = 0; e < experts; e++) {
        const size_t count = p->ends[e];
        p->ends[e] = start;
        start += count;
    }
    for (size_t slot = 0; slot < slots; slot++) {
        const size_t place = p->ends[p->chosen[slot]]++;
        p->host.place_of[slot] = (int32_t)place;
        p->host.row_at[place] = (int32_t)(slot / per_row);
        p->host.gain_at[place] = p->host.gain_of[slot];
    }
    graph_upload(g, p->device.row_at, p->host.row_at, (TABLES - 1) * p->capacity * sizeof(float));
}

static void to_places(graph *g, tensor_view rows, tensor_view places, const float *gains, bool add) {
    g->ops->combine(g->be, &(combine_op){rows, places, 1, g->routes->device.row_at, gains, 1, add});
}

static void to_rows(graph *g, tensor_view places, tensor_view rows, const float *gains, bool add) {
    const route_plan *p = g->routes;
    g->ops->combine(g->be, &(combine_op){places, rows, p->rule.per_row, p->device.place_of, gains, 1, add});
}

static void spread(graph *g, node *n) {
    make_plan(g, n->in[1]->value);
    to_places(g, n->in[0]->value, n->value, NULL, false);
}

static void spread_back(graph *g, node *n) { to_rows(g, n->gradient, n->in[0]->gradient, NULL, true); }

node *node_spread(graph *g, node *x, node *scores, routing_rule rule) {
    static const node_kind kind = {.forward = spread, .backward = spread_back};
    if (g->routes) g->routes->rule = rule;
    return graph_add(g, &kind, x->value.rows * rule.per_row, x->value.width, INPUTS(x, scores));
}

static void project_each(graph *g, const matrix *w, tensor_view x, tensor_view y, bool back) {
    const size_t *ends = g->routes->ends;
    for (size_t e = 0, first = 0; e < w->count; first = ends[e++])
        if (ends[e] > first)
            g->ops->project(g->be, &(project_op){.w = w,
                                                 .expert = e,
                                                 .x = view_rows(x, first, ends[e] - first),
                                                 .y = view_rows(y, first, ends[e] - first),
                                                 .back = back,
                                                 .scratch = g->project_scratch});
}

static void project(graph *g, node *n) { project_each(g, n->w, n->in[0]->value, n->value, false); }
static void project_back(graph *g, node *n) { project_each(g, n->w, n->in[0]->gradient, n->gradient, true); }

node *node_project_routed(graph *g, node *x, const matrix *w) {
    static const node_kind kind = {.forward = project, .backward = project_back};
    node *n = graph_add(g, &kind, x->value.rows, w->rows, INPUTS(x));
    n->w = w;
    return n;
}

static void gather(graph *g, node *n) { to_rows(g, n->in[0]->value, n->value, g->routes->device.gain_of, false); }

/* With u = gain * dL/dgain for the chosen and 0 for the rest, and p the softmax: dL/dscore = u - p * sum(u). */
static void differentiate_scores(route_plan *p, size_t row) {
    const size_t first = row * p->rule.per_row, end = first + p->rule.per_row;
    float *scores = p->scores + row * p->rule.experts, total = 0;
    const float best = scores[p->chosen[first]];
    for (size_t slot = first; slot < end; slot++)
        total += p->host.gain_of[slot] * p->host.dot_at[p->host.place_of[slot]];
    for (size_t e = 0; e < p->rule.experts; e++) {
        size_t slot = first;
        while (slot < end && p->chosen[slot] != e) slot++;
        const float share = slot < end || p->rule.softmax_of_all ? expf(scores[e] - best) / p->masses[row] : 0;
        scores[e] = (slot < end ? p->host.gain_of[slot] * p->host.dot_at[p->host.place_of[slot]] : 0) - share * total;
    }
}

static void gather_back(graph *g, node *n) {
    route_plan *p = g->routes;
    const node *y = n->in[0], *scores = n->in[1];
    to_places(g, n->gradient, y->gradient, p->device.gain_at, true);
    g->ops->dots(g->be, &(dots_op){y->value, n->gradient, p->device.row_at, p->device.dot_at});
    graph_download(g, p->host.dot_at, p->device.dot_at, y->value.rows * sizeof(float));
    for (size_t row = 0; row < n->value.rows; row++) differentiate_scores(p, row);
    graph_upload(g, scores->gradient.data, p->scores, n->value.rows * p->rule.experts * sizeof(float));
}

node *node_gather(graph *g, node *y, node *scores) {
    static const node_kind kind = {.forward = gather, .backward = gather_back, .rereads = ~0U};
    return graph_add(g, &kind, scores->value.rows, y->value.width, INPUTS(y, scores));
}
