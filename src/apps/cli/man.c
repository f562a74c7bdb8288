/* gesso man: the manual page, in roff, from the same tables as the help. */
#include "apps/cli/command.h"

static void print_roff(const char *text) {
    for (fputs("\\&", stdout); *text; text++)
        fputs(*text == '-' ? "\\-" : *text == '\\' ? "\\e" : (char[]){*text, '\0'}, stdout);
}

static void print_entry(const char *dashes, const char *name, const char *value, const char *meaning) {
    printf(".TP\n\\fB%s", dashes);
    print_roff(name);
    fputs(value ? "\\fR \\fI" : "", stdout);
    print_roff(value ? value : "");
    puts("\\fR");
    print_roff(meaning);
    putchar('\n');
}

static const command *first_to_take(const setting_table *wanted) {
    for (const command *const *verb = commands; *verb; verb++)
        for (const setting_table *const *table = (*verb)->tables; *table; table++)
            if (*table == wanted) return *verb;
    return NULL;
}

static void print_verb(const command *verb) {
    printf(".SS \"gesso %s ", verb->name);
    print_roff(verb->operands);
    printf("\"\n%c", *verb->summary - 'a' + 'A');
    print_roff(verb->summary + 1);
    puts(".");
    for (const setting_table *const *table = verb->tables; *table; table++) {
        if (*table == verb->idle_table) continue;
        const command *owner = first_to_take(*table);
        puts(".PP");
        print_roff((*table)->title);
        printf(owner == verb ? ":\n" : ": as for\n.BR %s .\n", owner->name);
        if (owner != verb) continue;
        FOR_EACH_SETTING (row, *table) print_entry("\\-\\-", row->name, row->value, setting_help(row).text);
    }
}

static gesso_status run(const arguments *args, gesso_error *err) {
    (void)args, (void)err;
    puts(".TH GESSO 1 \"\" \"gesso " GESSO_VERSION "\"\n.ad l\n"
         ".SH NAME\ngesso \\- run diffusion and autoregressive language models\n"
         ".SH SYNOPSIS\n.B gesso\n.RI [ VERB \"] [\" ARGUMENTS ]\n.SH DESCRIPTION\n" ABOUT_ARGUMENTS ".SH VERBS");
    for (const command *const *verb = commands; *verb; verb++)
        if (!(*verb)->unlisted) print_verb(*verb);
    puts(".SH ENVIRONMENT");
    print_entry("", "GESSO_HOME", NULL, "saved chats, jobs, adapters and the wiki; default: ~/.local/share/gesso");
    print_entry("", "GESSO_API_KEY", NULL, "the key that the server's clients must send");
    print_entry("", "HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE", NULL, "as for huggingface_hub");
    puts(".SH EXIT STATUS\n0, 1 for a failure, or 2 for a wrong call.\n"
         ".SH SEE ALSO\nThe full manual is installed in\n.IR share/doc/gesso .");
    return GESSO_OK;
}

const command command_man = {
    .name = "man", .operands = "", .summary = "print the manual page", .unlisted = true, .run = run};
