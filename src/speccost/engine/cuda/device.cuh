// Everything that needs PTX. BFLOAT (0 or 1) picks the 16-bit type, which travels as its bits.

#if BFLOAT
#define HALF "bf16"
#else
#define HALF "f16"
#endif

__device__ inline float widen(unsigned short bits) {
#if BFLOAT
    return __uint_as_float(unsigned(bits) << 16);
#else
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#endif
}

__device__ inline unsigned narrow_pair(float low, float high) {
    unsigned bits;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// c += a * b on the tensor cores, with a 16 x 16 and b 16 x 8, each spread over the warp.
__device__ inline void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Sixteen bytes that will not be needed again.
__device__ inline void stream(unsigned (&to)[4], const void* from) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
}

// Starts a copy of 4, 8 or 16 bytes to shared memory. `to` holds nothing that can be used until it is awaited.
template <typename T>
__device__ inline void start_copy(T& to, const void* from) {
    const unsigned address = unsigned(__cvta_generic_to_shared(&to));
    if constexpr (sizeof(T) == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(sizeof(T)) : "memory");
}

// Makes one group of the copies that this thread has started since the last group, even if there are none.
__device__ inline void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's LATEST groups. Other threads see the copies only after a barrier.
template <int LATEST>
__device__ inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

__device__ inline void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// From Hopper on, a kernel is launched while the one before it still runs. Every kernel calls this before
// it touches anything but weights: it lets the next kernel start up, and waits for the results of the previous one.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
