/* A repository of GGUF files has one model for each quantization. A tag names one, as in OWNER/NAME:Q4_K_M: it is how
 * the file's name ends, in any case, before ".gguf" and a split's numbers. */
#pragma once

#include "base/folder.h"

/* Writes what comes before any colon to `repo`, and gives what follows it, or "". */
const char *hub_split_tag(const char *name, char repo[PATH_MAX]);
/* Ollama writes a Hub id as hf.co/OWNER/NAME. This gives the id, or any other name as it is. */
const char *hub_skip_host(const char *name);
/* As hub_check_repo, for OWNER/NAME with any tag, or none. */
gesso_status hub_check_tagged(const char *name, gesso_error *err);

/* Whether the path is named as a GGUF model or its first file, and not as an image tower or a draft head. */
bool hub_is_gguf_model(const char *path);
/* Whether `path` is `first`, or another file of its split. */
bool hub_is_part_of(const char *path, const char *first);
/* Of the models in `paths` that have this tag, the one with the shortest path; NULL if there is none. The tag "" means
 * Q4_K_M, or the nearest that gesso reads. */
const char *hub_choose_gguf(const name_list *paths, const char *tag);
/* The shortest tag that chooses this one of the paths. */
void hub_tag_of(const name_list *paths, const char *path, char tag[NAME_MAX + 1]);
