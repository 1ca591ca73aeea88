// The ops that treat each row by itself. speccost.engine.ops.Ops says what each computes.

typedef unsigned short half_t;
constexpr unsigned WARP = 0xffffffffu;
constexpr float LOWEST = -3.4e38f;

// One vector load or store.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
    T at[N];
};

template <int N, typename T>
__device__ inline Pack<T, N> load(const T* from) {
    return *reinterpret_cast<const Pack<T, N>*>(from);
}

__device__ inline const unsigned* words(const half_t* at) { return reinterpret_cast<const unsigned*>(at); }

__device__ inline void store4(half_t* to, const float (&x)[4]) {
    *reinterpret_cast<Pack<unsigned, 2>*>(to) = {{narrow_pair(x[0], x[1]), narrow_pair(x[2], x[3])}};
}

__device__ inline half_t narrow(float x) { return half_t(narrow_pair(x, 0.f)); }

struct Add {
    __device__ float operator()(float a, float b) const { return a + b; }
};
struct Larger {
    template <typename T>
    __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

// Combines each run of LANES lanes, and gives all of them the result.
template <int LANES, typename T, typename Op>
__device__ inline T across_lanes(T x, Op op) {
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) x = op(x, __shfl_xor_sync(WARP, x, step));
    return x;
}

