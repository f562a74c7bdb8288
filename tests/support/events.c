#include "support/events.h"

#include "base/utf8.h"
#include "support/check.h"

static void gather_tokens(gathered *g, const gesso_event *event) {
    CHECK(g->token_count + event->token_count <= COUNT(g->tokens), "the reply is too long");
    for (size_t i = 0; i < event->token_count; i++) g->tokens[g->token_count++] = event->tokens[i];
    g->uncounted += event->uncounted_tokens;
    if (!event->block) return;
    g->blocks++;
    g->steps += event->block->steps;
    for (size_t i = 0; i < event->block->steps; i++) CHECK(event->block->step_ms[i] >= 0, "step %zu has no time", i);
}

void gather(gathered *g, const gesso_event *event) {
    CHECK(event && !g->ended, "an event is missing, or follows the end");
    CHECK(utf8_is_valid(event->text, event->text_length) && !event->text[event->text_length], "bad text: %s",
          event->text);
    switch (event->kind) {
    case GESSO_EVENT_TEXT: buffer_append(&g->text, event->text, event->text_length); break;
    case GESSO_EVENT_THOUGHT: buffer_append(&g->thought, event->text, event->text_length); break;
    case GESSO_EVENT_TOOL_CALL: buffer_printf(&g->calls, "%s %s\n", event->name, event->text); break;
    case GESSO_EVENT_CALL_PIECE: fail_msg("no call pieces were asked for"); break;
    case GESSO_EVENT_TOKENS: gather_tokens(g, event); break;
    case GESSO_EVENT_DRAFT:
        CHECK(event->token_count && event->tokens && event->settled, "a draft is empty");
        g->drafts++;
        break;
    case GESSO_EVENT_END:
        g->end = *event->end;
        g->ended = true;
        break;
    }
}

void gathered_free(gathered *g) {
    buffer_free(&g->text);
    buffer_free(&g->thought);
    buffer_free(&g->calls);
    *g = (gathered){0};
}
