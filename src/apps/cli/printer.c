#include "apps/cli/printer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "apps/cli/output.h"

printer printer_new(print_style style, const gesso_model *model, uint64_t seed) {
    return (printer){.style = style,
                     .model = model,
                     .seed = seed,
                     .screen = {.model = model},
                     .tokens = json_array(),
                     .tool_calls = json_array(),
                     .blocks = json_array()};
}

void printer_free(printer *p) {
    prose_end(&p->prose, &p->screen);
    buffer_free(&p->text);
    buffer_free(&p->reasoning);
    json_decref(p->tokens);
    json_decref(p->tool_calls);
    json_decref(p->blocks);
    json_decref(p->logprobs);
}

static gesso_status tool_call_json(const gesso_event *call, json_t **out, gesso_error *err) {
    json_t *arguments;
    TRY(json_parse(call->text, call->text_length, "a tool call's arguments", &arguments, err));
    *out = json_pack("{ss so}", "name", call->name, "arguments", arguments);
    return *out ? GESSO_OK : error_no_memory(err);
}

/* ---- As events come ---- */

static void write_piece(printer *p, gesso_event_kind kind, const char *text, size_t length) {
    if (p->style == PRINT_MARKDOWN) {
        p->prose.base_style = kind == GESSO_EVENT_THOUGHT ? STYLE_DIM : 0;
        prose_write(&p->prose, &p->screen, text, length);
    } else if (p->style == PRINT_TERMINAL) {
        screen_write(&p->screen, text, length, kind == GESSO_EVENT_THOUGHT ? STYLE_DIM : 0);
    } else if (kind == GESSO_EVENT_THOUGHT) {
        write_visible(stderr, text, length);
    } else {
        print_text(text, length);
    }
}

static void end_line(printer *p) {
    screen_erase_canvas(&p->screen);
    if (p->line_open) write_piece(p, p->last_kind, "\n", 1);
    prose_end(&p->prose, &p->screen);
    p->line_open = false;
}

static void draw_canvas(printer *p, const gesso_event *draft) {
    buffer held = {0};
    prose_held(&p->prose, &held);
    screen_draw_canvas(&p->screen, &held, draft);
    buffer_free(&held);
}

static void stream_text(printer *p, const gesso_event *event) {
    if (!event->text_length) return;
    if (event->kind != p->last_kind) end_line(p);
    write_piece(p, event->kind, event->text, event->text_length);
    p->last_kind = event->kind;
    p->line_open = event->text[event->text_length - 1] != '\n';
}

static void summarize(const printer *p, const gesso_end *end) {
    /* A diffusion model's first block is part of decode_ms, but another's first token comes with the prompt. */
    const size_t timed = end->generated_tokens - (end->generated_tokens && !p->block_count);
    char rate[40] = "";
    if (timed && end->decode_ms > 0) snprintf(rate, sizeof rate, " at %.1f/s", (double)timed / end->decode_ms * 1000);
    char blocks[80] = "";
    if (p->block_count)
        snprintf(blocks, sizeof blocks, " (%zu step%s in %zu block%s)", p->step_count, p->step_count == 1 ? "" : "s",
                 p->block_count, p->block_count == 1 ? "" : "s");
    note("%s after %zu token%s%s%s; prompt of %zu in %.0f ms; seed %" PRIu64, gesso_finish_name(end->finish),
         end->generated_tokens, end->generated_tokens == 1 ? "" : "s", rate, blocks, end->prompt_tokens,
         end->prefill_ms, p->seed);
}

static gesso_status stream(printer *p, const gesso_event *event, gesso_error *err) {
    json_t *call;
    switch (event->kind) {
    case GESSO_EVENT_TEXT:
    case GESSO_EVENT_THOUGHT: stream_text(p, event); break;
    case GESSO_EVENT_DRAFT: draw_canvas(p, event); break;
    case GESSO_EVENT_TOKENS:
        p->block_count += event->block != NULL;
        p->step_count += event->block ? event->block->steps : 0;
        break;
    case GESSO_EVENT_TOOL_CALL:
        end_line(p);
        TRY(tool_call_json(event, &call, err));
        TRY(print_json(call, err));
        break;
    case GESSO_EVENT_END:
        end_line(p);
        TRY(output_flush(err));
        if (event->end->finish != GESSO_FINISH_ERROR) summarize(p, event->end);
        break;
    default: break;
    }
    return output_flush(err);
}

/* ---- As one object ---- */

static double to_microseconds(double ms) { return round(ms * 1000) / 1000; }

