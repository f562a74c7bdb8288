#include "runtime/backend/cpu/code_panels.h"

#include "base/float16.h"
#include "runtime/checkpoint/affine.h"

enum { QUADS = UNIT / sizeof(uint32_t) };
_Static_assert((int)BLOCK_GROUP == (int)UNIT, "GGUF's groups are packed as units");

/* ---- Choosing a format ---- */

/* CODES_NONE if no kernel takes such codes. */
static code_kind find_kind(size_t bits, size_t group, bool biased) {
    for (code_kind kind = CODES_NONE + 1; kind < CODE_KIND_END; kind++)
        if (code_bits(kind) == bits && block_length(kind) <= group && is_biased(kind) == biased &&
            !code_kinds[kind].levels)
            return kind;
    return CODES_NONE;
}

/* The GGUF type of integer codes that all the parts have, or NULL. */
static const block_format *shared_blocks(const weight_stack *source) {
    for (size_t i = 1; i < source->part_count; i++)
        if (source->parts[i].blocks != source->parts->blocks) return NULL;
    return source->format == WEIGHT_AFFINE ? source->parts->blocks : NULL;
}

static panel_format format_of_blocks(const weight_stack *source, const block_format *f) {
    size_t runs = f->values; /* where the converter has moved columns, a block's groups lie apart */
    for (size_t i = 0; i < source->part_count; i++) runs |= source->parts[i].values.order.unit;
    return (panel_format){.codes = f->codes == BLOCK_IQ4 ? CODES_IQ4
                                                         : find_kind(f->bits, f->group, f->codes == BLOCK_MINIMUMS),
                          .group = f->group,
                          .super = f->values > BLOCK_GROUP ? runs & -runs : 0,
                          .type = DTYPE_F16};
}

panel_format code_format_of(const weight_stack *source) {
    if (shared_blocks(source)) return format_of_blocks(source, shared_blocks(source));
    if (source->format == WEIGHT_E4M3) return (panel_format){CODES_8, source->group, .type = DTYPE_F32};
    if (source->format == WEIGHT_E2M1)
        return (panel_format){source->group < UNIT ? CODES_E2M1_BY_16 : CODES_E2M1, source->group, .type = DTYPE_BF16};
    bool centred = true;
    for (const weight *part = source->parts; part < source->parts + source->part_count; part++)
        centred = centred && part->bias == BIAS_CENTRE && part->bits == source->bits;
    code_kind kind = find_kind(source->bits, source->group, !centred);
    if (!kind) kind = find_kind(source->bits, source->group, true);
    return (panel_format){kind ? kind : CODES_8, source->group, .type = source->type};
}

/* ---- Places ---- */

static unsigned char *stripe_at(const code_row *row, size_t col) {
    return row->panel + col / STRIPE * panel_bytes(row->format, STRIPE);
}

unsigned char *factors_at(const code_row *row, size_t col) {
    const panel_format f = row->format;
    return stripe_at(row, col) + factor_bytes(f, col % STRIPE + f.group) - group_bytes(f);
}

static unsigned char *super_at(const code_row *row, size_t col) {
    return stripe_at(row, col) + factor_bytes(row->format, col % STRIPE & -row->format.super);
}

unsigned char *unit_at(const code_row *row, size_t col) {
    const size_t columns = size_min(STRIPE, round_up(row->depth, UNIT) - col / STRIPE * STRIPE);
    return stripe_at(row, col) + factor_bytes(row->format, columns) +
           col % STRIPE / UNIT * unit_bytes(row->format.codes);
}

/* ---- Units ---- */

FOLDED void move_bits(size_t bits, bool packing, uint8_t codes[UNIT], unsigned char *words) {
    uint32_t quads[QUADS] = {0}, packed[QUADS] = {0};
    if (packing) memcpy(quads, codes, UNIT);
    for (size_t i = 0; !packing && i < bits; i++) memcpy(&packed[i], words + i * WORD_STRIDE, sizeof *packed);
#pragma GCC unroll 24
    for (size_t i = 0; i < (size_t)QUADS * MOST_PIECES; i++) {
        const code_piece p = piece_of(bits, i / MOST_PIECES, i % MOST_PIECES);
        if (packing)
            packed[p.word] |= (quads[i / MOST_PIECES] & p.mask) << p.shift;
        else
            quads[i / MOST_PIECES] |= packed[p.word] >> p.shift & p.mask;
    }
    for (size_t i = 0; packing && i < bits; i++) memcpy(words + i * WORD_STRIDE, &packed[i], sizeof *packed);
    if (!packing) memcpy(codes, quads, UNIT);
}

/* Copies a unit's codes, a byte each, into the panel or out of it. */
FOLDED void move_unit(const code_row *row, size_t col, bool packing, uint8_t codes[UNIT]) {
    unsigned char *words = unit_at(row, col) + row->place * sizeof(uint32_t);
    switch (code_bits(row->format.codes)) {
    case 2: move_bits(2, packing, codes, words); break;
    case 3: move_bits(3, packing, codes, words); break;
    case 4: move_bits(4, packing, codes, words); break;
    case 5: move_bits(5, packing, codes, words); break;
    case 6: move_bits(6, packing, codes, words); break;
    default: move_bits(8, packing, codes, words); break;
    }
}

/* ---- Packing ---- */

