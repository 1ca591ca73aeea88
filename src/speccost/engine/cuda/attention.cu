// RoPE and attention for heads of HEAD values. Caches are [sequence, key head, position, HEAD].

constexpr int WARPS = 4;  // in a block, for both kernels
constexpr int TILE = 16;  // queries in a block, and keys that a warp takes at a time

// Grid: rows by groups of heads, with a warp a head.
extern "C" __global__ void rotate(half_t* qkv, const float* bias, const float* query_norm, const float* key_norm,
                                  float eps, const float* table, int heads, int kv_heads, const int* lengths,
                                  int offset, int rows, half_t* keys, half_t* values, int capacity) {
    constexpr int PAIRS = HEAD / 2, EACH = (PAIRS + 31) / 32;
    await_inputs();
    const int row = blockIdx.x, head = blockIdx.y * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (head >= heads + 2 * kv_heads) return;
    const int position = position_of(row, lengths, offset, rows);
    const bool is_query = head < heads, is_value = head >= heads + kv_heads;
    half_t* x = qkv + ((long long)row * (heads + 2 * kv_heads) + head) * HEAD;
    half_t* out = x;
    if (!is_query) {
        const long long slot = (long long)(row / rows) * kv_heads + (head - heads) % kv_heads;
        out = (is_value ? values : keys) + (slot * capacity + position) * HEAD;
    }
    const float* gain = is_value ? nullptr : is_query ? query_norm : key_norm;

    float left[EACH] = {}, right[EACH] = {}, squares = 0.f;
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        const int i = lane + 32 * j;
        if (i >= PAIRS) continue;
        left[j] = widen(x[i]) + (bias ? bias[head * HEAD + i] : 0.f);
        right[j] = widen(x[PAIRS + i]) + (bias ? bias[head * HEAD + PAIRS + i] : 0.f);
        squares += left[j] * left[j] + right[j] * right[j];
    }
    const float scale = gain ? rsqrtf(across_lanes<32>(squares, Add()) / HEAD + eps) : 1.f;
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        const int i = lane + 32 * j;
        if (i >= PAIRS) continue;
        const float a = left[j] * (gain ? scale * gain[i] : 1.f), b = right[j] * (gain ? scale * gain[PAIRS + i] : 1.f);
        const float c = is_value ? 1.f : table[position * HEAD + i];
        const float s = is_value ? 0.f : table[position * HEAD + PAIRS + i];
        out[i] = narrow(a * c - b * s);
        out[PAIRS + i] = narrow(b * c + a * s);
    }
}

// Softmax attention over some of the keys, not yet divided. Scores are in powers of two.
struct Partial {
    float sums[TILE][HEAD + 4];
    float top[TILE];
    float total[TILE];
};

struct Merged {
    float sums[4], top, total;
};

// Four neighbouring dimensions of one query, over `count` partials.
__device__ inline Merged merge(const Partial* parts, int count, int query, int dim) {
    Merged all = {{}, LOWEST, 0.f};
#pragma unroll 8
    for (int p = 0; p < count; p++) {
        const Pack<float, 4> sums = load<4>(&parts[p].sums[query][dim]);
        const float top = fmaxf(all.top, parts[p].top[query]);
        const float before = exp2f(all.top - top), now = exp2f(parts[p].top[query] - top);
#pragma unroll
        for (int j = 0; j < 4; j++) all.sums[j] = all.sums[j] * before + sums.at[j] * now;
        all.total = all.total * before + parts[p].total[query] * now;
        all.top = top;
    }
    return all;
}

