/* Parses one tool call. A sound (well-formed) call is read as it stands. A damaged one is read with the fewest repairs
 * that make it fit an offered tool's schema, and only if no other reading needs as few. */
#pragma once

#include "base/json.h"
#include "text/reply/literal.h"
#include "text/reply/reply.h"

typedef struct {
    call_notation notation;
    const json_t *tools; /* with none, nothing is repaired */
    bool exact;          /* a grammar has shaped the text, so it means just what it says */
    bool cut;            /* the model was stopped, so the end of the text closes nothing */
    cursor text;         /* from the call's opening marker, or from where that is missing */
    bool in_list;        /* the call follows another in a list, and so has no opening marker */
} call_source;

/* Starts as {0}. Its buffers fail if memory runs out. */
typedef struct {
    buffer name;
    buffer arguments; /* a JSON object */
    size_t length;    /* of the text that it took */
    bool is_offered;
    bool list_goes_on; /* with another call, right after that text */
} tool_call;

void tool_call_free(tool_call *call);

/* For a text that may go on: true only if the call is sound and whole. */
bool call_read_sound(const call_source *source, tool_call *out);
/* For a text that has ended. */
bool call_read(const call_source *source, tool_call *out);
/* For a text that may go on: false if it can no longer become a call. Otherwise gives the name and the start of the
 * arguments that every way to finish and repair it has in common. That may be nothing, and is never a whole object. */
bool call_read_partial(const call_source *source, tool_call *out);
