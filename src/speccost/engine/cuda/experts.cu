// Routing, and the experts' products. A slot is one choice of one row: row * chosen + rank.
//
// `route` appends each slot to its expert's list, and opens a job for every JOB_SLOTS of a list. The products'
// grids are sized for the most jobs that there can be, so nothing is read on the host. The order of a list is left
// to chance, but no slot's result depends on it. `combine` empties the lists again.

constexpr int MOST_EXPERTS = 512;
constexpr int JOB_SLOTS = 128, FEW_ROWS = 32, EXPERT_WARPS = 4;

// A block a row, and a thread an expert. `counts` has each list's length, and then the number of jobs.
// With a period, the scores are a ring and not a row for each row.
extern "C" __global__ void route(const float* scores, int period, int experts, int chosen, int sum_to_one,
                                 const int* lengths, int offset, int rows, int* choices, float* shares, int* counts,
                                 int* lists, int most_rows, Pack<int, 2>* jobs) {
    __shared__ float all[MOST_EXPERTS];
    await_inputs();
    const int row = blockIdx.x, expert = threadIdx.x;
    scores += (period ? ring_row(row, period, lengths, offset, rows) : row) * experts;
    const float score = all[expert] = expert < experts ? fmaxf(scores[expert], LOWEST) : LOWEST;  // never NaN
    __syncthreads();
    int rank = 0;
    float top = LOWEST;
#pragma unroll 8
    for (int other = 0; other < experts; other++) {
        rank += all[other] > score || (all[other] == score && other < expert);
        top = fmaxf(top, all[other]);
    }
    const float weight = expert < experts && (rank < chosen || !sum_to_one) ? expf(score - top) : 0.f;
    const float total = across_block(weight, Add());
    if (rank >= chosen) return;
    const int slot = row * chosen + rank, at = atomicAdd(counts + expert, 1);
    choices[slot] = expert;
    shares[slot] = weight / total;
    lists[expert * most_rows + at] = slot;
    if (at % JOB_SLOTS == 0) jobs[atomicAdd(counts + experts, 1)] = {{expert, at}};
}

// The jobs' slots times their experts' matrices, which have 2 * half rows, and a depth that is a multiple of 32.
// A slot reads row slot / slots_a_row of x. Weights are streamed straight into fragments, as in add_product.
// `finish` gets a slot, a column below `half`, and the sums of that column and of the one `half` further on.
struct Products {
    const half_t* x;
    int slots_a_row;
    const half_t* weight;
    int half, depth, experts;
    const int *counts, *lists;
    int most_rows;
    const Pack<int, 2>* jobs;

    // For at most FEW_ROWS rows, where few experts must keep the whole device busy.
    // Grid: 16 columns by jobs. Warps share out the depth.
    template <typename Finish>
    __device__ void of_few(Finish finish) const {
        constexpr int TILES = FEW_ROWS / 8, STRIDE = EXPERT_WARPS * PIECES * 32;
        __shared__ float parts[EXPERT_WARPS][FEW_ROWS][32 + 1];
        const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first = 16 * blockIdx.x;
        await_inputs();
        const int expert = jobs[blockIdx.y].at[0];
        if (int(blockIdx.y) >= counts[experts]) return;
        const half_t* own = weight + (2ll * expert * half + first + g) * depth + 8 * t;

        unsigned w[PIECES][4][4];
        auto fetch = [&](int from) {
#pragma unroll
            for (int i = 0; i < 4 * PIECES; i++)
                if (from + 32 * (i / 4) < depth)
                    stream(w[i / 4][i % 4], own + ((i & 2 ? half : 0) + i % 2 * 8) * depth + from + 32 * (i / 4));
        };
        int from = warp * PIECES * 32;
        fetch(from);

        const int count = counts[expert], *slots = lists + expert * most_rows;
        int inputs[TILES];
#pragma unroll
        for (int h = 0; h < TILES; h++) inputs[h] = slots[min(8 * h + g, count - 1)] / slots_a_row * depth + 8 * t;

        float sums[TILES][2][4] = {};
        for (; from < depth; fetch(from += STRIDE)) {
#pragma unroll
            for (int h = 0; h < TILES; h++) {
                if (8 * h >= count) break;
                Pack<unsigned, 4> b[PIECES];
#pragma unroll
                for (int p = 0; p < PIECES; p++) b[p] = load<4>(words(x + inputs[h] + min(from + 32 * p, depth - 32)));
#pragma unroll
                for (int i = 0; i < 4 * PIECES; i++) {
                    const int p = i / 4, j = i & 2, m = i % 2;
                    const unsigned(&low)[4] = w[p][2 * m], (&high)[4] = w[p][2 * m + 1];
                    if (from + 32 * p < depth)
                        mma(sums[h][m], {low[j], high[j], low[j + 1], high[j + 1]}, b[p].at[j], b[p].at[j + 1]);
                }
            }
        }

#pragma unroll
        for (int i = 0; i < 8 * TILES; i++)
            if (i / 8 * 8 < count)
                parts[warp][i / 8 * 8 + 2 * t + i % 2][g + 8 * (i / 2 % 4)] = sums[i / 8][i / 4 % 2][i % 4];
        __syncthreads();
        for (int i = threadIdx.x; i < 16 * count; i += blockDim.x) {
            float totals[2] = {};
#pragma unroll
            for (int j = 0; j < 2 * EXPERT_WARPS; j++) totals[j % 2] += parts[j / 2][i / 16][i % 16 + 16 * (j % 2)];
            finish(slots[i / 16], first + i % 16, totals[0], totals[1]);
        }
    }

