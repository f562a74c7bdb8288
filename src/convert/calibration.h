/* The rows of tokens on which modules are compared. */
#pragma once

#include "convert/convert.h"
#include "eval/corpus.h"

enum { CALIBRATION_TOKENS = 128, CALIBRATION_ROWS_MAX = 64 };

/* Of CALIBRATION_TOKENS each. There are fewer than were asked for if the text runs out. */
gesso_status calibration_read(const convert_options *options, token_list *rows, gesso_error *err);