// Grid: (sequence, key head, tile of its queries) by splits of the keys. The queries of a key head are its
// group's heads in each of the rows. Warps take keys in turn and merge in shared memory; the last split to
// finish merges the splits, in a fixed order.
//
// Operands go from global memory straight into mma fragments. A dot product does not care about the order
// of its terms, so each lane loads a contiguous piece and the dimensions are permuted to suit.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
attend(const half_t* qkv, int heads, int kv_heads, const int* lengths, int offset, int rows, const half_t* keys,
       const half_t* values, int capacity, Partial* splits, int* finished, half_t* out) {
    constexpr int KW = HEAD % 32 ? 2 : 4, K_LOADS = HEAD / (8 * KW);   // words in a load of keys
    constexpr int VW = HEAD % 64 ? 1 : 4, V_LOADS = HEAD / (16 * VW);  // and of values
    alignas(16) __shared__ Partial warps[WARPS];
    __shared__ bool is_last;

    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int group = heads / kv_heads, tiles = (rows * group + TILE - 1) / TILE;
    const int slot = blockIdx.x / tiles, sequence = slot / kv_heads, first = blockIdx.x % tiles * TILE;
    const int count = min(TILE, rows * group - first);
    // Where a query's head starts, in an array with `stride` heads to the row.
    auto place = [&](int query, int stride) {
        const long long row = sequence * rows + (first + query) / group;
        return (row * stride + slot % kv_heads * group + (first + query) % group) * HEAD;
    };
    keys += (long long)slot * capacity * HEAD;
    values += (long long)slot * capacity * HEAD;

    // Lanes ask for the warp's first keys and values, a cache line each, while RoPE still runs.
    const int line = (blockIdx.y * WARPS + warp) * TILE * HEAD + threadIdx.x % 32 * 64;
    if (threadIdx.x % 32 < HEAD / 4 && line < capacity * HEAD) prefetch(keys + line), prefetch(values + line);
    await_inputs();
    const int start = lengths[sequence] + offset, last = start + (first + count - 1) / group;
    // A lane holds queries g and g + 8. Past the count it repeats the last, and drops the result.
    Pack<unsigned, KW> q[2][K_LOADS];
    int sees[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int query = min(g + 8 * h, count - 1);
        sees[h] = start + (first + query) / group;
#pragma unroll
        for (int c = 0; c < K_LOADS; c++)
            q[h][c] = load<KW>(words(qkv + place(query, heads + 2 * kv_heads)) + (4 * c + t) * KW);
    }

    const float scale = 1.44269504f * rsqrtf(float(HEAD));
    float sums[HEAD / 8][4] = {}, top[2] = {LOWEST, LOWEST}, total[2] = {};
    for (int base = (blockIdx.y * WARPS + warp) * TILE; base <= last; base += gridDim.y * WARPS * TILE) {
        Pack<unsigned, KW> k[2][K_LOADS];
        Pack<unsigned, VW> v[4][V_LOADS];
#pragma unroll
        for (int i = 0; i < 2 * K_LOADS; i++) {
            const int key = min(base + 8 * (i / K_LOADS) + g, last), c = i % K_LOADS;
            k[i / K_LOADS][c] = load<KW>(words(keys + key * HEAD) + (4 * c + t) * KW);
        }
#pragma unroll
        for (int i = 0; i < 4 * V_LOADS; i++) {
            const int which = i / V_LOADS, c = i % V_LOADS;
            const int key = min(base + 8 * (which / 2) + 2 * t + which % 2, last);
            v[which][c] = load<VW>(words(values + key * HEAD) + (8 * c + g) * VW);
        }

        float scores[2][4] = {};  // [half of the keys][2 * half of the queries + key]
#pragma unroll
        for (int i = 0; i < HEAD / 8; i += 2) {
            const int c = i / KW, w = i % KW;
            const unsigned a[4] = {q[0][c].at[w], q[1][c].at[w], q[0][c].at[w + 1], q[1][c].at[w + 1]};
            mma(scores[0], a, k[0][c].at[w], k[0][c].at[w + 1]);
            mma(scores[1], a, k[1][c].at[w], k[1][c].at[w + 1]);
        }

        unsigned shares[4];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float s[4], peak = top[h];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const bool visible = base + 8 * (j / 2) + 2 * t + j % 2 <= sees[h];
                s[j] = visible ? scores[j / 2][2 * h + j % 2] * scale : LOWEST;
                peak = fmaxf(peak, s[j]);
            }
            peak = across_lanes<4>(peak, Larger());
            const float decay = exp2f(top[h] - peak);
            top[h] = peak;
#pragma unroll
            for (int j = 0; j < 4; j++) s[j] = s[j] == LOWEST ? 0.f : exp2f(s[j] - peak);
            total[h] = total[h] * decay + s[0] + s[1] + s[2] + s[3];
            shares[h] = narrow_pair(s[0], s[1]);
            shares[h + 2] = narrow_pair(s[2], s[3]);
#pragma unroll
            for (int i = 0; i < HEAD / 8; i++) sums[i][2 * h] *= decay, sums[i][2 * h + 1] *= decay;
        }

#pragma unroll
        for (int i = 0; i < HEAD / 8; i++) {
            const int c = i / (2 * VW), w = i / 2 % VW;
            const unsigned pick = i % 2 ? 0x7632 : 0x5410;  // the same dimension of two keys
            mma(sums[i], shares, __byte_perm(v[0][c].at[w], v[1][c].at[w], pick),
                __byte_perm(v[2][c].at[w], v[3][c].at[w], pick));
        }
    }

#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int query = g + 8 * h;
        warps[warp].total[query] = across_lanes<4>(total[h], Add());
        warps[warp].top[query] = top[h];
        if (query >= count) continue;
#pragma unroll
        for (int i = 0; i < HEAD / 4; i++) {
            const int sum = i / 2, column = 2 * t + i % 2;
            const int dim = (8 * (sum / (2 * VW)) + column) * 2 * VW + sum % (2 * VW);
            warps[warp].sums[query][dim] = sums[sum][2 * h + i % 2];
        }
    }
    __syncthreads();

    const Partial* parts = warps;
    if (gridDim.y > 1) {
        splits += blockIdx.x * gridDim.y;
        Partial& mine = splits[blockIdx.y];
        for (int i = 4 * threadIdx.x; i < count * HEAD; i += 4 * blockDim.x) {
            const int query = i / HEAD, dim = i % HEAD;
            const Merged part = merge(warps, WARPS, query, dim);
            *reinterpret_cast<Pack<float, 4>*>(&mine.sums[query][dim]) = {
                {part.sums[0], part.sums[1], part.sums[2], part.sums[3]}};
            if (dim == 0) mine.top[query] = part.top, mine.total[query] = part.total;
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            is_last = atomicAdd(finished + blockIdx.x, 1) == gridDim.y - 1;
            if (is_last) finished[blockIdx.x] = 0;
            __threadfence();
        }
        __syncthreads();
        if (!is_last) return;
        parts = splits;
    }
    for (int i = 4 * threadIdx.x; i < count * HEAD; i += 4 * blockDim.x) {
        Merged all = merge(parts, gridDim.y > 1 ? gridDim.y : WARPS, i / HEAD, i % HEAD);
#pragma unroll
        for (int j = 0; j < 4; j++) all.sums[j] /= all.total;
        store4(out + place(i / HEAD, heads) + i % HEAD, all.sums);
    }
}
