/* The replies to one HTTP request, from submission to the last byte. This is all the generation logic that the server
 * has: it waits on the engine and on the client's socket, and gathers events into parts. A protocol only reads the
 * request, and spells the parts out. Runs on the connection's thread. */
#pragma once

#include "apps/server/exchange.h"
#include "apps/server/protocols/logprobs.h"
#include "apps/server/protocols/sampling_fields.h"
#include "text/tokenizer.h"

enum { CHOICES_MAX = 128, ID_DIGITS = 24 };

/* A run of thought, a run of text, or one tool call. */
typedef struct {
    gesso_event_kind kind;
    buffer text; /* of a call: its arguments */
    buffer name; /* of a call */
    char id[ID_DIGITS + 1];
    /* Of a call whose arguments come in pieces: they are not whole yet. If the part is closed so, the model never
     * finished the call, and its arguments are no JSON. */
    bool unfinished;
    size_t first_logprob, end_logprob; /* of a text: the range of the choice's logprobs that holds its tokens */
} part;

/* One reply. */
typedef struct {
    size_t index;
    gesso_request *request;
    part *parts;
    size_t part_count, part_capacity;
    size_t calls;
    token_list tokens;
    logprob_list *logprobs; /* NULL unless they were asked for. The protocol notes in it what it has sent */
    size_t blocks, steps;
    bool ended;
    gesso_end end; /* before the reply has ended, only its prompt_tokens is set */
} choice;

typedef struct generation generation;

typedef struct {
    const char *stored_as; /* what an id starts with, if its reply can be asked for again; else NULL */
    bool json_lines;       /* its stream is a JSON object a line, and not server-sent events; it then needs `ping` */
    /* The members of the body that are still needed after `read`, however large; ends with NULL. May be NULL. */
    const char *const *kept;
    /* Reads the body into the generation's settings, and calls generation_submit. */
    void (*read)(generation *g);
    /* The body of an answer that is not streamed. */
    json_t *(*whole)(generation *g);

    /* A stream, in the order of their calls. The part in question is the choice's last. Those marked may be NULL. */
    void (*begin)(generation *g);                                     /* optional */
    void (*open_part)(generation *g, const choice *c, const part *p); /* optional; the part has no text yet */
    void (*extend_part)(generation *g, const choice *c, const part *p, json_t *text); /* takes the reference */
    void (*close_part)(generation *g, const choice *c, const part *p);                /* optional */
    void (*draft)(generation *g, json_t *draft);                                      /* takes the reference */
    void (*end_choice)(generation *g, const choice *c);                               /* optional */
    void (*ping)(generation *g); /* optional: an event that says only that the reply is still to come */
    void (*finish)(generation *g);
    void (*fail)(generation *g, const refusal *why); /* in place of whatever was still to come */

    /* For a protocol whose replies are not choices, since another part of gesso submits them. `advance` waits for them
     * no longer than the timeout, sends what comes, and sets `over`. `release` frees `state`. */
    void (*advance)(generation *g, int timeout_ms);
    void (*release)(generation *g);
} protocol;

struct generation {
    const protocol *protocol;
    server *server;
    exchange *exchange;
    const served_model *served;
    gesso_model *model;   /* the served one's */
    gesso_client *client; /* open while `read` runs */
    json_t *body;         /* after `read`, without its large members: see `kept` */
    refusal refusal;
    char id[ID_DIGITS + 1];
    json_int_t created;

    /* What the protocol reads from the request. */
    gesso_request_options options;
    setting_memory lists; /* what the options point to, but for the stop strings' text, which is the body's */
    size_t replies_per_prompt;
    bool streamed, single_call;
    bool prompt_only;  /* each choice ends as it is submitted, and has no request */
    bool prefill_only; /* the prompt goes into the prefix cache, and the reply is empty */
    json_t *notes;     /* the protocol's own; an object */
    void *state;       /* likewise */

    choice *choices; /* [CHOICES_MAX] at most */
    size_t choice_count, choice_capacity, ended_count;

    double arrived_ms;
    bool over, hung_up;
    buffer out; /* of a stream: what is ready to send */
    size_t events;
};

/* The whole of a route: reads the request, generates, and answers. */
void generation_run(exchange *x, const protocol *p);

/* What generation_submit checks, for a protocol that has work to do before it. */
void generation_check_choices(generation *g, size_t prompts);
/* Prepares a prompt that must fit the context. NULL if the request is refused, now or before. */
gesso_prompt *generation_prepare(generation *g, gesso_prompt_options options);
/* The options, within the operator's ceiling. */
gesso_request_options generation_options(const generation *g);
/* Starts `replies_per_prompt` replies. Does nothing once the request is refused. */
void generation_submit(generation *g, const gesso_prompt *p);
/* Prepares a prompt, and submits it. */
void generation_submit_new(generation *g, gesso_prompt_options options);

/* Adds an event to the stream. `name` may be NULL. Takes the reference. */
void generation_send(generation *g, const char *name, json_t *data);

/* Adds an event's tokens and steps to the metrics. */
void generation_count(generation *g, const gesso_event *event);
json_t *generation_draft_json(generation *g, size_t index, size_t block, const gesso_event *event);

/* A prefix and an id, such as "call_" and a part's. */
json_t *id_json(const char *prefix, const char *id);
json_t *generation_model_json(const generation *g);
