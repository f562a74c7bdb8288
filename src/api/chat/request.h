/* One request in flight: it joins the engine to a transcript, and the transcript's events to a reader. Every protocol
 * makes a prompt, submits it here, and translates the events. */
#pragma once

#include "api/chat/chat_model.h"

/* `options` is whole; its prompt members are not read. `p` is only borrowed, so one prompt may start many replies. */
gesso_status request_submit(gesso_model *model, const prompt *p, const gesso_request_options *options,
                            gesso_request **out, gesso_error *err);
/* A further reply to the prompt of `first`, whose options differ at most in the seed. The two share one grammar. */
gesso_status request_submit_alike(const gesso_request *first, gesso_model *model, const prompt *p,
                                  const gesso_request_options *options, gesso_request **out, gesso_error *err);
/* These four are the public functions of the same names. */
const gesso_event *request_next(gesso_request *request, int timeout_ms);
int request_descriptor(gesso_request *request);
void request_cancel(gesso_request *request);
void request_free(gesso_request *request);

/* Such as "stop" or "tool_calls". */
const char *finish_name(gesso_finish finish);
