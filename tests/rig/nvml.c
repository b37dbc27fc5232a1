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

#define READ(field, target) READ_OF(gpu, field, target)
#define READ_OF(gpu, field, target) { long long n = number(gpu, field); if (n < 0) return -n; target = n; }

#define SLICE 50 /* Card 50 + k is MIG instance k of card 0, if 0.mig is set. */

int nvmlInitWithFlags(void) { return -number(1, "init"); }
int nvmlDeviceGetMigMode(long gpu, unsigned *now, unsigned *next) { *now = *next = number(gpu, "mig"); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(long gpu, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long gpu, unsigned k, long *slice) { *slice = SLICE + k + 1; return number(*slice, "total") ? 0 : 6; }
int nvmlDeviceGetCount_v2(unsigned *count) { for (*count = 0; number(*count + 1, "total");) ++*count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return -number(*gpu, "access"); }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) { *gpu = atol(uuid + 4) + 1; return -number(*gpu, "error"); }
int nvmlDeviceGetUUID(long gpu, char *uuid) { sprintf(uuid, "%s-%032ld", gpu > SLICE ? "MIG" : "GPU", gpu - 1); return 0; }
int nvmlDeviceGetName(long gpu, char *name, unsigned size) { return !text(gpu, "model", name, size); }
int nvmlDeviceGetMemoryInfo(long gpu, u64 *memory) { READ("total", memory[0]) READ("used", memory[2]) return 0; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *load) { READ("load", *load) return 0; }
int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *degrees) { READ("temperature", *degrees) return 0; }
int nvmlDeviceGetTotalEccErrors(long gpu, int type, int counter, u64 *count) { READ("ecc", *count) return 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, void *processes) {
    READ("processes", *count)
    if (*count && processes) *(unsigned *)processes = number(gpu, "pid") ?: 4242; /* The first one's id. */
    return *count && !processes ? 7 : 0; /* "Insufficient size" asks for a buffer. */
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(long gpu, unsigned *count, void *processes) {
    READ("drawing", *count)
    if (*count && processes) *(unsigned *)processes = 4242;
    return *count && !processes ? 7 : 0;
}
int nvmlSystemGetCudaDriverVersion(int *version) { READ_OF(1, "cuda", *version) return 0; }
int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) { int both; READ("capability", both) *major = both / 10; *minor = both % 10; return 0; }

/* The same file stands in for libcuda.so.1. As CUDA does, it numbers only the cards that can be
 * reached, and N.context is the error that making a context on card N gives. */
static long chosen(void) {
    const char *name = getenv("CUDA_VISIBLE_DEVICES");
    if (name[3] == '-') return atol(name + 4) + 1;
    long left = atol(name), gpu = 1;
    for (; number(gpu, "total"); gpu++)
        if (!number(gpu, "access") && !number(gpu, "unnumbered") && !left--) return gpu;
    return 0;
}
int cuInit(unsigned flags) { return chosen() ? 0 : 100; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) { long n = chosen() - 1; memset(uuid, 0, 16); uuid[15] = n / 10 * 16 + n % 10; return 0; }
int cuCtxCreate_v2(void **context, unsigned flags, int device) { return number(chosen(), "context"); }
int cuMemAlloc_v2(void **memory, size_t size) { *memory = malloc(size); return 0; }
int cuMemsetD8_v2(void *memory, unsigned char value, size_t size) { memset(memory, value, size - number(chosen(), "flips")); return 0; }
int cuMemcpyDtoH_v2(void *copy, void *memory, size_t size) { memcpy(copy, memory, size); return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuGetErrorName(int code, const char **name) { *name = code == 214 ? "CUDA_ERROR_ECC_UNCORRECTABLE" : "CUDA_ERROR_UNKNOWN"; return 0; }
