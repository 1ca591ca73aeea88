// out += x @ weight.T for at most 16 rows of x, where the product is only a matter of streaming weights.
//
// cuBLAS splits such a product and sums it in a second kernel. This one needs neither, and because weights
// never change, it asks for its first ones while the kernel before it still runs.
//
// A block takes 16 rows of the weight, and its warps share out the depth, which is a multiple of 32.

constexpr int PRODUCT_WARPS = 16;
constexpr int PIECES = 2;  // of 32 columns, that a warp has in flight

extern "C" __global__ void __launch_bounds__(32 * PRODUCT_WARPS)
add_product(const half_t* x, int rows, const half_t* weight, int columns, int depth, float* out) {
    __shared__ float shares[PRODUCT_WARPS][16][16 + 1];
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    weight += (16ll * blockIdx.x + g) * depth + 8 * t;
    x += 8 * t;

    unsigned w[PIECES][2][4];
    auto fetch = [&](int first) {
#pragma unroll
        for (int i = 0; i < 2 * PIECES; i++)
            if (first + 32 * (i / 2) < depth)
                stream(w[i / 2][i % 2], weight + i % 2 * 8 * depth + first + 32 * (i / 2));
    };
    int first = warp * PIECES * 32;
    fetch(first);
    await_inputs();

    float sums[2][4] = {};
    for (; first < depth; fetch(first += PRODUCT_WARPS * PIECES * 32)) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            if (8 * h >= rows) break;
            Pack<unsigned, 4> b[PIECES];
#pragma unroll
            for (int p = 0; p < PIECES; p++)
                b[p] = load<4>(words(x + min(8 * h + g, rows - 1) * depth + min(first + 32 * p, depth - 32)));
#pragma unroll
            for (int i = 0; i < 2 * PIECES; i++) {
                const int p = i / 2, j = i % 2 * 2;
                if (first + 32 * p < depth)
                    mma(sums[h], {w[p][0][j], w[p][1][j], w[p][0][j + 1], w[p][1][j + 1]}, b[p].at[j], b[p].at[j + 1]);
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 8; i++) shares[warp][8 * (i / 4) + 2 * t + i % 2][g + 8 * (i / 2 % 2)] = sums[i / 4][i % 4];
    __syncthreads();
    const int row = threadIdx.x / 16, column = threadIdx.x % 16;
    if (row >= rows) return;
    float total = 0.f;
#pragma unroll
    for (int i = 0; i < PRODUCT_WARPS; i++) total += shares[i][row][column];
    atomicAdd(out + row * columns + 16 * blockIdx.x + column, total);  // the only writer; it spares a read
}