    // For more rows. Grid: 32 columns by jobs. Each warp takes 8 of the columns through the whole depth, for all
    // of the job's slots, whose inputs the block copies to shared memory one step ahead.
    template <typename Finish>
    __device__ void of_many(Finish finish) const {
        constexpr int TILES = JOB_SLOTS / 8, GROUPS = TILES / EXPERT_WARPS, STEP = PIECES * 32;
        __shared__ Pack<unsigned, 4> staged[2][TILES][PIECES][32];  // in the order of the lanes that use them
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
        await_inputs();
        const Pack<int, 2> job = jobs[blockIdx.y];
        if (int(blockIdx.y) >= counts[experts]) return;
        // An expert's jobs may be far apart in the grid. So their blocks trade work, such that those which need the
        // same weights are neighbours, run together and share one trip to memory through the L2 cache.
        const int expert = job.at[0], own_jobs = (counts[expert] + JOB_SLOTS - 1) / JOB_SLOTS;
        const int turn = job.at[1] / JOB_SLOTS * gridDim.x + blockIdx.x, skipped = turn % own_jobs * JOB_SLOTS;
        const int column = (turn / own_jobs * EXPERT_WARPS + warp) * 8 + g;
        const int count = min(counts[expert] - skipped, JOB_SLOTS), *slots = lists + expert * most_rows + skipped;

        unsigned w[2][PIECES][2][4] = {};
        auto fetch = [&](int s, int from) {
            const half_t* own = weight + (2ll * expert * half + column) * depth + from + 8 * t;
#pragma unroll
            for (int i = 0; i < 2 * PIECES; i++)
                if (column < half && from + 32 * (i / 2) < depth)
                    stream(w[s][i / 2][i % 2], own + i % 2 * half * depth + 32 * (i / 2));
        };
        fetch(0, 0), fetch(1, STEP);

        int inputs[GROUPS];  // a warp copies one tile of slots in each group
#pragma unroll
        for (int i = 0; i < GROUPS; i++)
            inputs[i] = slots[min(8 * (i * EXPERT_WARPS + warp) + g, count - 1)] / slots_a_row * depth + 8 * t;
        auto stage = [&](int s, int from) {
#pragma unroll
            for (int i = 0; i < GROUPS * PIECES; i++) {
                const int h = i / PIECES * EXPERT_WARPS + warp, p = i % PIECES;
                if (8 * h + g < count && from + 32 * p < depth)
                    start_copy(staged[s][h][p][lane], x + inputs[i / PIECES] + from + 32 * p);
            }
            close_copies();
        };
        stage(0, 0);

        // Slots past the count multiply whatever shared memory holds, and their sums are dropped.
        float sums[TILES][4] = {};
        for (int from = 0; from < depth;) {
#pragma unroll
            for (int s = 0; s < 2; s++, from += STEP) {
                await_copies<0>();
                __syncthreads();  // This step's inputs have arrived, and no warp still reads the last step's.
                stage(1 - s, from + STEP);
#pragma unroll
                for (int i = 0; i < GROUPS * PIECES; i++) {
                    const int first = i / PIECES * EXPERT_WARPS, p = i % PIECES;
                    if (8 * first >= count || from + 32 * p >= depth) continue;
                    const unsigned(&low)[4] = w[s][p][0], (&high)[4] = w[s][p][1];
#pragma unroll
                    for (int h = first; h < first + EXPERT_WARPS; h++) {
                        const Pack<unsigned, 4> b = staged[s][h][p][lane];
                        mma(sums[h], {low[0], high[0], low[1], high[1]}, b.at[0], b.at[1]);
                        mma(sums[h], {low[2], high[2], low[3], high[3]}, b.at[2], b.at[3]);
                    }
                }
                fetch(s, from + 2 * STEP);
            }
        }

#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            const int at = i / 2 * 8 + 2 * t + i % 2;
            if (column < half && at < count) finish(slots[at], column, sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
        }
    }
};

