#include "text/reply/harmony.h"

#include "base/size.h"

static bool take_header_word(cursor *c) {
    static const char *const words[] = {
        "<|end|>",          "<|start|>assistant", "<|start|>",         "<|channel|>analysis", "<|channel|>commentary",
        "<|channel|>final", "<|channel|>",        "<|constrain|>json", "<|constrain|>"};
    for (size_t i = 0; i < COUNT(words); i++)
        if (take_after_blanks(c, words[i])) return true;
    if (!take_text(c, "to=")) return false;
    take_until(c, " \n<{");
    take_after_blanks(c, "json");
    return true;
}

harmony_header harmony_read_header(cursor text) {
    cursor header = {text.at, find_text(text, HARMONY_BODY)}, rest = text;
    if (header.end < text.end) {
        rest.at = header.end + strlen(HARMONY_BODY);
    } else {
        while (take_header_word(&rest)) continue;
        header.end = rest.at;
    }
    cursor recipient = {find_text(header, "to="), header.end};
    take_text(&recipient, "to=");
    take_text(&recipient, "functions.");
    return (harmony_header){find_text(header, "<|channel|>analysis") < header.end, take_until(&recipient, " \n<"),
                            rest.at};
}
