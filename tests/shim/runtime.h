// Runs a grid on one host thread: a block at a time, and each of its threads as a fiber.
//
// A fiber runs until it meets a barrier, a warp function or an atomic. Blocks, threads and lanes
// take their turns in scrambled but repeatable orders, so code that relies on an order, or on
// lockstep, gives wrong results here. A barrier that not everyone reaches is reported.

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

struct uint3 { unsigned x, y, z; };
static uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

typedef unsigned long long Bits;
constexpr unsigned MOST_THREADS = 1024;

struct Site {
    const char* file;
    int line;
};

// Where a warp's lanes, or a block's threads, wait for each other.
struct Meeting {
    unsigned arrived, round;
    Site site;
    Bits values[2][32];
};

static Meeting warps[MOST_THREADS / 32], whole_block;
static unsigned ready[MOST_THREADS], taken, queued, finished;
static void (*body)(const Bits*);
static const Bits* arguments;
static char* message;
// The basic blocks that each thread has run, where the compiler was asked to count them.
static int steps[MOST_THREADS], most_steps;
constexpr unsigned SCHEDULER = MOST_THREADS;
static void start();

#if defined(__x86_64__)
static void* contexts[MOST_THREADS + 1];

// swapcontext makes a system call for each switch, which would cost thirty times as much.
__attribute__((naked, noipa, no_sanitize("address", "undefined")))
static void swap_stacks(void**, void*) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
static inline void swap(unsigned from, unsigned to) { swap_stacks(&contexts[from], contexts[to]); }
static inline void prepare(unsigned thread, char* stack, unsigned long size) {
    void** top = (void**)(stack + size);
    top[-1] = nullptr;
    top[-2] = (void*)start;
    contexts[thread] = top - 8;
}
#else
static ucontext_t contexts[MOST_THREADS + 1];

static inline void swap(unsigned from, unsigned to) { swapcontext(&contexts[from], &contexts[to]); }
static inline void prepare(unsigned thread, char* stack, unsigned long size) {
    getcontext(&contexts[thread]);
    contexts[thread].uc_stack = {stack, 0, size};
    makecontext(&contexts[thread], start, 0);
}
#endif

static inline void make_ready(unsigned thread) { ready[queued++ % MOST_THREADS] = thread; }

// Gives the turn to the next thread that can run, or to the scheduler if none can.
static inline void pass() {
    unsigned from = threadIdx.x;
    if (taken == queued) return swap(from, SCHEDULER);
    threadIdx.x = ready[taken++ % MOST_THREADS];
    if (threadIdx.x != from) swap(from, threadIdx.x);
}

static inline void yield() {
    make_ready(threadIdx.x);
    pass();
}

static void describe(Site site, const char* fault) {
    __builtin_snprintf(message, 512, "%s:%d: %s (block %u)", site.file, site.line, fault, blockIdx.x);
}

static void fail(Site site, const char* fault) {
    describe(site, fault);
    swap(threadIdx.x, SCHEDULER);
}

__attribute__((no_sanitize("address"))) static void start() {
    steps[threadIdx.x] = 0;
    body(arguments);
    if (steps[threadIdx.x] > most_steps) most_steps = steps[threadIdx.x];
    ++finished;
    pass();
}

static inline void meet(Meeting& meeting, unsigned first, unsigned count, Site site) {
    if (meeting.arrived && meeting.site.line != site.line) fail(site, "threads wait at different lines");
    meeting.site = site;
    if (++meeting.arrived == count) {
        meeting.arrived = 0;
        unsigned scramble = ++meeting.round * 0x9E3779B9u >> 27;
        for (unsigned i = 0; i < count; ++i) make_ready(first + (i ^ scramble));
    }
    pass();
}

// Every lane's value. The two buffers alternate, since a fast lane may already be at the next call.
__attribute__((noinline)) static const Bits* exchange(unsigned mask, Bits value, Site site) {
    if (mask != 0xFFFFFFFFu) fail(site, "a warp function must name all 32 lanes");
    Meeting& warp = warps[threadIdx.x / 32];
    Bits* values = warp.values[warp.round & 1];
    values[threadIdx.x % 32] = value;
    meet(warp, threadIdx.x & ~31u, 32, site);
    return values;
}

__attribute__((noinline)) static void meet_block(Site site) { meet(whole_block, 0, blockDim.x, site); }

static void run_block(char* stacks, unsigned long stack_size, unsigned scramble) {
    taken = queued = finished = whole_block.arrived = 0;
    unsigned count = blockDim.x / 32;
    for (unsigned i = 0; i < blockDim.x; ++i) {
        unsigned warp = (scramble & 32 ? count - 1 - i / 32 : i / 32);
        warps[warp].arrived = 0;
        prepare(i, stacks + i * stack_size, stack_size);
        make_ready(warp * 32 + ((i ^ scramble) & 31));
    }
    threadIdx.x = ready[taken++];
    swap(SCHEDULER, threadIdx.x);
    if (*message || finished == blockDim.x) return;
    for (unsigned warp = 0; warp < count; ++warp) {
        if (warps[warp].arrived) return describe(warps[warp].site, "not all 32 lanes reach this call");
    }
    describe(whole_block.site, "not all threads of the block reach this barrier");
}

static void run_grid(void (*kernel)(const Bits*), const Bits* given, unsigned blocks, unsigned block,
                     char* stacks, unsigned long stack_size, char* fault) {
    body = kernel, arguments = given, message = fault, most_steps = 0;
    gridDim = {blocks, 1, 1}, blockDim = {block, 1, 1};
    for (Meeting& warp : warps) warp.round = 0;
    whole_block.round = 0;
    for (Bits turn = 0; turn < blocks && !*message; ++turn) {
        blockIdx.x = (turn + 1) * 2147483659ull % blocks;  // a prime above any count of blocks
        run_block(stacks, stack_size, (turn + 1) * 0x9E3779B97F4A7C15ull >> 58);
    }
}

template <class T> static inline Bits bits_of(T value) {
    Bits bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    return bits;
}

template <class T> static inline T value_of(Bits bits) {
    T value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

}  // namespace shim

#ifdef COUNT_STEPS
extern "C" __attribute__((no_sanitize_coverage)) void __sanitizer_cov_trace_pc() {
    ++shim::steps[threadIdx.x];
}
#endif
