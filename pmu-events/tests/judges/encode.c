/* For each line of input, prints libpfm4's event select and extra register, or "-". */
#include <inttypes.h>
#include <perfmon/pfmlib.h>
#include <stdio.h>
#include <string.h>

int main(void) {
    char name[512];
    if (pfm_initialize() != PFM_SUCCESS)
        return 1;
    while (fgets(name, sizeof name, stdin)) {
        uint64_t codes[8] = {0};
        pfm_pmu_encode_arg_t arg = {.codes = codes, .count = 8, .size = sizeof arg};
        name[strcspn(name, "\n")] = 0;
        if (pfm_get_os_event_encoding(name, PFM_PLM0 | PFM_PLM3, PFM_OS_NONE, &arg) == PFM_SUCCESS)
            printf("%" PRIx64 " %" PRIx64 "\n", codes[0], arg.count > 1 ? codes[1] : 0);
        else
            puts("-");
    }
    return 0;
}
