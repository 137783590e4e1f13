/*
 * Feeds the agent's frame parser with the pieces on standard input, each after its 32-bit length,
 * and prints what comes out. An empty piece starts a new parser.
 */
#include <stdio.h>

#include "channel/frame.h"

static void print(enum parsed_kind kind, struct parsed *parsed) {
    if (kind == PARSED_GREETING) {
        printf("greeting %s,", parsed->greeting.id);
        return;
    }
    uint32_t sum = 0;
    for (size_t i = 0; i < parsed->payload.size; i++)
        sum = sum * 31 + parsed->payload.data[i];
    printf("frame %u %u,", parsed->header.sequence, sum);
    /* The field readers get the same bytes, whatever they are. */
    while (!parsed->payload.failed)
        if (get_u32(&parsed->payload) % 2 && *get_text(&parsed->payload))
            get_u64(&parsed->payload);
}

int main(void) {
    struct frame_parser parser = {0};
    for (uint32_t size; fread(&size, sizeof size, 1, stdin) == 1;) {
        if (!size) {
            buffer_free(&parser.input);
            parser = (struct frame_parser){0};
            putchar('\n');
            continue;
        }
        parser.input.size += fread(buffer_reserve(&parser.input, size), 1, size, stdin);
        struct parsed parsed;
        for (enum parsed_kind kind; (kind = frame_parse(&parser, &parsed));)
            print(kind, &parsed);
    }
    return 0;
}