static gesso_status print_reply(const printer *p, const gesso_end *end, gesso_error *err) {
    const gesso_model_info *info = gesso_model_describe(p->model);
    if (p->text.failed || p->reasoning.failed) return error_no_memory(err);
    /* clang-format off */
    return print_json(json_pack("{ss% ss% sO sO ss so sI sI sI sf sf ss sO* so* sO*}",
        "text", buffer_text(&p->text), p->text.length,
        "reasoning", buffer_text(&p->reasoning), p->reasoning.length,
        "tool_calls", p->tool_calls,
        "tokens", p->tokens,
        "finish_reason", gesso_finish_name(end->finish),
        "stop_id", end->stop_id < 0 ? json_null() : json_integer(end->stop_id),
        "seed", (json_int_t)p->seed,
        "prompt_tokens", (json_int_t)end->prompt_tokens,
        "cached_tokens", (json_int_t)end->cached_tokens,
        "prefill_ms", to_microseconds(end->prefill_ms),
        "decode_ms", to_microseconds(end->decode_ms),
        "device", info->device,
        "logprobs", p->logprobs,
        "speculation", end->draft_rounds ? json_pack("{sI sI sI}", "drafted", (json_int_t)end->drafted_tokens,
            "accepted", (json_int_t)end->accepted_tokens, "rounds", (json_int_t)end->draft_rounds) : NULL,
        "blocks", info->kind == GESSO_MODEL_DIFFUSION ? p->blocks : NULL), err);
    /* clang-format on */
}

static gesso_status append(json_t *array, json_t *item, gesso_error *err) {
    return json_array_append_new(array, item) == 0 ? GESSO_OK : error_no_memory(err);
}

/* NULL if memory runs out. */
static json_t *logprob_json(const printer *p, gesso_logprob token) {
    char *text = NULL;
    size_t length = 0;
    gesso_detokenize(p->model, &token.id, 1, &text, &length, NULL); /* a model may have no tokenizer */
    json_t *entry =
        json_pack("{si ss% sf}", "id", token.id, "token", text ? text : "", length, "logprob", token.logprob);
    gesso_free(text);
    return entry;
}

static gesso_status collect_logprobs(printer *p, const gesso_event *event, gesso_error *err) {
    if (!p->logprobs) p->logprobs = json_array();
    for (size_t i = 0; i < event->token_count; i++) {
        json_t *entry = logprob_json(p, (gesso_logprob){event->tokens[i], event->logprobs[i]});
        TRY(append(p->logprobs, entry, err));
        if (json_object_set_new(entry, "top_logprobs", json_array()) != 0) return error_no_memory(err);
        for (size_t rank = 0; rank < event->top_logprob_count; rank++) {
            const gesso_logprob other = event->top_logprobs[i * event->top_logprob_count + rank];
            if (other.id >= 0) TRY(append(json_member(entry, "top_logprobs"), logprob_json(p, other), err));
        }
    }
    return GESSO_OK;
}

static gesso_status collect(printer *p, const gesso_event *event, gesso_error *err) {
    const gesso_block *block = event->block;
    json_t *call;
    switch (event->kind) {
    case GESSO_EVENT_TEXT: buffer_append(&p->text, event->text, event->text_length); return GESSO_OK;
    case GESSO_EVENT_THOUGHT: buffer_append(&p->reasoning, event->text, event->text_length); return GESSO_OK;
    case GESSO_EVENT_TOKENS:
        for (size_t i = 0; i < event->token_count; i++) TRY(append(p->tokens, json_integer(event->tokens[i]), err));
        if (event->logprobs) TRY(collect_logprobs(p, event, err));
        if (!block) return GESSO_OK;
        return append(
            p->blocks,
            json_pack("{sI sI}", "canvas_length", (json_int_t)block->canvas_length, "steps", (json_int_t)block->steps),
            err);
    case GESSO_EVENT_TOOL_CALL: TRY(tool_call_json(event, &call, err)); return append(p->tool_calls, call, err);
    case GESSO_EVENT_END: return event->end->finish == GESSO_FINISH_ERROR ? GESSO_OK : print_reply(p, event->end, err);
    default: return GESSO_OK;
    }
}

gesso_status printer_take(printer *p, const gesso_event *event, gesso_error *err) {
    TRY(p->style == PRINT_JSON ? collect(p, event, err) : stream(p, event, err));
    if (event->kind != GESSO_EVENT_END || event->end->finish != GESSO_FINISH_ERROR) return GESSO_OK;
    *err = event->end->error;
    return err->kind;
}
