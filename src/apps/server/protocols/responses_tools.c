#include "apps/server/protocols/responses_tools.h"

#include "apps/server/protocols/tools.h"

static const char *call_type_of(const json_t *tool) {
    if (has_type(tool, "tool_search"))
        return string_is(json_member(tool, "execution"), "client") ? "tool_search_call" : NULL;
    return has_type(tool, "function") ? "function_call" : has_type(tool, "custom") ? "custom_tool_call" : NULL;
}

/* A tool keeps its own name unless another has it; then its namespace goes in front. */
static json_t *name_among(const json_t *offered, const char *name, const char *space) {
    const json_t *holder = json_object_get(offered, name);
    const bool is_taken = holder && space && !string_is(json_member(holder, "namespace"), space);
    return is_taken ? json_pack("s++", space, "__", name) : json_string(name);
}

static void offer_tool(refusal *r, const tool_offer *offer, const json_t *tool, const char *space, json_t *references) {
    const char *type = call_type_of(tool);
    if (!type) return;
    const char *name = has_type(tool, "tool_search")
                           ? "tool_search"
                           : json_string_value(required(r, "tools[].name", field_string(r, tool, "name")));
    json_t *known_as = name ? name_among(offer->offered, name, space) : NULL;
    const char *own = json_string_value(known_as);
    if (own && references) push(r, references, json_pack("{ss ss}", "type", "tool_reference", "tool_name", own));
    if (own && !json_object_get(offer->offered, own)) {
        put(r, offer->offered, own, json_pack("{ss ss ss*}", "type", type, "name", name, "namespace", space));
        json_t *made = has_type(tool, "custom") ? custom_tool_json(r, own, tool)
                                                : function_tool_json(own, field_string(r, tool, "description"),
                                                                     field_object(r, tool, "parameters"),
                                                                     field_flag(r, tool, "strict", false));
        if (references || (field_flag(r, tool, "defer_loading", false) && !offer->shows_deferred))
            put(r, made, "defer_loading", json_true());
        push(r, offer->tools, made);
    }
    json_decref(known_as);
}

void responses_offer(refusal *r, const tool_offer *offer, const json_t *given, json_t *references) {
    for (size_t i = 0; i < json_array_size(given); i++)
        offer_tool(r, offer, json_array_get(given, i), NULL, references);
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *group = json_array_get(given, i);
        const json_t *members = has_type(group, "namespace") ? field_array(r, group, "tools") : NULL;
        for (size_t j = 0; j < json_array_size(members); j++)
            offer_tool(r, offer, json_array_get(members, j), field_word(r, group, "name"), references);
    }
}

json_t *responses_name_for_model(refusal *r, const tool_offer *offer, const json_t *call) {
    const char *name = json_string_value(required(r, "input[].name", field_string(r, call, "name")));
    json_t *known_as = name ? name_among(offer->offered, name, field_word(r, call, "namespace")) : NULL;
    if (!known_as || json_object_get(offer->offered, json_string_value(known_as))) return known_as;
    json_decref(known_as);
    return json_string(name);
}
