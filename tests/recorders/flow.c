/* Decodes a trace with libipt.
 *
 *     flow TRACE SIGNATURE MTC_FREQ CRYSTAL TSC RATIO [CODE ADDRESS]...
 *
 * Prints "i ADDRESS TIME" for an instruction, "w VALUE 0" for a PTWRITE, "o 0 0" for an overflow,
 * "s 0 0" for a TraceStop, and "e OFFSET CODE" for an error, all in hexadecimal. */
#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static uint8_t trace[1 << 24];

static uint64_t number(const char *text) { return strtoull(text, NULL, 0); }

static int follow(struct pt_insn_decoder *decoder, int status) {
    while (status >= 0) {
        if (status & pts_event_pending) {
            struct pt_event event;
            if ((status = pt_insn_event(decoder, &event, sizeof event)) < 0) break;
            if (event.type == ptev_ptwrite) printf("w %" PRIx64 " 0\n", event.variant.ptwrite.payload);
            if (event.type == ptev_overflow) puts("o 0 0");
            if (event.type == ptev_stop) puts("s 0 0");
            continue;
        }
        struct pt_insn instruction = {0};
        uint64_t time = 0;
        status = pt_insn_next(decoder, &instruction, sizeof instruction);
        pt_insn_time(decoder, &time, NULL, NULL);
        if (instruction.iclass != ptic_error) printf("i %" PRIx64 " %" PRIx64 "\n", instruction.ip, time);
    }
    return status;
}

int main(int count, char **arguments) {
    struct pt_config config;
    FILE *file = count >= 7 ? fopen(arguments[1], "rb") : NULL;
    if (!file) return 1;
    pt_config_init(&config);
    config.begin = trace;
    config.end = trace + fread(trace, 1, sizeof trace, file);
    uint64_t signature = number(arguments[2]);
    if (signature) {
        config.cpu = (struct pt_cpu){pcv_intel, 6, (signature >> 4 & 0xF) | (signature >> 12 & 0xF0), signature & 0xF};
        pt_cpu_errata(&config.errata, &config.cpu);
    }
    config.mtc_freq = number(arguments[3]);
    config.cpuid_0x15_eax = number(arguments[4]);
    config.cpuid_0x15_ebx = number(arguments[5]);
    config.nom_freq = number(arguments[6]);

    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(&config);
    if (!decoder) return 1;
    for (int at = 7; at + 1 < count; at += 2)
        if (pt_image_add_file(pt_insn_get_image(decoder), arguments[at], 0, UINT64_MAX, NULL, number(arguments[at + 1])) < 0)
            return 1;
    for (int status; (status = follow(decoder, pt_insn_sync_forward(decoder))) != -pte_eos;) {
        uint64_t offset = 0;
        pt_insn_get_offset(decoder, &offset);
        printf("e %" PRIx64 " %x\n", offset, -status);
    }
    return 0;
}
