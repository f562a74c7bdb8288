/* The GGUF container: typed metadata, a table of tensors, and their bytes. The tokenizer, the chat template and the
 * checkpoint each open the file for their own part. Opening maps it, and reads only its header. */
#pragma once

#include <stdint.h>

#include "base/file.h"
#include "base/json.h"

enum { GGUF_RANK_MAX = 4 };

/* A place in the header. A read past the end sets `failed`, and gives zeros from then on. */
typedef struct {
    const unsigned char *at, *end;
    bool failed;
} gguf_cursor;

typedef struct {
    mapping file;
    bool lent;        /* the mapping has a new owner, who keeps it after this is closed */
    bool cut_short;   /* opening failed because the file ends inside its header */
    json_t *metadata; /* the values that are no lists, by key */
    json_t *lists;    /* key -> where the list starts. A vocabulary is too long to make a tree of. */
    size_t tensor_count;
    gguf_cursor tensor_table;
    size_t data_start; /* may lie past the end of a file that has no tensors */
} gguf_file;

/* Whether this is a regular file that is named or starts as GGUF. Ollama's files have no ending. */
bool gguf_is_file(const char *path);
/* Errors name the file. Close it whether or not opening succeeds. */
gesso_status gguf_open(gguf_file *f, const char *path, gesso_error *err);
void gguf_close(gguf_file *f);

/* The name of a split model's file ends as in -00002-of-00005.gguf. Whether this one does; both numbers are from 1. */
bool gguf_split_name(const char *path, size_t *number, size_t *count);
/* The path of another file of the split that `path` is named as a part of. */
void gguf_split_path(const char *path, size_t number, char out[PATH_MAX]);
/* The file that has the metadata: the first of a split, and else `path` itself. */
void gguf_first_path(const char *path, char out[PATH_MAX]);
/* As realpath for a model's folder or file. A GGUF file keeps its own name even if that is a link, as in the Hub's
 * cache, since the other files of a split are found by it. */
bool model_realpath(const char *path, char out[PATH_MAX]);

/* ---- Lists ---- */

typedef struct {
    gguf_cursor items;
    uint32_t type;
    size_t left;
} gguf_list;

/* Empty if the key is no list. */
gguf_list gguf_find_list(const gguf_file *f, const char *key);
/* Each takes the next item. False or 0 at the end, and for a list of another type. The text is followed by no NUL. */
bool gguf_next_text(gguf_list *list, const char **text, size_t *length);
int64_t gguf_next_integer(gguf_list *list);
float gguf_next_float(gguf_list *list);

/* The items of tokenizer.ggml.token_type that stand for added tokens, and for padding. */
enum { GGUF_TOKEN_UNKNOWN = 2, GGUF_TOKEN_CONTROL = 3, GGUF_TOKEN_USER_DEFINED = 4, GGUF_TOKEN_UNUSED = 5 };

/* ---- Tensors ---- */

typedef struct {
    char name[128];
    size_t rank, extent[GGUF_RANK_MAX]; /* the outermost axis first, which is the reverse of the file's order */
    uint32_t type;                      /* ggml's number */
    uint64_t offset;                    /* from data_start; not checked, since the size depends on the type */
} gguf_tensor;

/* Takes the next entry from a copy of `tensor_table`. */
gesso_status gguf_next_tensor(gguf_cursor *table, gguf_tensor *out, gesso_error *err);
