/* The routes of the page and of its saved chats, which docs/chat.md describes. */
#pragma once

#include "apps/server/exchange.h"

void route_page(exchange *x);

void route_assistant(exchange *x);
void route_send(exchange *x);
void route_stop(exchange *x);
void route_approve(exchange *x);

void route_sessions(exchange *x);
void route_session(exchange *x);
void route_search_sessions(exchange *x);
void route_export_session(exchange *x);
void route_rename_session(exchange *x);
void route_delete_session(exchange *x);
void route_approvals(exchange *x);
