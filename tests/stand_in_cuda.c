/* A stand-in for the CUDA runtime, the driver and NVML. See stand_in_cuda.py. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef enum { cudaSuccess, notInitialized = 3, insufficientDriver = 35, noDevice = 100 } cudaError_t;
typedef void *cudaStream_t;
enum { CUDA_13 = 13000 };

/* The start of CUDA 13's cudaDeviceProp, which is 1,008 bytes long. */
struct cudaDeviceProp {
    char name[256], uuid[16], luid[16];
    size_t totalGlobalMem;
    char limits[64];
    int major, minor;
    char rest[640];
};

static int has_context;

static int setting(const char *name) { return atoi(getenv(name)); }

/* The index among all GPUs of the n-th visible one, or -1. A name ends in its GPU's index. */
static int visible_gpu(int n) {
    const char *names = getenv("CUDA_VISIBLE_DEVICES");
    if (!names) return n < (int)strlen(getenv("STAND_IN_MAJORS")) ? n : -1;
    for (; *names; names++)
        if ((names[1] == ',' || !names[1]) && n-- == 0) return *names - '0';
    return -1;
}

static cudaError_t start_driver(void) {
    static pid_t started_in;
    if (setting("STAND_IN_DRIVER") < CUDA_13) return insufficientDriver;
    if (visible_gpu(0) < 0) return noDevice;
    if (!started_in) started_in = getpid();
    return started_in == getpid() ? cudaSuccess : notInitialized;
}

static cudaError_t open_context(const char *function) {
    cudaError_t error = start_driver();
    if (error == cudaSuccess) {
        has_context = 1;
        FILE *log = fopen(getenv("STAND_IN_CONTEXTS"), "a");
        fprintf(log, "%d %s\n", getpid(), function);
        fclose(log);
    }
    return error;
}

/* Calls that need no context. */

cudaError_t cudaGetLastError(void) { return cudaSuccess; }
cudaError_t cudaPeekAtLastError(void) { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int *version) {
    *version = setting("STAND_IN_DRIVER");
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    cudaError_t error = start_driver();
    for (*count = 0; error == cudaSuccess && visible_gpu(*count) >= 0;) ++*count;
    return error;
}

cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    return start_driver();
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    int index = visible_gpu(device);
    *properties = (struct cudaDeviceProp){.totalGlobalMem = 80UL << 30};
    properties->major = getenv("STAND_IN_MAJORS")[index] - '0';
    properties->uuid[15] = index;
    strcpy(properties->name, getenv("STAND_IN_NAME"));
    return start_driver();
}

/* Calls that open a context, after which nvidia-smi would list the process. */

#define OPENS(name, parameters, effect) \
    cudaError_t name parameters { effect; return open_context(#name); }

OPENS(cudaSetDevice, (int device), )
OPENS(cudaDeviceSynchronize, (void), )
OPENS(cudaDeviceGetStreamPriorityRange, (int *low, int *high), (*low = 0, *high = -1))
OPENS(cudaStreamCreateWithPriority, (cudaStream_t *s, unsigned flags, int priority), *s = malloc(1))
OPENS(cudaStreamIsCapturing, (cudaStream_t s, int *status), *status = 0)
OPENS(cudaStreamSynchronize, (cudaStream_t s), )
OPENS(cudaMalloc, (void **memory, size_t bytes), *memory = malloc(bytes))
OPENS(cudaHostAlloc, (void **memory, size_t bytes, unsigned flags), *memory = malloc(bytes))
OPENS(cudaMemGetInfo, (size_t *left, size_t *total), *left = *total = 80UL << 30)
OPENS(cudaMemcpyAsync, (void *to, const void *from, size_t n, int kind), )
OPENS(cudaLaunchKernel, (const void *function), )

/* What torch asks of the driver and of NVML, which count GPUs whatever their state. */

int cuInit(unsigned flags) { return 0; }
int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0, *active = has_context;
    return 0;
}

int nvmlDeviceGetCount_v2(int *count) {
    *count = strlen(getenv("STAND_IN_MAJORS"));
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(int index, long *handle) {
    *handle = index + 1;
    return 0;
}

int nvmlDeviceGetUUID(long handle, char *text, int size) {
    snprintf(text, size, "GPU-00000000-0000-0000-0000-%012ld", handle - 1);
    return 0;
}
