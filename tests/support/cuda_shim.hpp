// Just enough of CUDA to run the kernels on a CPU. It stands in for device.cuh.
// A block's threads are fibers. Each warp runs as far as the next barrier of its block before another warp moves,
// so a missing barrier shows. Blocks, warps and lanes go first to last, or last to first after set_reversed(1).
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
using std::max;
using std::min;

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
static State states[1024];
static unsigned shuffles;  // that the running warp has finished
static bool reversed;
struct Copy { void* to; char bytes[16]; unsigned size, group; };
static std::vector<Copy> copies[1024];  // that each thread has not yet awaited
static unsigned groups[1024];
typedef void* Fiber[5];
static Fiber scheduler, fibers[1024];
static char stacks[1024][32768 + 320];
static bool started[1024];
static std::function<void()> body;

// swapcontext makes a system call, which is a hundred times slower than this.
[[gnu::noipa]] static void resume(Fiber to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] static void give_way(Fiber from, Fiber to) {
    if (!__builtin_setjmp(from)) resume(to);
}

static void stop(State state) {
    states[threadIdx.x] = state;
    give_way(fibers[threadIdx.x], scheduler);
}

static void work() {
    for (;; stop(DONE)) body();
}

[[gnu::noipa]] static void run_fiber(unsigned i) {
    if (std::exchange(started[i], true)) return give_way(scheduler, fibers[i]);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[i], 0, sizeof stacks[i]};
    makecontext(&start, work, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Shows a value to the warp, and gives every lane's. Two buffers spare a second stop.
template <typename T>
const T* share(T value) {
    static T values[2][32];
    T* all = values[shuffles % 2];
    all[threadIdx.x % 32] = value;
    stop(AT_SHUFFLE);
    return all;
}

static unsigned nth(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

// Runs a warp to the next barrier or to its end. It fails if only some of the lanes come to a shuffle.
static bool run_warp(unsigned warp) {
    State* lanes = states + 32 * warp;
    for (;; shuffles++) {
        for (unsigned i = 0; i < 32; i++)
            if (states[threadIdx.x = 32 * warp + nth(i, 32)] != DONE) run_fiber(threadIdx.x);
        const int waiting = std::count(lanes, lanes + 32, AT_SHUFFLE);
        if (waiting < 32) return !waiting;
    }
}

// It also fails if the block does not end, as when a race has left its warps at odds over a loop.
static bool run_block() {
    constexpr int MOST_BARRIERS = 4000;
    std::fill_n(states, blockDim.x, READY);
    for (unsigned i = 0; i < blockDim.x; i++) copies[i].clear();
    bool is_sound = true;
    for (int barriers = 0; is_sound && barriers < MOST_BARRIERS; barriers++) {
        for (unsigned i = 0, warps = blockDim.x / 32; is_sound && i < warps; i++) is_sound = run_warp(nth(i, warps));
        if (is_sound && !std::count(states, states + blockDim.x, AT_BARRIER)) return true;
    }
    std::fill_n(started, blockDim.x, false);
    return false;
}

template <typename... Args, size_t... I>
void call(void (*kernel)(Args...), void** values, std::index_sequence<I...>) {
    kernel(*static_cast<Args*>(values[I])...);
}

template <typename... Args>
bool launch(void (*kernel)(Args...), unsigned x, unsigned y, unsigned threads, void** values, size_t count) {
    if (count != sizeof...(Args) || threads % 32 || threads > 1024) return false;
    gridDim = {x, y}, blockDim = {threads, 1};
    body = [=] { call(kernel, values, std::index_sequence_for<Args...>()); };
    for (unsigned i = 0; i < x * y; i++) {
        blockIdx = {nth(i, x * y) % x, nth(i, x * y) / x};
        if (!run_block()) return false;
    }
    return true;
}
}

extern "C" void set_reversed(int reversed) { shim::reversed = reversed; }

#define EXPORT(kernel) \
    extern "C" int launch_##kernel(unsigned x, unsigned y, unsigned threads, void** values, int count) { \
        return shim::launch(kernel, x, y, threads, values, count); \
    }

