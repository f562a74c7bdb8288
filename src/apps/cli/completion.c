/* gesso completion: a shell's script for the verbs, their flags and the flags' choices. All else completes as a file.
 */
#include <string.h>

#include "apps/cli/command.h"

static bool has_choices(const setting *row) { return row->type == SETTING_ENUM || row->type == SETTING_WORD; }

/* A flag's choices, with spaces between them. One that needs a number cannot be offered. */
static void print_choices(const setting *row) {
    for (const char *word = row->value; *word; word += *word == '|') {
        const size_t length = strcspn(word, "|");
        if (word[length - 1] != 'N') printf("%s%.*s", word == row->value ? "" : " ", (int)length, word);
        word += length;
    }
}

/* For the inside of single quotes. Each character of `special` gets a backslash. */
static void print_quoted(const char *text, const char *special) {
    for (; *text; text++)
        if (*text == '\'')
            fputs("'\\''", stdout);
        else
            printf("%s%c", strchr(special, *text) ? "\\" : "", *text);
}

static void print_bash(void) {
    fputs("_gesso() {\n    local word=${COMP_WORDS[COMP_CWORD]} offered=\n"
          "    case $COMP_CWORD:${COMP_WORDS[1]}:${COMP_WORDS[COMP_CWORD - 1]}:$word in\n    1:*) offered='",
          stdout);
    for (const command *const *verb = commands; *verb; verb++)
        if (!(*verb)->unlisted) printf("%s ", (*verb)->name);
    puts("--help --version' ;;");
    for (const command *const *verb = commands; *verb; verb++) {
        flag_walk walk = {.verb = *verb};
        for (const setting *row; (row = next_flag(&walk));) {
            if (!has_choices(row)) continue;
            printf("    *:%s:--%s:*) offered='", (*verb)->name, row->name);
            print_choices(row);
            puts("' ;;");
        }
        printf("    *:%s:*:-*) offered='", (*verb)->name);
        walk = (flag_walk){.verb = *verb};
        for (const setting *row; (row = next_flag(&walk));) printf("--%s ", row->name);
        puts("--help' ;;");
    }
    puts("    esac\n    mapfile -t COMPREPLY < <(compgen -W \"$offered\" -- \"$word\")\n}\n"
         "complete -o default -F _gesso gesso");
}

static void print_zsh(void) {
    puts("#compdef gesso\nif (( CURRENT == 2 )); then\n  local -a verbs=(");
    for (const command *const *verb = commands; *verb; verb++) {
        if ((*verb)->unlisted) continue;
        printf("    '%s:", (*verb)->name);
        print_quoted((*verb)->summary, "");
        puts("'");
    }
    puts("  )\n  _describe verb verbs\n  return\nfi\nshift words\n(( CURRENT-- ))\ncase $words[1] in");
    for (const command *const *verb = commands; *verb; verb++) {
        printf("%s) _arguments", (*verb)->name);
        flag_walk walk = {.verb = *verb};
        for (const setting *row; (row = next_flag(&walk));) {
            printf(" \\\n  '*--%s%s[", row->name, row->value ? "=" : "");
            print_quoted(setting_help(row).text, "[]\\");
            fputs(has_choices(row) ? "]:value:(" : row->value ? "]:value:_files" : "]", stdout);
            if (has_choices(row)) print_choices(row);
            fputs(has_choices(row) ? ")'" : "'", stdout);
        }
        puts(" '*:file:_files' ;;");
    }
    puts("esac");
}

static void print_fish(void) {
    for (const command *const *verb = commands; *verb; verb++) {
        if ((*verb)->unlisted) continue;
        printf("complete -c gesso -f -n __fish_use_subcommand -a %s -d '", (*verb)->name);
        print_quoted((*verb)->summary, "\\");
        puts("'");
        flag_walk walk = {.verb = *verb};
        for (const setting *row; (row = next_flag(&walk));) {
            printf("complete -c gesso -n '__fish_seen_subcommand_from %s' -l %s ", (*verb)->name, row->name);
            fputs(has_choices(row) ? "-x -a '" : row->value ? "-r " : "", stdout);
            if (has_choices(row)) print_choices(row);
            fputs(has_choices(row) ? "' -d '" : "-d '", stdout);
            print_quoted(setting_help(row).text, "\\");
            puts("'");
        }
    }
}

static const struct {
    const char *name;
    void (*print)(void);
} shells[] = {{"bash", print_bash}, {"zsh", print_zsh}, {"fish", print_fish}};

static size_t shell_of(const arguments *args) {
    size_t i = 0;
    while (i < COUNT(shells) && strcmp(shells[i].name, args->operands[0]) != 0) i++;
    return i;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    return shell_of(args) < COUNT(shells) ? GESSO_OK
                                          : error_set(err, GESSO_INVALID, "the shell must be bash, zsh or fish");
}

static gesso_status run(const arguments *args, gesso_error *err) {
    (void)err;
    shells[shell_of(args)].print();
    return GESSO_OK;
}

const command command_completion = {
    .name = "completion",
    .operands = "bash|zsh|fish",
    .summary = "print a shell's completion script",
    .least_operands = 1,
    .most_operands = 1,
    .check = check,
    .run = run,
};
