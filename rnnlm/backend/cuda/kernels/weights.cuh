// bfloat16 weights in registers, times tiles of 8 sequences, on the tensor cores.

constexpr int WARPS = THREADS / 32;

// A warp's 16 rows of weights, 32 deep. A thread has two neighbouring rows, and 8 neighbours along the depth:
// not the order that the instruction names, but the operand's is the same, and it takes one wide load.
struct Fragment {
  uint4 halves[2];

  static DEVICE int own_row() { return threadIdx.x % 32 / 4 * 2; }
  static DEVICE int own_depth() { return threadIdx.x % 4 * 8; }

  // From two rows of the matrix. A negative row stands for zeros.
  static DEVICE Fragment of_rows(const Matrix& weight, int first, int second, int depth) {
    const uint4 a = first < 0 ? uint4{} : *(const uint4*)(weight.row<bfloat>(first) + depth);
    const uint4 b = second < 0 ? uint4{} : *(const uint4*)(weight.row<bfloat>(second) + depth);
    return {{{a.x, b.x, a.y, b.y}, {a.z, b.z, a.w, b.w}}};
  }

  // From two neighbouring columns, which go on for `count` from this depth.
  static DEVICE Fragment of_columns(const Matrix& weight, int column, int depth, int count) {
    unsigned both[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) both[i] = i < count ? *(const unsigned*)(weight.row<bfloat>(depth + i) + column) : 0;
    const auto word = [&](int i) { return __byte_perm(both[i / 2 * 2], both[i / 2 * 2 + 1], i % 2 ? 0x7632 : 0x5410); };
    return {{{word(0), word(1), word(2), word(3)}, {word(4), word(5), word(6), word(7)}}};
  }
};

// A warp's weights: HEIGHT by DEPTH_CHUNKS fragments. SPILLED of them, evenly spaced, are in shared memory.
// A thread's sums are those of its two rows, each for two neighbouring sequences.
template <int HEIGHT, int DEPTH_CHUNKS, int SPILLED = 0>
struct Weights {
  static constexpr int COUNT = HEIGHT * DEPTH_CHUNKS;
  uint4* spilled;  // this thread's first
  Fragment held[COUNT - SPILLED];

  DEVICE explicit Weights(void* room = nullptr) : spilled((uint4*)room + threadIdx.x / 32 * 64 * SPILLED + threadIdx.x % 32) {}

  static DEVICE int spilled_before(int index) { return index * SPILLED / COUNT; }

  DEVICE void set(int tile, int chunk, const Fragment& fragment) {
    const int index = chunk * HEIGHT + tile, before = spilled_before(index);
    if (spilled_before(index + 1) == before) held[index - before] = fragment;
    else spilled[64 * before] = fragment.halves[0], spilled[64 * before + 32] = fragment.halves[1];
  }

  DEVICE uint4 get(int tile, int chunk, int half) const {
    const int index = chunk * HEIGHT + tile, before = spilled_before(index);
    return spilled_before(index + 1) == before ? held[index - before].halves[half] : spilled[64 * before + 32 * half];
  }

  DEVICE void multiply(const uint4* operand, int stride, Group<float, 4>* sums) const {
    constexpr int CHAINS = HEIGHT > 2 ? 1 : 4 / HEIGHT;  // enough independent sums to hide the instruction's latency
    float totals[HEIGHT][CHAINS][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < DEPTH_CHUNKS; ++chunk) {
      const uint4 v = operand[chunk * stride];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int tile = 0; tile < HEIGHT; ++tile)
          warp_product(totals[tile][(2 * chunk + half) % CHAINS], get(tile, chunk, half), half ? v.z : v.x, half ? v.w : v.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * HEIGHT; ++i) {
      float total = totals[i / 4][0][i % 4];
#pragma unroll
      for (int chain = 1; chain < CHAINS; ++chain) total += totals[i / 4][chain][i % 4];
      sums[i / 4].at[i % 4] = total;
    }
  }

  // Into rows[sequence * pitch + row].
  DEVICE void multiply_into(const uint4* operand, int stride, float* rows, int pitch) const {
    Group<float, 4> sums[HEIGHT];
    multiply(operand, stride, sums);
    float* own = rows + threadIdx.x % 4 * 2 * pitch + Fragment::own_row();
#pragma unroll
    for (int i = 0; i < 2 * HEIGHT; ++i) *(Group<float, 2>*)(own + i % 2 * pitch + i / 2 * 16) = {sums[i / 2].at[i % 2], sums[i / 2].at[i % 2 + 2]};
  }
};

// Adds up COUNT neighbouring sums over the warps that shared the depth, whose results are `stride` apart.
template <int SHARES, int COUNT>
DEVICE void add_shares(const float* sums, int stride, float* totals) {
  constexpr int SPAN = COUNT % 4 == 0 ? 4 : 1;
#pragma unroll
  for (int share = 0; share < SHARES; ++share) {
#pragma unroll
    for (int i = 0; i < COUNT; i += SPAN) {
      const auto terms = *(const Group<float, SPAN>*)(sums + share * stride + i);
#pragma unroll
      for (int j = 0; j < SPAN; ++j) totals[i + j] = share ? totals[i + j] + terms.at[j] : terms.at[j];
    }
  }
}
