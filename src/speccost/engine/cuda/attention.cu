// RoPE and attention for heads of HEAD values. Caches are [sequence, key head, position, HEAD].

constexpr int WARPS = 4, MOST_WARPS = 8;  // in a block. Only attend_many may have more than WARPS
constexpr int TILE = 16;                  // queries that a warp holds, and keys that it takes at a time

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

// Operands go from memory straight into mma fragments. A dot product does not care about the order of its terms,
// so each lane loads contiguous pieces and the dimensions are permuted to suit.
constexpr int KW = HEAD % 32 ? 2 : 4, K_LOADS = HEAD / (8 * KW);   // words in a piece of a key, and pieces
constexpr int VW = HEAD % 64 ? 1 : 4, V_LOADS = HEAD / (16 * VW);  // and the same of a value

// A lane's piece i of the TILE keys from `base`. Past the last key it repeats that one.
__device__ inline const unsigned* key_piece(const half_t* keys, int base, int last, int i) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    return words(keys + min(base + 8 * (i / K_LOADS) + g, last) * HEAD) + (4 * (i % K_LOADS) + t) * KW;
}

__device__ inline const unsigned* value_piece(const half_t* values, int base, int last, int i) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, which = i / V_LOADS;
    return words(values + min(base + 8 * (which / 2) + 2 * t + which % 2, last) * HEAD) + (8 * (i % V_LOADS) + g) * VW;
}

// The queries of one key head in one sequence: its group's heads in each of the rows.
struct Queries {
    int slot, kv_heads, group, rows;  // a slot is sequence * kv_heads + key head

    __device__ int count() const { return rows * group; }
    __device__ int sequence() const { return slot / kv_heads; }

    // Where a query starts, in an array with `stride` heads to the row.
    __device__ long long place(int query, int stride) const {
        const long long row = sequence() * rows + query / group;
        return (row * stride + slot % kv_heads * group + query % group) * HEAD;
    }
};

// One warp's attention of a tile of queries over the keys that it is given. A lane holds queries g and g + 8.
struct Attention {
    Pack<unsigned, KW> q[2][K_LOADS];
    int sees[2];
    float sums[HEAD / 8][4] = {}, top[2] = {LOWEST, LOWEST}, total[2] = {};

    // `start` is the position of the first row. Past the last query it repeats that one.
    __device__ Attention(const half_t* qkv, const Queries& queries, int first, int start) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, stride = (queries.group + 2) * queries.kv_heads;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const int query = min(first + g + 8 * h, queries.count() - 1);
            sees[h] = start + query / queries.group;
#pragma unroll
            for (int c = 0; c < K_LOADS; c++)
                q[h][c] = load<KW>(words(qkv + queries.place(query, stride)) + (4 * c + t) * KW);
        }
    }

    // Takes in the TILE keys from `base`. A lane's pieces are APART elements from one another.
    template <int APART>
    __device__ void take(int base, const Pack<unsigned, KW>* k, const Pack<unsigned, VW>* v) {
        float scores[2][4] = {};  // [half of the keys][2 * half of the queries + key]
#pragma unroll
        for (int c = 0; c < K_LOADS; c++) {
            const Pack<unsigned, KW> low = k[c * APART], high = k[(K_LOADS + c) * APART];
#pragma unroll
            for (int w = 0; w < KW; w += 2) {
                const unsigned a[4] = {q[0][c].at[w], q[1][c].at[w], q[0][c].at[w + 1], q[1][c].at[w + 1]};
                mma(scores[0], a, low.at[w], low.at[w + 1]);
                mma(scores[1], a, high.at[w], high.at[w + 1]);
            }
        }

        const int t = threadIdx.x % 4;
        const float scale = 1.44269504f * rsqrtf(float(HEAD));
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
        for (int c = 0; c < V_LOADS; c++) {
            Pack<unsigned, VW> four[4];
#pragma unroll
            for (int which = 0; which < 4; which++) four[which] = v[(which * V_LOADS + c) * APART];
#pragma unroll
            for (int i = 0; i < 2 * VW; i++) {
                const unsigned pick = i % 2 ? 0x7632 : 0x5410;  // the same dimension of two keys
                mma(sums[2 * VW * c + i], shares, __byte_perm(four[0].at[i / 2], four[1].at[i / 2], pick),
                    __byte_perm(four[2].at[i / 2], four[3].at[i / 2], pick));
            }
        }
    }

    // Shows `see` the tile's first `count` queries, four neighbouring dimensions at a time.
    template <typename See>
    __device__ void finish(int count, See see) const {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            Merged part = {{}, top[h], across_lanes<4>(total[h], Add())};
#pragma unroll
            for (int i = 0; i < HEAD / 4; i += 4) {
                const int c = i / (4 * VW), at = i % (4 * VW);  // a lane has a run of 4 * VW for each piece
#pragma unroll
                for (int j = 0; j < 4; j++)
                    part.sums[j] = sums[2 * VW * c + (at + j) % (2 * VW)][2 * h + (at + j) / (2 * VW)];
                if (g + 8 * h < count) see(g + 8 * h, (4 * c + t) * 4 * VW + at, part);
            }
        }
    }
};

