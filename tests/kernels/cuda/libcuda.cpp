// A driver library with one GPU that does nothing, and prints what it is asked to launch and pin.
#include <cstdint>
#include <cstdio>
#include <cstring>

struct Launch {
    unsigned grid[3], block[3], shared;
    void* stream;
};

static char primary;
static thread_local void* context;
static int succeed() { return 0; }
static int one(int* out) { return *out = 1, 0; }
static int zero(int* out) { return *out = 0, 0; }
static int version(int* out) { return *out = 13000, 0; }
static int handle(void** out) { return *out = &primary, 0; }
static int set_context(void* given) { return context = given, 0; }
static int get_context(void** out) { return *out = context, 0; }
static int text(int, const char** out) { return *out = "error", 0; }

static int load(void** out, const char* code) { return memcmp(code, "\177ELF", 4) ? 200 : handle(out); }
static int find(void** out, void*, const char* name) { return *out = strdup(name), 0; }

static int launch(const Launch* how, const char* name, uint64_t** arguments) {
    if (!context) return 201;
    printf("%s %u %u %lu", name, how->grid[0], how->block[0], (uintptr_t)how->stream);
    for (int i = 0; i < 3; ++i) printf(" %lu", *arguments[i]);
    return puts(""), 0;
}

static int occupancy(int* out, void*, int block, size_t) { return context ? (*out = 768 / block, 0) : 201; }

static int pin(void*, size_t size, unsigned flags) {
    return size > 1 << 20 ? 2 : (printf("pin %u\n", flags), 0);
}
static int mapped(uint64_t* out) { return *out = 4096, 0; }
static int unpin() { return puts("unpin"), 0; }

extern "C" int cuGetProcAddress_v2(const char* name, void** out, int, uint64_t, int* found) {
    const struct { const char* name; void* function; } known[] = {
        {"cuDriverGetVersion", (void*)version}, {"cuDeviceGetCount", (void*)one},
        {"cuDeviceGet", (void*)zero}, {"cuCtxGetDevice", (void*)zero},
        {"cuDevicePrimaryCtxRetain", (void*)handle}, {"cuCtxSetCurrent", (void*)set_context},
        {"cuCtxGetCurrent", (void*)get_context}, {"cuGetErrorName", (void*)text},
        {"cuGetErrorString", (void*)text}, {"cuLibraryLoadData", (void*)load},
        {"cuLibraryGetKernel", (void*)find}, {"cuLaunchKernelEx", (void*)launch},
        {"cuMemHostRegister", (void*)pin}, {"cuMemHostGetDevicePointer", (void*)mapped},
        {"cuMemHostUnregister", (void*)unpin},
        {"cuOccupancyMaxActiveBlocksPerMultiprocessor", (void*)occupancy},
    };
    *out = (void*)succeed;
    for (auto& each : known) {
        if (!strcmp(name, each.name)) *out = each.function;
    }
    if (found) *found = 0;
    return 0;
}