static void put_factors(const code_row *row, unsigned char *to, float scale, float bias) {
    const dtype type = row->format.type;
    for (size_t i = 0; i < group_factors(row->format.codes); i++) {
        const float value = i ? bias : scale;
        if (type == DTYPE_F32)
            ((float *)to)[i * PANEL + row->place] = value;
        else
            ((uint16_t *)to)[i * PANEL + row->place] = type == DTYPE_F16 ? f32_to_f16(value) : f32_to_bf16(value);
    }
}

static void put_byte_factors(const code_row *row, size_t col, int scale, int minimum) {
    unsigned char *to = factors_at(row, col) + row->place;
    if (row->format.codes == CODES_2_BY_16) {
        *to = (unsigned char)(scale | minimum << 4);
    } else if (is_biased(row->format.codes)) {
        to[0] = (unsigned char)scale;
        to[PANEL] = (unsigned char)minimum;
    } else {
        *to = (unsigned char)(scale + 128);
    }
}

static void pack_blocks(const code_row at, const weight_stack *source, size_t row) {
    const weight *w = weight_stack_find(source, &row);
    const panel_format f = at.format;
    for (size_t col = 0; col < at.depth; col += UNIT) {
        block_group g;
        blocks_read_group(w, row, col, &g);
        move_unit(&at, col, true, g.codes);
        if (!f.super) {
            put_factors(&at, factors_at(&at, col), g.d, -g.dmin);
            continue;
        }
        if (!(col & (f.super - 1))) put_factors(&at, super_at(&at, col), g.d, -g.dmin);
        put_byte_factors(&at, col, g.scales[0], g.minimums[0]);
        if (f.group < UNIT) put_byte_factors(&at, col + f.group, g.scales[1], g.minimums[1]);
    }
}

/* No CPU multiplies FP8, so that is quantized again to 8-bit integers, whose steps are a sixteenth of FP8's at the top
 * of a group's range. */
static void requantize(const weight_stack *source, size_t row, uint8_t *codes, float *scales, float *biases,
                       float *values) {
    weight_stack_read_floats(source, row, values);
    for (size_t g = 0, group = source->group; g < source->cols / group; g++) {
        const affine_factors f = affine_quantize(values + g * group, group, 8, codes + g * group);
        scales[g] = f.scale;
        biases[g] = f.bias;
    }
}

static void pack_groups(const code_row at, const weight_stack *source, size_t row, float *scratch) {
    const size_t group = at.format.group, groups = at.depth / group;
    float *scales = scratch + at.depth, *biases = scales + groups;
    uint8_t *codes = (uint8_t *)(biases + groups);
    if (source->format == WEIGHT_E4M3)
        requantize(source, row, codes, scales, biases, scratch);
    else
        weight_stack_read_codes(source, row, codes, scales, biases);
    memset(codes + at.depth, 0, round_up(at.depth, UNIT) - at.depth);
    for (size_t g = 0; g < groups; g++)
        put_factors(&at, factors_at(&at, g * group), source->format == WEIGHT_E2M1 ? scales[g] / 2 : scales[g],
                    biases[g]);
    for (size_t col = 0; col < at.depth; col += UNIT) move_unit(&at, col, true, codes + col);
}

void code_panel_pack(const code_row *to, const weight_stack *source, const size_t rows[PANEL], float *scratch) {
    const bool as_blocks = shared_blocks(source) != NULL;
    for (code_row at = *to; at.place < PANEL; at.place++)
        if (as_blocks)
            pack_blocks(at, source, rows[at.place]);
        else
            pack_groups(at, source, rows[at.place], scratch);
}

/* ---- Reading back ---- */

static affine_factors get_factors(const code_row *row, size_t col) {
    const panel_format f = row->format;
    const unsigned char *group = factors_at(row, col & -f.group), *floats = f.super ? super_at(row, col) : group;
    affine_factors out = {panel_float(floats, f.type, row->place),
                          is_biased(f.codes) ? panel_float(floats, f.type, PANEL + row->place) : 0};
    const unsigned char *bytes = group + row->place;
    if (f.super && f.codes == CODES_2_BY_16)
        return (affine_factors){out.scale * (float)(*bytes & 15), out.bias * (float)(*bytes >> 4)};
    if (is_biased(f.codes))
        return f.super ? (affine_factors){out.scale * (float)bytes[0], out.bias * (float)bytes[PANEL]} : out;
    if (f.super) out.scale *= (float)(*bytes - 128);
    return (affine_factors){out.scale, -code_centre(f.codes) * out.scale};
}

void code_row_read(const code_row *from, size_t first, size_t count, float *out) {
    const uint8_t *levels = code_kinds[from->format.codes].levels;
    const size_t block = size_min(from->format.group, UNIT), end = first + count;
    for (size_t col = first / UNIT * UNIT; col < end; col += UNIT) {
        uint8_t codes[UNIT];
        float values[UNIT];
        move_unit(from, col, false, codes);
        for (size_t i = 0; levels && i < UNIT; i++) codes[i] = levels[codes[i]];
        for (size_t start = 0; start < UNIT; start += block) {
            const affine_factors f = get_factors(from, col + start);
            for (size_t i = start; i < start + block; i++) values[i] = f.scale * (float)codes[i] + f.bias;
        }
        const size_t low = size_max(first, col), high = size_min(end, col + UNIT);
        memcpy(out + (low - first), values + (low - col), (high - low) * sizeof *out);
    }
}
