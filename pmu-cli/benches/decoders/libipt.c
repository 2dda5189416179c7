// Times libipt on one trace: `libipt WORK TRACE SECTIONS`. It prints the seconds and the result.
// Each line of SECTIONS has an address, a length, an offset in a file, and the file.

#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int check(int status) {
    if (status < 0 && status != -pte_eos) {
        fprintf(stderr, "libipt: %s\n", pt_errstr(pt_errcode(status)));
        exit(1);
    }
    return status;
}

static uint64_t packets(const struct pt_config *config) {
    struct pt_packet_decoder *decoder = pt_pkt_alloc_decoder(config);
    struct pt_packet packet;
    uint64_t count = 0;
    check(pt_pkt_sync_forward(decoder));
    while (check(pt_pkt_next(decoder, &packet, sizeof packet)) >= 0) count++;
    return count;
}

// The number of instructions.
static uint64_t blocks(const struct pt_config *config, struct pt_image *image) {
    struct pt_block_decoder *decoder = pt_blk_alloc_decoder(config);
    uint64_t count = 0;
    check(pt_blk_set_image(decoder, image));
    for (int status = pt_blk_sync_forward(decoder); check(status) >= 0;) {
        struct pt_event event;
        struct pt_block block;
        if (status & pts_event_pending) {
            status = pt_blk_event(decoder, &event, sizeof event);
        } else {
            block.ninsn = 0;
            status = pt_blk_next(decoder, &block, sizeof block);
            count += block.ninsn;
        }
    }
    return count;
}

// The checksum of their addresses.
static uint64_t instructions(const struct pt_config *config, struct pt_image *image) {
    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(config);
    uint64_t sum = 0;
    check(pt_insn_set_image(decoder, image));
    for (int status = pt_insn_sync_forward(decoder); check(status) >= 0;) {
        struct pt_event event;
        struct pt_insn insn;
        if (status & pts_event_pending) {
            status = pt_insn_event(decoder, &event, sizeof event);
        } else if ((status = pt_insn_next(decoder, &insn, sizeof insn)) >= 0) {
            sum = (sum << 5 | sum >> 59) + insn.ip;
        }
    }
    return sum;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **arguments) {
    FILE *trace, *sections;
    if (count != 4 || !(trace = fopen(arguments[2], "rb")) || !(sections = fopen(arguments[3], "r")))
        return 2;
    fseek(trace, 0, SEEK_END);
    size_t size = ftell(trace);
    rewind(trace);
    struct pt_config config;
    pt_config_init(&config);
    config.begin = malloc(size);
    config.end = config.begin + fread(config.begin, 1, size, trace);

    // With this cache, libipt keeps its files mapped and its blocks decoded.
    struct pt_image_section_cache *cache = pt_iscache_alloc(NULL);
    check(pt_iscache_set_limit(cache, UINT64_MAX));
    struct pt_image *image = pt_image_alloc(NULL);
    uint64_t address, length, offset;
    char path[4096];
    while (fscanf(sections, "%" SCNu64 " %" SCNu64 " %" SCNu64 " %4095[^\n]", &address, &length,
                  &offset, path) == 4) {
        int section = check(pt_iscache_add_file(cache, path, offset, length, address));
        check(pt_image_add_cached(image, cache, section, NULL));
    }

    double start = now();
    uint64_t result = !strcmp(arguments[1], "packets")  ? packets(&config)
                      : !strcmp(arguments[1], "blocks") ? blocks(&config, image)
                                                        : instructions(&config, image);
    printf("%f %" PRIu64 "\n", now() - start, result);
    return 0;
}