__device__ inline void keep(Partial& to, int query, int dim, const Merged& part) {
    *reinterpret_cast<Pack<float, 4>*>(&to.sums[query][dim]) = {{part.sums[0], part.sums[1], part.sums[2], part.sums[3]}};
    if (dim == 0) to.top[query] = part.top, to.total[query] = part.total;
}

__device__ inline void divide(half_t* to, Merged all) {
#pragma unroll
    for (int j = 0; j < 4; j++) all.sums[j] /= all.total;
    store4(to, all.sums);
}

// Lanes ask for the TILE keys or values from `base`, a cache line each, while RoPE still runs.
__device__ inline void prefetch_tile(const half_t* cache, int base, int capacity) {
    const int line = base * HEAD + threadIdx.x % 32 * 64;
    if (threadIdx.x % 32 < HEAD / 4 && line < capacity * HEAD) prefetch(cache + line);
}

// For one tile of queries to a key head. Grid: slots by splits of the keys.
// Warps take keys in turn and merge in shared memory. The last split to finish merges the splits, in a fixed order.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
attend(const half_t* qkv, int heads, int kv_heads, const int* lengths, int offset, int rows, const half_t* keys,
       const half_t* values, int capacity, Partial* splits, int* finished, half_t* out) {
    alignas(16) __shared__ Partial warps[WARPS];
    __shared__ bool is_last;
    const Queries queries = {int(blockIdx.x), kv_heads, heads / kv_heads, rows};
    const int warp = threadIdx.x / 32, count = queries.count();
    keys += (long long)queries.slot * capacity * HEAD;
    values += (long long)queries.slot * capacity * HEAD;

    int base = (blockIdx.y * WARPS + warp) * TILE;
    prefetch_tile(keys, base, capacity), prefetch_tile(values, base, capacity);
    await_inputs();
    const int start = lengths[queries.sequence()] + offset, last = start + rows - 1;
    Attention attention(qkv, queries, 0, start);
    for (; base <= last; base += gridDim.y * WARPS * TILE) {
        Pack<unsigned, KW> k[2 * K_LOADS];
        Pack<unsigned, VW> v[4 * V_LOADS];
#pragma unroll
        for (int i = 0; i < 2 * K_LOADS; i++) k[i] = load<KW>(key_piece(keys, base, last, i));
#pragma unroll
        for (int i = 0; i < 4 * V_LOADS; i++) v[i] = load<VW>(value_piece(values, base, last, i));
        attention.take<1>(base, k, v);
    }
    attention.finish(count, [&](int query, int dim, const Merged& part) { keep(warps[warp], query, dim, part); });
    __syncthreads();

    const Partial* parts = warps;
    if (gridDim.y > 1) {
        splits += blockIdx.x * gridDim.y;
        for (int i = 4 * threadIdx.x; i < count * HEAD; i += 4 * blockDim.x)
            keep(splits[blockIdx.y], i / HEAD, i % HEAD, merge(warps, WARPS, i / HEAD, i % HEAD));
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
    for (int i = 4 * threadIdx.x; i < count * HEAD; i += 4 * blockDim.x)
        divide(out + queries.place(i / HEAD, heads) + i % HEAD,
               merge(parts, gridDim.y > 1 ? gridDim.y : WARPS, i / HEAD, i % HEAD));
}

// For more queries. Grid: (slot, a tile of its queries for each warp) by splits of the keys.
// The block copies each key to shared memory once, two stages ahead, and every warp takes it from there.
// Splits are left in [slot, tile, split] for merge_splits: one block would be slow to merge so many.
extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS)
attend_many(const half_t* qkv, int heads, int kv_heads, const int* lengths, int offset, int rows, const half_t* keys,
            const half_t* values, int capacity, Partial* splits, half_t* out) {
    constexpr int STAGES = 3, TILES = WARPS / 2;  // of keys in a stage. One warp copies each, and one its values
    // In the order of the lanes that use them, so that no two meet in a bank.
    __shared__ Pack<unsigned, KW> k[STAGES][TILES][2 * K_LOADS][32];
    __shared__ Pack<unsigned, VW> v[STAGES][TILES][4 * V_LOADS][32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, warps = blockDim.x / 32, group = heads / kv_heads;
    const int tiles = (rows * group + TILE - 1) / TILE, blocks = (tiles + warps - 1) / warps;
    const Queries queries = {int(blockIdx.x / blocks), kv_heads, group, rows};
    const int first_tile = blockIdx.x % blocks * warps, tile = first_tile + warp, stride = gridDim.y * TILES * TILE;
    const half_t* cache = (warp % 2 ? values : keys) + (long long)queries.slot * capacity * HEAD;

    int base = blockIdx.y * TILES * TILE;
    if (warp < WARPS) prefetch_tile(cache, base + warp / 2 * TILE, capacity);
    await_inputs();
    const int start = lengths[queries.sequence()] + offset;
    const int last = start + (min((first_tile + warps) * TILE, queries.count()) - 1) / group;
    auto fetch = [&](int stage, int from) {
        if (warp < WARPS && from <= last) {
            from += warp / 2 * TILE;
            if (warp % 2) {
#pragma unroll
                for (int i = 0; i < 4 * V_LOADS; i++)
                    start_copy(v[stage][warp / 2][i][lane], value_piece(cache, from, last, i));
            } else {
#pragma unroll
                for (int i = 0; i < 2 * K_LOADS; i++)
                    start_copy(k[stage][warp / 2][i][lane], key_piece(cache, from, last, i));
            }
        }
        close_copies();
    };
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; stage++) fetch(stage, base + stage * stride);
    Attention attention(qkv, queries, tile * TILE, start);
    for (int stage = 0; base <= last; base += stride, stage = (stage + 1) % STAGES) {
        await_copies<STAGES - 2>();
        __syncthreads();  // This stage has arrived, and no warp still reads the one before it.
        fetch((stage + STAGES - 1) % STAGES, base + (STAGES - 1) * stride);
        if (tile >= tiles) continue;
#pragma unroll
        for (int i = 0; i < TILES; i++) attention.take<32>(base + i * TILE, &k[stage][i][0][lane], &v[stage][i][0][lane]);
    }
    attention.finish(queries.count() - tile * TILE, [&](int query, int dim, const Merged& part) {
        if (gridDim.y > 1) keep(splits[(queries.slot * tiles + tile) * gridDim.y + blockIdx.y], query, dim, part);
        else divide(out + queries.place(tile * TILE + query, heads) + dim, part);
    });
}

// Grid: slots by stretches of their queries, with a thread for four dimensions of one.
// The bounds let it have the registers to keep many loads in flight.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
merge_splits(const Partial* splits, int count, int heads, int kv_heads, int rows, half_t* out) {
    await_inputs();
    const Queries queries = {int(blockIdx.x), kv_heads, heads / kv_heads, rows};
    const int i = 4 * (blockIdx.y * blockDim.x + threadIdx.x), query = i / HEAD, dim = i % HEAD;
    if (query >= queries.count()) return;
    splits += (queries.slot * ((queries.count() + TILE - 1) / TILE) + query / TILE) * count;
    divide(out + queries.place(query, heads) + dim, merge(splits, count, query % TILE, dim));
}
