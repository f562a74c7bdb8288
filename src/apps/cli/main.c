/* The command: finds the verb, parses its flags, and turns its outcome into a message and an exit status. */
#include <stdlib.h>
#include <string.h>

#include "apps/cli/command.h"
#include "apps/cli/output.h"

enum { EXIT_WRONG_CALL = 2 };

static void print_overview(FILE *stream) {
    fputs("gesso runs diffusion and autoregressive language models.\n\nUsage: gesso VERB [ARGUMENTS]\n\n", stream);
    for (const command *const *verb = commands; *verb; verb++)
        if (!(*verb)->unlisted) fprintf(stream, "  %-12s%s\n", (*verb)->name, (*verb)->summary);
    fputs("\n" ABOUT_ARGUMENTS, stream);
}

static void print_help(const command *verb) {
    printf("gesso %s: %s\n\nUsage: gesso %s %s%s[FLAGS]\n", verb->name, verb->summary, verb->name, verb->operands,
           *verb->operands ? " " : "");
    for (const setting_table *const *table = verb->tables; *table; table++)
        if (*table != verb->idle_table) flags_print_help(*table, stdout);
}

static gesso_status check_call(const command *verb, const arguments *args, gesso_error *err) {
    if (args->operand_count < verb->least_operands)
        return error_set(err, GESSO_INVALID, "%s needs %s", verb->name, verb->operands);
    if (args->operand_count > verb->most_operands)
        return error_set(err, GESSO_INVALID, "%s takes %s, so \"%.80s\" is one argument too many%s", verb->name,
                         *verb->operands ? verb->operands : "no operand", args->operands[verb->most_operands],
                         strstr(verb->operands, "PROMPT") ? " (quote text with spaces)" : "");
    return verb->check ? verb->check(args, err) : GESSO_OK;
}

static int exit_status(gesso_status status, gesso_error *err) {
    if (status == GESSO_OK) status = output_flush(err);
    if (status != GESSO_OK) note("%s", err->message);
    return status == GESSO_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run_verb(const command *verb, int argc, char **argv) {
    gesso_error err;
    arguments args;
    gesso_status status = arguments_parse(argc, argv, verb->tables, &args, &err);
    if (status == GESSO_OK && !args.help) status = check_call(verb, &args, &err);

    int result = EXIT_WRONG_CALL;
    if (status == GESSO_NO_MEMORY) {
        result = exit_status(status, &err);
    } else if (status != GESSO_OK) {
        note("%s; see `gesso %s --help`", err.message, verb->name);
    } else if (args.help) {
        print_help(verb);
        result = exit_status(GESSO_OK, &err);
    } else {
        result = exit_status(verb->run(&args, &err), &err);
    }
    arguments_free(&args);
    return result;
}

int main(int argc, char **argv) {
    gesso_error err;
    if (argc < 2) return run_verb(&command_serve, 0, argv + 1);
    if (!strcmp(argv[1], "--version")) {
        puts("gesso " GESSO_VERSION);
        return exit_status(GESSO_OK, &err);
    }
    const bool help = !strcmp(argv[1], "help") || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h");
    if (help && argc == 2) {
        print_overview(stdout);
        return exit_status(GESSO_OK, &err);
    }
    if (!help && !strncmp(argv[1], "--", 2)) return run_verb(&command_serve, argc - 1, argv + 1);
    const char *name = argv[help ? 2 : 1];
    for (size_t i = 0; commands[i]; i++) {
        if (strcmp(commands[i]->name, name) != 0) continue;
        return help ? run_verb(commands[i], 1, (char *[]){"--help"}) : run_verb(commands[i], argc - 2, argv + 2);
    }
    note("there is no verb \"%.80s\"; see `gesso --help`", name);
    return EXIT_WRONG_CALL;
}