static void await_inputs() {}
static void prefetch(const void*) {}

// A copy spoils its destination at once, and arrives only when it is awaited.
template <typename T>
void start_copy(T& to, const void* from) {
    std::memset(&to, 0xff, sizeof to);
    const T value = *static_cast<const T*>(from);
    shim::Copy copy = {&to, {}, sizeof to, shim::groups[threadIdx.x]};
    std::memcpy(copy.bytes, &value, sizeof to);
    shim::copies[threadIdx.x].push_back(copy);
}
static void close_copies() { shim::groups[threadIdx.x]++; }
template <int LATEST>
void await_copies() {
    auto& own = shim::copies[threadIdx.x];
    auto next = own.begin();
    for (; next != own.end() && next->group + LATEST < shim::groups[threadIdx.x]; next++)
        std::memcpy(next->to, next->bytes, next->size);
    own.erase(own.begin(), next);
}

static void __threadfence() {}
static void __syncthreads() { shim::stop(shim::AT_BARRIER); }
template <typename T>
T atomicAdd(T* to, T more) { return std::exchange(*to, *to + more); }
static void stream(unsigned (&to)[4], const void* from) {
    struct alignas(16) Words { unsigned at[4]; };
    const Words all = *static_cast<const Words*>(from);
    std::copy_n(all.at, 4, to);
}
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) { return shim::share(value)[threadIdx.x % 32 ^ mask]; }

static unsigned __byte_perm(unsigned a, unsigned b, unsigned pick) {
    const unsigned long long bytes = (unsigned long long)b << 32 | a;
    unsigned out = 0;
    for (int i = 0; i < 4; i++) out |= (bytes >> 8 * (pick >> 4 * i & 7) & 255) << 8 * i;
    return out;
}

static float widen(unsigned short bits) {
    return BFLOAT ? __builtin_bit_cast(float, unsigned(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

static unsigned narrow_pair(float low, float high) {
    auto bits = [](float x) -> unsigned {
        const unsigned wide = __float_as_uint(x);
        return BFLOAT ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : __builtin_bit_cast(unsigned short, _Float16(x));
    };
    return bits(low) | bits(high) << 16;
}

// The m16n8k16 fragment layout of the PTX manual. Most of the shim's time goes here, so the sums use vectors.
[[gnu::no_sanitize("alignment", "kernel-address"), gnu::noinline]]
static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    typedef float Four __attribute__((vector_size(16)));
    static const std::vector<float> table = [] {
        std::vector<float> all(65536);
        for (unsigned bits = 0; bits < all.size(); bits++) all[bits] = widen(bits);
        return all;
    }();
    static struct { Four rows[16][4], columns[8][4]; } buffers[2];
    auto& [rows, columns] = buffers[shim::shuffles % 2];
    const float* wide = table.data();
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    // A lane has depths 2t, 2t + 1, 2t + 8 and 2t + 9 of rows g and g + 8, and of column g.
    rows[g][t] = Four{wide[a[0] & 0xffff], wide[a[0] >> 16], wide[a[2] & 0xffff], wide[a[2] >> 16]};
    rows[g + 8][t] = Four{wide[a[1] & 0xffff], wide[a[1] >> 16], wide[a[3] & 0xffff], wide[a[3] >> 16]};
    columns[g][t] = Four{wide[b0 & 0xffff], wide[b0 >> 16], wide[b1 & 0xffff], wide[b1 >> 16]};
    shim::stop(shim::AT_SHUFFLE);
    for (int i = 0; i < 4; i++) {
        const Four *row = rows[g + 8 * (i / 2)], *column = columns[2 * t + i % 2];
        const Four sums = row[0] * column[0] + row[1] * column[1] + row[2] * column[2] + row[3] * column[3];
        c[i] += sums[0] + sums[1] + sums[2] + sums[3];
    }
}