struct Gate {
    half_t* out;
    int inner;
    __device__ void operator()(long long slot, int column, float gate, float up) const {
        out[slot * inner + column] = narrow(gate / (1.f + expf(-gate)) * up);
    }
};

struct Output {
    float* out;
    int hidden;
    __device__ void operator()(long long slot, int column, float left, float right) const {
        out[slot * hidden + column] = left, out[slot * hidden + hidden / 2 + column] = right;
    }
};

extern "C" __global__ void __launch_bounds__(32 * EXPERT_WARPS)
expand(const half_t* x, int hidden, const half_t* weight, int inner, int experts, int chosen, const int* counts,
       const int* lists, int most_rows, const Pack<int, 2>* jobs, half_t* out) {
    Products{x, chosen, weight, inner, hidden, experts, counts, lists, most_rows, jobs}.of_few(Gate{out, inner});
}

extern "C" __global__ void __launch_bounds__(32 * EXPERT_WARPS)
expand_many(const half_t* x, int hidden, const half_t* weight, int inner, int experts, int chosen, const int* counts,
            const int* lists, int most_rows, const Pack<int, 2>* jobs, half_t* out) {
    Products{x, chosen, weight, inner, hidden, experts, counts, lists, most_rows, jobs}.of_many(Gate{out, inner});
}

extern "C" __global__ void __launch_bounds__(32 * EXPERT_WARPS)
contract(const half_t* gated, int inner, const half_t* weight, int hidden, int experts, const int* counts,
         const int* lists, int most_rows, const Pack<int, 2>* jobs, float* out) {
    Products{gated, 1, weight, hidden / 2, inner, experts, counts, lists, most_rows, jobs}.of_few(Output{out, hidden});
}

extern "C" __global__ void __launch_bounds__(32 * EXPERT_WARPS)
contract_many(const half_t* gated, int inner, const half_t* weight, int hidden, int experts, const int* counts,
              const int* lists, int most_rows, const Pack<int, 2>* jobs, float* out) {
    Products{gated, 1, weight, hidden / 2, inner, experts, counts, lists, most_rows, jobs}.of_many(Output{out, hidden});
}

// Grid: rows by stretches of a row, and one more block for each row, of which the first does the accounts.
extern "C" __global__ void combine(const float* outputs, const float* shares, int hidden, int experts, int chosen,
                                   int* counts, int* touched, float* x) {
    await_inputs();
    const long long row = blockIdx.x;
    if (blockIdx.y == gridDim.y - 1) {
        if (row) return;
        float used = 0.f;
        for (int expert = threadIdx.x; expert <= experts; expert += blockDim.x) {
            used += expert < experts && counts[expert];
            counts[expert] = 0;
        }
        used = across_block(used, Add());
        if (threadIdx.x == 0) atomicAdd(touched, int(used));
        return;
    }
    const int i = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (i >= hidden) return;
    Pack<float, 4> sums = load<4>(x + row * hidden + i);
#pragma unroll 8
    for (int rank = 0; rank < chosen; rank++) {
        const Pack<float, 4> values = load<4>(outputs + (row * chosen + rank) * hidden + i);
#pragma unroll
        for (int j = 0; j < 4; j++) sums.at[j] += shares[row * chosen + rank] * values.at[j];
    }
    *reinterpret_cast<Pack<float, 4>*>(x + row * hidden + i) = sums;
}
