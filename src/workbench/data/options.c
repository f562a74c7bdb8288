/* The settings that say how to read a data file. */
#include "workbench/data/file.h"

#define COLUMN(name, role) .field = #name "_column", .offset = offsetof(data_options, columns.of[role])

static const setting data_rows[] = {
    {"data-format", SETTING_ENUM, .field = "data_format", .offset = offsetof(data_options, format), DATA_FORMAT_NAMES,
     "lines has a row on each, and text is one; default: by name and content"},
    {"text-column", SETTING_TEXT, COLUMN(text, COLUMN_TEXT), "NAME", "default: text"},
    {"messages-column", SETTING_TEXT, COLUMN(messages, COLUMN_MESSAGES), "NAME", "default: messages or conversations"},
    {"system-column", SETTING_TEXT, COLUMN(system, COLUMN_SYSTEM), "NAME", "default: system"},
    {"prompt-column", SETTING_TEXT, COLUMN(prompt, COLUMN_PROMPT), "NAME",
     "default: prompt, question, instruction or query"},
    {"input-column", SETTING_TEXT, COLUMN(input, COLUMN_INPUT), "NAME",
     "what follows the prompt; default: input or context"},
    {"completion-column", SETTING_TEXT, COLUMN(completion, COLUMN_COMPLETION), "NAME",
     "default: completion, answer, output or response"},
    {"chosen-column", SETTING_TEXT, COLUMN(chosen, COLUMN_CHOSEN), "NAME", "default: chosen"},
    {"rejected-column", SETTING_TEXT, COLUMN(rejected, COLUMN_REJECTED), "NAME", "default: rejected"},
    {"tools-column", SETTING_TEXT, COLUMN(tools, COLUMN_TOOLS), "NAME", "default: tools"},
};
const setting_table data_settings =
    SETTING_TABLE("Reading data (JSONL, a JSON array, CSV, TSV or plain text)", data_rows);
