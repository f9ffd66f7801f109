// Runs a grid block by block, with a block's threads as fibres.
//
// A thread runs until it must wait, a warp until it reaches a barrier, and the order keeps changing. So a
// kernel that lacks a barrier reads what is not yet written.

#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

struct dim3 {
    unsigned x, y, z;
};

static dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// The linker marks the ends of the section that `__shared__` names, if there is one.
extern char __start_block_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_block_shared[] __attribute__((weak, visibility("hidden")));

namespace emulator {

typedef unsigned long long Bits;
enum State { RUNNABLE, AT_WARP, AT_BARRIER, ENDED };

// swapcontext makes a system call each time, so it only gives a fibre its stack, and _longjmp switches.
struct Fibre {
    jmp_buf start, paused;
    bool has_stack, has_started;
    State state;
    dim3 index;
    unsigned waits_for;  // a mask of lanes, or a barrier's line
    unsigned partners;   // the lanes that took part in its last exchange
    Bits offered;
};

static Fibre fibres[1024], *current;
static char stacks[1024][64 << 10];
static Bits exchanged[1024];
static int barrier_votes;
static jmp_buf scheduler, launcher;
static void (*kernel)(void**);
static void** arguments;
static char fault[200];

[[noreturn]] static void fail(const char* what) {
    snprintf(fault, sizeof fault, "%s in block (%u, %u, %u), thread %u", what, blockIdx.x, blockIdx.y, blockIdx.z,
             threadIdx.x);
    _longjmp(launcher, 1);
}

static void on_signal(int number) {
    fail(number == SIGSEGV  ? "an illegal address"
         : number == SIGFPE ? "a division by zero"
                            : "a misaligned address, or an index past an array's end,");
}

static void enter() {
    if (_setjmp(current->start)) {
        kernel(arguments);
        current->state = ENDED;
    }
    _longjmp(scheduler, 1);
}

static void give_stack(int thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = sizeof stacks[thread];
    makecontext(&context, enter, 0);
    current = fibres + thread;
    current->has_stack = true;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(Fibre& fibre) {
    const bool has_started = fibre.has_started;
    current = &fibre;
    threadIdx = fibre.index;
    fibre.has_started = true;
    if (!_setjmp(scheduler)) _longjmp(has_started ? fibre.paused : fibre.start, 1);
}

static void wait(State state, unsigned waits_for, Bits offered) {
    current->state = state;
    current->waits_for = waits_for;
    current->offered = offered;
    if (!_setjmp(current->paused)) _longjmp(scheduler, 1);
}

// Lets the lanes that `lane` waits for go on, if each has arrived or ended.
static bool release_lanes(int first, int lanes, int lane) {
    const unsigned mask = fibres[first + lane].waits_for;
    unsigned partners = 0;
    for (int other = 0; other < lanes; ++other) {
        const Fibre& fibre = fibres[first + other];
        if (!(mask >> other & 1) || fibre.state == ENDED) continue;
        if (fibre.state != AT_WARP || fibre.waits_for != mask) return false;
        partners |= 1u << other;
    }
    for (int other = 0; other < lanes; ++other) {
        if (!(partners >> other & 1)) continue;
        Fibre& fibre = fibres[first + other];
        exchanged[first + other] = fibre.offered;
        fibre.partners = partners;
        fibre.state = RUNNABLE;
    }
    return true;
}

static void run_warp(int first, int lanes, bool backwards) {
    for (bool released = true; released;) {
        for (int step = 0; step < lanes; ++step) {
            Fibre& fibre = fibres[first + (backwards ? lanes - 1 - step : step)];
            if (fibre.state == RUNNABLE) resume(fibre);
        }
        bool is_stuck = released = false;
        for (int lane = 0; lane < lanes; ++lane) {
            if (fibres[first + lane].state == AT_WARP) (release_lanes(first, lanes, lane) ? released : is_stuck) = true;
        }
        if (is_stuck && !released) fail("a warp that waits for a lane that never comes");
    }
}

static bool release_barrier(int threads) {
    unsigned line = barrier_votes = 0;
    for (Fibre* fibre = fibres; fibre < fibres + threads; ++fibre) {
        if (fibre->state == ENDED) continue;
        if (line && fibre->waits_for != line) fail("threads at different barriers");
        line = fibre->waits_for;
        barrier_votes += fibre->offered;
        fibre->state = RUNNABLE;
    }
    return line;
}

static void run_block(int threads, bool backwards) {
    if (__start_block_shared) memset(__start_block_shared, JUNK, __stop_block_shared - __start_block_shared);
    for (unsigned thread = 0; thread < threads; ++thread) {
        Fibre& fibre = fibres[thread];
        if (!fibre.has_stack) give_stack(thread);
        fibre.has_started = false;
        fibre.state = RUNNABLE;
        fibre.index = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
    }
    const int warps = (threads + warpSize - 1) / warpSize;
    do {
        for (int step = 0; step < warps; ++step) {
            const int first = (backwards ? warps - 1 - step : step) * warpSize;
            run_warp(first, threads - first < warpSize ? threads - first : warpSize, backwards);
        }
        backwards = !backwards;
    } while (release_barrier(threads));
}

// Null, or what went wrong.
static const char* launch(void (*entry)(void**), const dim3* sizes, void** values) {
    kernel = entry, arguments = values, gridDim = sizes[0], blockDim = sizes[1];
    const int signals[] = {SIGSEGV, SIGFPE, SIGILL, SIGTRAP};
    struct sigaction ours = {}, before[4];
    ours.sa_handler = on_signal;
    ours.sa_flags = SA_NODEFER;
    for (int at = 0; at < 4; ++at) sigaction(signals[at], &ours, before + at);
    *fault = 0;
    if (!_setjmp(launcher)) {
        for (unsigned block = gridDim.x * gridDim.y * gridDim.z; block--;) {
            blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
            run_block(blockDim.x * blockDim.y * blockDim.z, block % 2);
        }
    }
    for (int at = 0; at < 4; ++at) sigaction(signals[at], before + at, nullptr);
    return *fault ? fault : nullptr;
}

static int own_lane() { return (current - fibres) % warpSize; }

// Waits for the lanes of `mask`, and gives what each lane of the warp offered.
static const Bits* exchange(unsigned mask, Bits offered) {
    if (!(mask >> own_lane() & 1)) fail("a lane that is not in its own mask");
    wait(AT_WARP, mask, offered);
    return exchanged + (current - fibres) - own_lane();
}

}  // namespace emulator
