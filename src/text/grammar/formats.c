/* The values of JSON Schema's `format` that gesso enforces. */
#include "text/grammar/schema_set.h"

#include <string.h>

#include "base/size.h"

/* There is no year 0, and February has a 29th only in leap years. */
#define BY_FOUR "(0[48]|[2468][048]|[13579][26])"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" BY_FOUR "|" BY_FOUR "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,6})?(Z|[+-]" CLOCK ")"

/* RFC 3339 skips no unit between two that it names. */
#define N "\\d{1,4}"
#define SPAN_OF_TIME "T(" N "H(" N "M(" N "S)?)?|" N "M(" N "S)?|" N "S)"
#define SPAN_OF_DAYS "(" N "Y(" N "M(" N "D)?)?|" N "M(" N "D)?|" N "D)"

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[0-9a-fA-F]"
#define GROUPS(counts) "(" HEX "{1,4}(:" HEX "{1,4})" counts ")?"
#define LABEL "[a-z0-9](-?[a-z0-9]){0,23}"
#define UUID(version, variant) "^" HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}$"
#define URI "https?://(" LABEL "\\.){0,3}[a-z]{2,12}(:[1-9]\\d{0,3})?(/([\\w.~/?=&+:@-]|%" HEX HEX "){0,128})?"
#define RELATIVE_URI "/?([\\w.~-][\\w.~/-]{0,127})?(#[\\w./-]{0,32})?"
#define POINTER "(/([^/~]|~[01])*)*"
#define EMAIL "^\\w([.+-]?\\w){0,31}@(" LABEL "\\.){1,3}[a-z]{2,12}$"
#define HOSTNAME "^(" LABEL "\\.){0,4}[a-z]{2,12}$"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define IPV6                                                                                                           \
    "(" HEX "{1,4}(:" HEX "{1,4}){7}|" GROUPS("{0,2}") "::" GROUPS("{0,3}") "|" GROUPS("{0,5}") "::" GROUPS("{0}") ")"

const char *format_pattern(const char *name) {
    static const struct {
        const char *name, *pattern;
    } formats[] = {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"duration", "^P(" N "W|" SPAN_OF_DAYS "(" SPAN_OF_TIME ")?|" SPAN_OF_TIME ")$"},
        {"email", EMAIL},
        {"idn-email", EMAIL},
        {"hostname", HOSTNAME},
        {"idn-hostname", HOSTNAME},
        {"ipv4", "^" IPV4 "$"},
        {"ipv6", "^" IPV6 "$"},
        {"uuid", UUID(HEX, HEX)},
        {"uuid4", UUID("4", "[89abAB]")},
        {"uri", "^" URI "$"},
        {"url", "^" URI "$"},
        {"iri", "^" URI "$"},
        {"uri-reference", "^(" URI "|" RELATIVE_URI ")$"},
        {"iri-reference", "^(" URI "|" RELATIVE_URI ")$"},
        {"uri-template", "^(" URI "|" RELATIVE_URI ")(\\{[a-z_]{1,24}\\}[a-z/.-]{0,24}){0,4}$"},
        {"json-pointer", "^" POINTER "$"},
        {"relative-json-pointer", "^(0|[1-9]\\d?)(#|" POINTER ")$"},
        {"regex", "^\\^?(([\\w .,:/@-]|\\\\[dws.]|\\[\\^?(a-z|A-Z|0-9|[_.])+\\])[*+?]?)*\\$?$"},
        /* Pydantic's */
        {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
    };
    for (size_t i = 0; i < COUNT(formats); i++)
        if (strcmp(formats[i].name, name) == 0) return formats[i].pattern;
    return NULL;
}
