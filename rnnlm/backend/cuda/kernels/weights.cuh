// bfloat16 weights in registers, times tiles of 8 sequences, on the tensor cores.

constexpr int WARPS = THREADS / 32;

// A warp's 16 rows of weights, 32 deep. A thread has two neighbouring rows, and 8 neighbours along the depth:
// not the order that the instruction names, but the operand's is the same, and it takes one wide load.
struct Fragment {
  unsigned words[2][4];

  static DEVICE int own_row() { return threadIdx.x % 32 / 4 * 2; }
  static DEVICE int own_depth() { return threadIdx.x % 4 * 8; }

  // One of the thread's two rows, from a row of the matrix.
  DEVICE void read_row(int which, const Matrix& weight, int row, int depth, bool inside) {
    const uint4 v = inside ? *(const uint4*)(weight.row<bfloat>(row) + depth) : uint4{};
    words[0][which] = v.x, words[0][which + 2] = v.y, words[1][which] = v.z, words[1][which + 2] = v.w;
  }

  // Both, from two columns of the matrix, which go on for `count` from this depth.
  DEVICE void read_columns(const Matrix& weight, int column, int depth, int count) {
    unsigned both[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) both[i] = i < count ? *(const unsigned*)(weight.row<bfloat>(depth + i) + column) : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i / 4][i % 4] = __byte_perm(both[i / 2 * 2], both[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410);
  }
};

// Weights in registers. A thread's sums are those of its two rows, each for two neighbouring sequences.
template <int ROW_TILES, int DEPTH_CHUNKS>
struct Weights {
  Fragment fragments[ROW_TILES][DEPTH_CHUNKS];

  DEVICE void multiply(const uint4* operand, int stride, Group<float, 4>* sums) const {
    constexpr int CHAINS = ROW_TILES > 2 ? 1 : 4 / ROW_TILES;  // enough independent sums to hide the instruction's latency
    float totals[ROW_TILES][CHAINS][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < DEPTH_CHUNKS; ++chunk) {
      const uint4 v = operand[chunk * stride];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile)
          warp_product(totals[tile][(2 * chunk + half) % CHAINS], fragments[tile][chunk].words[half], half ? v.z : v.x, half ? v.w : v.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; ++i) {
      float total = totals[i / 4][0][i % 4];
#pragma unroll
      for (int chain = 1; chain < CHAINS; ++chain) total += totals[i / 4][chain][i % 4];
      sums[i / 4].at[i % 4] = total;
    }
  }

  // Into rows[sequence * pitch + row].
  DEVICE void multiply_into(const uint4* operand, int stride, float* rows, int pitch) const {
    Group<float, 4> sums[ROW_TILES];
    multiply(operand, stride, sums);
    float* own = rows + threadIdx.x % 4 * 2 * pitch + Fragment::own_row();
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) *(Group<float, 2>*)(own + i % 2 * pitch + i / 2 * 16) = {sums[i / 2].at[i % 2], sums[i / 2].at[i % 2 + 2]};
  }
};
