/* The streaming reasoning and tool-call parser: splits what a chat model writes into thought, text and tool calls. The
 * reply may come in pieces of any size: the parser holds back only what the next bytes could still change, so its
 * result does not depend on the cuts. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "text/tokenizer.h"

typedef enum {
    CALLS_NONE,
    CALLS_GEMMA,        /* <|tool_call>call:NAME{KEY:VALUE}<tool_call|> */
    CALLS_JSON,         /* Qwen2.5, Qwen3: <tool_call>{"name": ..., "arguments": ...}</tool_call> */
    CALLS_QWEN_XML,     /* Qwen3.5: <tool_call><function=NAME><parameter=KEY>... */
    CALLS_PARAM_XML,    /* MiniCPM5: <function name="NAME"><param name="KEY">... */
    CALLS_LLAMA,        /* the whole reply is {"name": ..., "parameters": ...} */
    CALLS_MISTRAL_LIST, /* [TOOL_CALLS][{"name": ..., "arguments": ...}, ...] */
    CALLS_MISTRAL,      /* since Mistral Small 3.2: [TOOL_CALLS]NAME[ARGS]{...} */
    CALLS_PHI,          /* <|tool_call|>[{"name": ..., "arguments": ...}, ...]<|/tool_call|> */
    CALLS_PYTHON,       /* LFM2: <|tool_call_start|>[NAME(KEY=VALUE), ...]<|tool_call_end|> */
    CALLS_HARMONY,      /* gpt-oss: a message to a function; see harmony.h */
} call_notation;

typedef enum {
    THOUGHTS_NONE,
    THOUGHTS_CHANNEL,  /* <|channel>thought\n...<channel|> */
    THOUGHTS_TAG,      /* <think>...</think> */
    THOUGHTS_BRACKETS, /* [THINK]...[/THINK] */
    THOUGHTS_HARMONY,  /* a message on the analysis channel */
} thought_notation;

/* Whether a reply's calls are one list, inside one pair of markers. */
static inline bool calls_are_listed(call_notation calls) {
    return calls == CALLS_MISTRAL_LIST || calls == CALLS_PHI || calls == CALLS_PYTHON;
}

typedef struct {
    thought_notation thoughts;
    call_notation calls;
} reply_format;

/* `sample` is what the chat template renders for a thought and a call of a tool named "f". Markers that it lacks are
 * looked for in the tokenizer, which may be NULL. */
reply_format reply_format_detect(const char *sample, const tokenizer *t);
/* Whether a token with this text is part of the format's markers, and so must reach the parser. */
bool reply_format_reads(reply_format format, const char *token, size_t length);

/* The text that ends a thought, as the model would write it; empty if the format has no thoughts. */
const char *reply_format_thought_end(reply_format format);

/* NULL where the format has none. */
typedef struct {
    const char *thought_open, *thought_close, *call_open, *call_close;
} reply_markers;

reply_markers reply_format_markers(reply_format format);
bool reply_starts_in_thought(reply_format format, const char *prompt, size_t prompt_length);

typedef enum { REPLY_TEXT, REPLY_THOUGHT, REPLY_CALL, REPLY_CALL_PIECE } reply_part;

typedef struct {
    void *context;
    /* Text is never empty. A call comes whole, with its `name`, and its arguments as a compact JSON object. */
    void (*take)(void *context, reply_part part, const char *text, size_t length, const char *name);
} reply_sink;

typedef struct reply_parser reply_parser;

/* The reply starts inside a thought if `prompt` ends inside one. `tools`, an array or NULL, gives the types of
 * arguments and guides repairs; the parser keeps a reference. NULL if memory runs out. */
reply_parser *reply_parser_new(reply_format format, const char *prompt, size_t prompt_length, json_t *tools,
                               reply_sink sink);
void reply_parser_free(reply_parser *p); /* accepts NULL */

/* Once the answer has begun, no marker is looked for: under a schema or a regex, it is part of the value. */
void reply_parser_expect_plain_answer(reply_parser *p);
/* A grammar shapes the reply. Nothing is repaired, since that could make a call that the grammar has not checked. */
void reply_parser_expect_exact(reply_parser *p);
/* A call is passed on as text. */
void reply_parser_forbid_calls(reply_parser *p);

/* Whether the next bytes belong to a call or to a channel's name, and not to prose. */
bool reply_parser_in_markup(const reply_parser *p);
/* Whether the next bytes belong to a thought. */
bool reply_parser_in_thought(const reply_parser *p);
/* Whether the last bytes were held back, as the possible start of a marker. */
bool reply_parser_is_undecided(const reply_parser *p);

/* These four return false if memory ran out. */

/* Takes whole UTF-8 characters. A call that cannot be read is passed on as text, without its markers. */
bool reply_parser_feed(reply_parser *p, const char *text, size_t length);
/* Optional, between feeds: passes on more of a long call's arguments, as REPLY_CALL_PIECE. If the call is read in the
 * end, the pieces are the start of its arguments. They never add up to a whole object. It also lets go of text that
 * was held back as a call, once it cannot be one. */
bool reply_parser_stream_call(reply_parser *p);
/* The model has ended its reply. */
bool reply_parser_finish(reply_parser *p);
/* The model was stopped. A call that it was writing is dropped. */
bool reply_parser_cut(reply_parser *p);
