/* One running request. It joins the engine to a transcript, and the transcript's events to a reader. */
#pragma once

#include "api/chat/chat_model.h"

/* `options` has every member, and its prompt members are not read. `first` is NULL, or an earlier reply to the same
 * prompt whose options differ at most in the seed; the two then share one compiled grammar. */
gesso_status request_submit(gesso_model *model, const prompt *p, const gesso_request_options *options,
                            const gesso_request *first, gesso_request **out, gesso_error *err);
