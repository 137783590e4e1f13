/*
 * Cuts the host's bytes into frames and greetings. It makes no system call, so it can be fuzzed
 * alone. One thread uses a parser.
 *
 * A capture can cut the input anywhere, and a greeting then follows without warning. Three rules
 * make that safe with no scan of the data:
 *  - the host sends nothing after a greeting until it is answered, so one is always the last input;
 *  - a greeting is ASCII and a frame's last byte is not, so a greeting never completes a frame;
 *  - the host masks any frame that would contain the greeting's marker.
 */
#pragma once

#include "base/buffer.h"

enum { FRAME_MAGIC = 0xAE, FRAME_TRAILER = 0xFE };

struct frame_header {
    uint8_t magic, type, lane, reserved;
    uint32_t size, stream;
    uint32_t sequence; /* How many frames this side sent before, in this epoch. */
    uint32_t ack;      /* How many it has received. */
    uint32_t mask;     /* XORed over the payload. */
};

/* Follows the marker, in hex. */
struct greeting {
    uint32_t version;
    uint32_t received;
    uint64_t epoch;
    uint64_t time_ns;
    uint8_t nonce[16];
    uint8_t seed[32];
    char id[64];
};

#define GREETING_MARKER "\026\026agentenv:hello"
enum {
    MARKER_SIZE = sizeof GREETING_MARKER - 1,
    GREETING_SIZE = MARKER_SIZE + 2 * sizeof(struct greeting),
};

/* Zeroed, it waits for a greeting. Append what arrives to `input`. */
struct frame_parser {
    struct buffer input;
    bool in_step;
};

enum parsed_kind { PARSED_NOTHING, PARSED_FRAME, PARSED_GREETING };

struct parsed {
    struct frame_header header;
    struct reader payload; /* Valid until `input` is added to. */
    struct greeting greeting;
};

/* Call until it gives PARSED_NOTHING. After a bad frame it gives no frame before a greeting. */
enum parsed_kind frame_parse(struct frame_parser *parser, struct parsed *out);
