/* Stands in for libnvidia-ml.so.1. Each value is a file in $NVML_STAND_IN, such as 0.used.
 * A negative number is an NVML error code, and a file named N.hang makes GPU N's calls block. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;

static int text(long gpu, const char *field, char *out, int size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld.%s", getenv("NVML_STAND_IN"), gpu - 1, field);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    return 1;
}

static long long number(long gpu, const char *field) {
    char value[32];
    while (text(gpu, "hang", value, sizeof value)) usleep(20000);
    return text(gpu, field, value, sizeof value) ? atoll(value) : 0;
}

#define READ(field, target) { long long n = number(gpu, field); if (n < 0) return -n; target = n; }

#define SLICE 50 /* Card 50 + k is MIG instance k of card 0, if 0.mig is set. */

int nvmlInitWithFlags(void) { return -number(1, "init"); }
int nvmlDeviceGetMigMode(long gpu, unsigned *now, unsigned *next) { *now = *next = number(gpu, "mig"); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(long gpu, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long gpu, unsigned k, long *slice) { *slice = SLICE + k + 1; return number(*slice, "total") ? 0 : 6; }
int nvmlDeviceGetCount_v2(unsigned *count) { for (*count = 0; number(*count + 1, "total");) ++*count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return -number(*gpu, "access"); }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) { *gpu = atol(uuid + 4) + 1; return -number(*gpu, "error"); }
int nvmlDeviceGetUUID(long gpu, char *uuid) { sprintf(uuid, "%s-%ld", gpu > SLICE ? "MIG" : "GPU", gpu - 1); return 0; }
int nvmlDeviceGetName(long gpu, char *name, unsigned size) { return !text(gpu, "model", name, size); }
int nvmlDeviceGetMemoryInfo(long gpu, u64 *memory) { READ("total", memory[0]) READ("used", memory[2]) return 0; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *load) { READ("load", *load) return 0; }
int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *degrees) { READ("temperature", *degrees) return 0; }
int nvmlDeviceGetTotalEccErrors(long gpu, int type, int counter, u64 *count) { READ("ecc", *count) return 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, void *processes) {
    READ("processes", *count)
    if (*count && processes) *(unsigned *)processes = 4242; /* The first one's id. */
    return *count && !processes ? 7 : 0; /* "Insufficient size" asks for a buffer. */
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(long gpu, unsigned *count, void *processes) {
    READ("drawing", *count)
    if (*count && processes) *(unsigned *)processes = 4242;
    return *count && !processes ? 7 : 0;
}
