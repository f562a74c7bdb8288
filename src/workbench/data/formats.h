/* How each format cuts a file's text into rows. */
#pragma once

#include "workbench/data/file.h"

gesso_status data_file_add(data_file *file, data_row row, gesso_error *err);

/* Whether the text starts as an object, or an array of objects or strings, does. */
bool json_rows_recognized(const data_file *file);
gesso_status json_rows_split(data_file *file, gesso_error *err);

/* Whether the text starts with a header of known columns. */
bool table_recognized(const data_file *file);
gesso_status table_split(data_file *file, gesso_error *err);
gesso_status table_row(const data_file *file, const data_row *row, json_t **out, gesso_error *err);