// Zero must be neutral for the op. Two calls need a barrier between them.
template <typename T, typename Op>
__device__ inline T across_block(T x, Op op) {
    __shared__ T warps[32];
    const unsigned lane = threadIdx.x % 32;
    x = across_lanes<32>(x, op);
    if (lane == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    return across_lanes<32>(lane < blockDim.x / 32 ? warps[lane] : T(0), op);
}

__device__ inline int position_of(int row, const int* lengths, int offset, int rows) {
    return lengths[row / rows] + offset + row % rows;
}

// SplitMix64.
__device__ inline unsigned long long hash(int seed, long long index) {
    unsigned long long bits = (((unsigned long long)seed << 32) + index + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

// Normal values: a hash of the index, then Box-Muller.
extern "C" __global__ void fill_normal(half_t* out, int rows, int columns, float scale, int seed) {
    await_inputs();
    const long long pairs = (long long)rows * columns / 2;
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < pairs; i += gridDim.x * blockDim.x) {
        const unsigned long long bits = hash(seed, i);
        const float radius = scale * sqrtf(-2.f * logf(float((bits >> 40) + 1) / 16777216.f));
        const float angle = float(bits & 0xffffff) * (6.2831853f / 16777216.f);
        reinterpret_cast<unsigned*>(out)[i] = narrow_pair(radius * cosf(angle), radius * sinf(angle));
    }
}

// A block a row.
extern "C" __global__ void embed(const half_t* table, int vocab, int hidden, float scale, const int* tokens,
                                 int capacity, const int* lengths, int offset, int rows, float* out) {
    await_inputs();
    const int row = blockIdx.x;
    const int token = tokens[(long long)(row / rows) * capacity + position_of(row, lengths, offset, rows)];
    // A drafter may be fed padding that only the target has.
    table += (long long)min(max(token, 0), vocab - 1) * hidden;
    for (int i = threadIdx.x; i < hidden; i += blockDim.x) out[(long long)row * hidden + i] = scale * widen(table[i]);
}

// A block a row.
extern "C" __global__ void normalise(const float* x, const float* weight, int hidden, float eps, int rows, int keep,
                                     half_t* out) {
    const int row = blockIdx.x, first = 4 * threadIdx.x, stride = 4 * blockDim.x;
    x += (long long)(row / keep * rows + rows - keep + row % keep) * hidden;
    await_inputs();
    // Asked for now, so that its trip from memory overlaps the sum.
    Pack<float, 4> gain = load<4>(weight + min(first, hidden - 4));
    float squares = 0.f;
    for (int i = first; i < hidden; i += stride)
        for (float value : load<4>(x + i).at) squares += value * value;
    const float scale = rsqrtf(across_block(squares, Add()) / hidden + eps);
    for (int i = first; i < hidden; i += stride) {
        if (i != first) gain = load<4>(weight + i);
        Pack<float, 4> values = load<4>(x + i);
#pragma unroll
        for (int j = 0; j < 4; j++) values.at[j] *= scale * gain.at[j];
        store4(out + (long long)row * hidden + i, values.at);
    }
}

// Grid: rows by stretches of a row.
extern "C" __global__ void gate(const half_t* gate_up, int inner, half_t* out) {
    await_inputs();
    const int i = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (i >= inner) return;
    gate_up += 2ll * blockIdx.x * inner + i;
    const Pack<half_t, 4> left = load<4>(gate_up), right = load<4>(gate_up + inner);
    float gated[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const float x = widen(left.at[j]);
        gated[j] = x / (1.f + expf(-x)) * widen(right.at[j]);
    }
    store4(out + (long long)blockIdx.x * inner + i, gated);
}

// The first largest logit, in every thread. The logit and the token share one key, whose order is the order
// of preference.
__device__ inline int best_token(const float* logits, int vocab) {
    float top = LOWEST;
    int best = -1;
    constexpr int AT_ONCE = 32;  // loads in flight; one by one, their latency adds up
    for (int first = threadIdx.x; first < vocab; first += AT_ONCE * blockDim.x) {
        float some[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) some[i] = logits[min(first + i * int(blockDim.x), vocab - 1)];
        int which = -1;  // and not its token, since keeping every token too would spill registers on sm_89
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (some[i] > top) top = some[i], which = i;
        if (which >= 0) best = min(first + which * int(blockDim.x), vocab - 1);
    }
    const unsigned bits = __float_as_uint(top);
    const unsigned long long rank = bits >> 31 ? ~bits : bits | 0x80000000u;
    return int(~unsigned(across_block(rank << 32 | ~unsigned(best), Larger())));
}

// A block a row.
extern "C" __global__ void __launch_bounds__(1024)
choose(const float* logits, int columns, int vocab, const int* token_ids, const int* lengths, int offset, int rows,
       int* out, int capacity) {
    await_inputs();
    const int row = blockIdx.x, best = best_token(logits + (long long)row * columns, vocab);
    if (threadIdx.x) return;
    out += (long long)(row / rows) * capacity + position_of(row, lengths, offset, rows) + 1;
    *out = token_ids && best >= 0 ? token_ids[best] : best;
}

// A block a row.
extern "C" __global__ void look_up(const int* tokens, int capacity, int longest, const int* lengths, int offset,
                                   int rows, int* out) {
    await_inputs();
    const long long start = (long long)(blockIdx.x / rows) * capacity;
    const int* text = tokens + start;
    const int last = position_of(blockIdx.x, lengths, offset, rows);
    unsigned long long key = 0;
    for (int end = threadIdx.x; end < last; end += blockDim.x) {
        int size = 0;
        while (size < min(longest, end + 1) && text[end - size] == text[last - size]) size++;
        if (size) key = Larger()(key, (unsigned long long)size << 32 | (end + 1));
    }
    key = across_block(key, Larger());
    if (threadIdx.x == 0) out[start + last + 1] = text[key ? int(key) : last];
}

// A thread a sequence.
extern "C" __global__ void accept(int* tokens, const int* wanted, int capacity, int* lengths, int width, int depth,
                                  int advance, int* out) {
    await_inputs();
    const int sequence = blockIdx.x * blockDim.x + threadIdx.x;
    if (sequence >= width) return;
    const long long start = (long long)sequence * capacity + lengths[sequence];
    out += sequence * (depth + 2);
    int count = 0;
    for (bool agreed = true; agreed && count <= depth; count++) {
        const int token = wanted[start + count];
        agreed = tokens[start + count] == token;
        tokens[start + count] = out[count + 1] = token;
    }
    out[0] = count;
    if (advance) lengths[sequence] += count;
}
