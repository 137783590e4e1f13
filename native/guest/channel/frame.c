#include "channel/frame.h"

#include <string.h>

#include "protocol.h"

static int hex_digit(uint8_t c) {
    if (c >= '0' && c <= '9')
        return c - '0';
    return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

static bool ends_in_greeting(const struct buffer *input, struct greeting *greeting) {
    if (input->size < GREETING_SIZE)
        return false;
    const uint8_t *text = buffer_data(input) + input->size - GREETING_SIZE;
    if (memcmp(text, GREETING_MARKER, MARKER_SIZE) != 0)
        return false;
    text += MARKER_SIZE;
    for (size_t i = 0; i < sizeof *greeting; i++) {
        int high = hex_digit(text[2 * i]), low = hex_digit(text[2 * i + 1]);
        if (high < 0 || low < 0)
            return false;
        ((uint8_t *)greeting)[i] = (uint8_t)(high << 4 | low);
    }
    greeting->id[sizeof greeting->id - 1] = '\0';
    return true;
}

static bool take_frame(struct frame_parser *parser, struct parsed *out) {
    struct frame_header *header = &out->header;
    if (parser->input.size < sizeof *header)
        return false;
    uint8_t *data = buffer_data(&parser->input);
    memcpy(header, data, sizeof *header);
    if (header->magic != FRAME_MAGIC || header->size > MAX_REQUEST)
        return parser->in_step = false;
    size_t total = sizeof *header + header->size + 1;
    if (parser->input.size < total)
        return false;
    if (data[total - 1] != FRAME_TRAILER)
        return parser->in_step = false;
    uint8_t *payload = data + sizeof *header;
    for (size_t i = 0; header->mask && i < header->size; i++)
        payload[i] ^= (uint8_t)(header->mask >> (i % 4 * 8));
    out->payload = (struct reader){.data = payload, .size = header->size};
    buffer_consume(&parser->input, total);
    return true;
}

enum parsed_kind frame_parse(struct frame_parser *parser, struct parsed *out) {
    struct buffer *input = &parser->input;
    /* Frames ahead of a greeting are dropped: they are sent again, or belong to a past epoch. */
    if (ends_in_greeting(input, &out->greeting)) {
        buffer_consume(input, input->size);
        parser->in_step = true;
        return PARSED_GREETING;
    }
    if (parser->in_step && take_frame(parser, out))
        return PARSED_FRAME;
    if (!parser->in_step && input->size > GREETING_SIZE)
        buffer_consume(input, input->size - GREETING_SIZE);
    return PARSED_NOTHING;
}
