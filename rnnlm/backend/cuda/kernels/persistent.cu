// A recurrent layer's whole window, forward or BACKWARD, in one launch, with the weights in registers.
//
// A block owns UNITS units of up to TILES tiles of 8 sequences. For each step and tile, its warps each multiply a
// stretch of the operand (the last h, or the next step's gate gradients), the partial sums meet in shared
// memory, and one thread for each (sequence, unit) applies the cell's formula and publishes its part of the next
// operand. There is no grid barrier: the operand starts out as 0xFFFF, and readers wait until it is not.
// Tiles are independent, so one is multiplied while another's values cross the chip.
//
// The backward operand is GATES times longer. SPLIT blocks of a cluster can share it, each taking a stretch
// for all the cluster's units and sending the sums to their owners.
//
// Numbers: steps, sequences, this launch's first sequence, its end sequence, sequences for each group of blocks.

constexpr int DEPTH = BACKWARD ? GATES * SIZE : SIZE;
constexpr int ROWS = BACKWARD ? UNITS * SPLIT : UNITS * GATES;  // forward, a unit's gates are neighbours
constexpr int ROW_TILES = (ROWS + 15) / 16;  // the instruction multiplies 16 rows of weights
constexpr int WARPS = THREADS / 32;
constexpr int SUM_PITCH = ROW_TILES * 16 + 4;  // keeps a warp's stores in different banks
constexpr int SUMS = WARPS * 8 * SUM_PITCH;
constexpr int CELL_THREADS = (8 * UNITS + 31) / 32 * 32;

enum { EXCHANGE, WEIGHT, KEEP, GATE_VALUES, MORE_SAVED, OUTPUT, BIASES, STATE = BIASES + GATE_SETS, D_INPUT_GATES = BIASES };

// A 32-bit offset takes half the registers of a pointer, and the weights need them all.
template <typename T = float>
DEVICE T& at(const Matrix& m, int row, int column = 0) { return ((T*)m.data)[unsigned(row * int(m.pitch) + column)]; }

DEVICE float& saved(const Matrix* m, int row, int unit, int index) {
  return (&at(m[index < GATES ? GATE_VALUES : MORE_SAVED], row, unit))[(index < GATES ? index : index - GATES) * SIZE];
}

// One warp's share of the product. Within a chunk of 32, a thread takes 8 neighbours of both factors:
// not the order that the instruction names, but the same for both, and one wide load.
struct Product {
  unsigned weights[ROW_TILES][CHUNKS][2][4];
  uint4 operand[CHUNKS];
  int first;  // along the depth

  DEVICE Product(const Matrix& weight, int slice) {
    first = (slice % SPLIT * WARPS + threadIdx.x / 32) * CHUNKS * 32 + threadIdx.x % 4 * 8;
#pragma unroll
    for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        unsigned packed[2][4];
        read_rows(weight, slice / SPLIT * SPLIT * UNITS, row_tile * 16 + threadIdx.x % 32 / 4 * 2, first + chunk * 32, packed);
#pragma unroll
        for (int i = 0; i < 8; ++i) weights[row_tile][chunk][i / 4][i % 4] = packed[i % 2][i / 2];
      }
    }
  }

  // Eight values from `depth` on, of this row and the next.
  static DEVICE void read_rows(const Matrix& weight, int first_unit, int row, int depth, unsigned (*packed)[4]) {
    if (BACKWARD) {
      unsigned both[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool inside = row < ROWS && first_unit + row < SIZE && depth + i < DEPTH;
        both[i] = inside ? *(const unsigned*)(weight.row<bfloat>(depth + i) + first_unit + row) : 0;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        packed[0][i] = __byte_perm(both[2 * i], both[2 * i + 1], 0x5410);
        packed[1][i] = __byte_perm(both[2 * i], both[2 * i + 1], 0x7632);
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int unit = first_unit + (row + r) / GATES, gate = (row + r) % GATES;
      uint4 v = {};
      if (row + r < ROWS && unit < SIZE && depth < DEPTH) v = *(const uint4*)(weight.row<bfloat>(gate * SIZE + unit) + depth);
      packed[r][0] = v.x, packed[r][1] = v.y, packed[r][2] = v.z, packed[r][3] = v.w;
    }
  }

  DEVICE void request(const bfloat* start, bool wanted) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      operand[chunk] = uint4{};
      if (wanted && first + chunk * 32 < DEPTH) operand[chunk] = load_fresh(start + chunk * 32);
    }
  }

  DEVICE bool arrived() const {
    unsigned top = 0;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk)
      top = __vmaxu2(__vmaxu2(__vmaxu2(top, operand[chunk].x), operand[chunk].y), __vmaxu2(operand[chunk].z, operand[chunk].w));
    return top < 0xFFFF0000 && (top & 0xFFFF) != 0xFFFF;
  }

  DEVICE void multiply(float* sums) const {
    constexpr int CHAINS = ROW_TILES > 2 ? 1 : 2;  // enough independent sums to hide the instruction's latency
    float totals[ROW_TILES][CHAINS][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
      for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) warp_product(totals[row_tile][0], weights[row_tile][chunk][0], operand[chunk].x, operand[chunk].y);
#pragma unroll
      for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile)
        warp_product(totals[row_tile][CHAINS - 1], weights[row_tile][chunk][1], operand[chunk].z, operand[chunk].w);
    }
    float* own = sums + (threadIdx.x / 32 * 8 + threadIdx.x % 4 * 2) * SUM_PITCH + threadIdx.x % 32 / 4 * 2;
#pragma unroll
    for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile) {
#pragma unroll
      for (int sequence = 0; sequence < 2; ++sequence) {
        Group<float, 2> rows;
#pragma unroll
        for (int r = 0; r < 2; ++r)
          rows.at[r] = CHAINS == 1 ? totals[row_tile][0][sequence + 2 * r] : totals[row_tile][0][sequence + 2 * r] + totals[row_tile][CHAINS - 1][sequence + 2 * r];
        *(Group<float, 2>*)(own + sequence * SUM_PITCH + row_tile * 16) = rows;
      }
    }
  }
};

template <int COUNT>
DEVICE void add_warps(const float* sums, int sequence, int row, float* totals) {
  constexpr int WIDTH = COUNT % 4 == 0 ? 4 : 1;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) {
#pragma unroll
    for (int i = 0; i < COUNT; i += WIDTH) {
      const auto terms = *(const Group<float, WIDTH>*)(sums + (warp * 8 + sequence) * SUM_PITCH + row + i);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) totals[i + j] = warp ? totals[i + j] + terms.at[j] : terms.at[j];
    }
  }
}

// One (sequence, unit). `x` holds the formula's inputs, which are fetched a step ahead.
#if BACKWARD

struct Unit {
  enum { KEEP_NEXT, D_OUTPUT, PRODUCT, D_STATE, KEPT = D_STATE + STATES, INPUTS = KEPT + SAVED };
  const Matrix* m;
  int steps, sequences, sequence, unit;
  float x[INPUTS];

  DEVICE void begin() {
#pragma unroll
    for (int i = 0; i < KEPT; ++i) x[i] = 0;
    fetch(steps - 1);
    advance(-1);
  }

  DEVICE void fetch(int step) {
    const int row = step * sequences + sequence;
    if (step + 1 < steps) x[KEEP_NEXT] = at(m[KEEP], row + sequences);
    x[D_OUTPUT] = at(m[OUTPUT], row, unit);
#pragma unroll
    for (int i = 0; i < SAVED; ++i) x[KEPT + i] = saved(m, row, unit, i);
  }

  DEVICE void advance(int round) {
    const int step = steps - 2 - round, row = step * sequences + sequence;
    float y[STATES + GATE_SETS * GATES];
    traced::formula(x, y);
#pragma unroll
    for (int gate = 0; gate < GATES; ++gate)
      store_fresh(&at<bfloat>(m[EXCHANGE], row, unit) + gate * SIZE, narrow(y[STATES + (GATE_SETS - 1) * GATES + gate]));
#pragma unroll
    for (int gate = 0; gate < (GATE_SETS - 1) * GATES; ++gate) at<bfloat>(m[D_INPUT_GATES], row, gate * SIZE + unit) = narrow(y[STATES + gate]);
#pragma unroll
    for (int i = 0; i < STATES; ++i) x[D_STATE + i] = y[i];
    if (step) fetch(step - 1);
  }

  DEVICE void end() {}
};

#else

struct Unit {
  enum { KEEP_NOW, KEEP_NEXT, FROM_INPUT, PRODUCT = FROM_INPUT + GATES, BIAS = PRODUCT + GATES };
  enum { CARRIED = BIAS + GATE_SETS * GATES, INPUTS = CARRIED + STATES };
  const Matrix* m;
  int steps, sequences, sequence, unit;
  float x[INPUTS];

  DEVICE void begin() {
#pragma unroll
    for (int i = 0; i < GATE_SETS * GATES; ++i) x[BIAS + i] = at(m[BIASES + i / GATES], 0, i % GATES * SIZE + unit);
#pragma unroll
    for (int i = 0; i < STATES; ++i) x[CARRIED + i] = at(m[STATE + i], sequence, unit);
    x[KEEP_NEXT] = at(m[KEEP], sequence);
    store_fresh(&at<bfloat>(m[EXCHANGE], sequence, unit), __float_as_uint(x[KEEP_NEXT]) ? narrow(x[CARRIED]) : 0);
    fetch(0);
  }

  DEVICE void fetch(int step) {
    const int row = step * sequences + sequence;
    x[KEEP_NOW] = x[KEEP_NEXT];
    if (step + 1 < steps) x[KEEP_NEXT] = at(m[KEEP], row + sequences);
#pragma unroll
    for (int gate = 0; gate < GATES; ++gate) x[FROM_INPUT + gate] = saved(m, row, unit, gate);
  }

  DEVICE void advance(int step) {
    const int row = step * sequences + sequence;
    float y[2 + STATES + SAVED];
    traced::formula(x, y);
    if (step + 1 < steps) store_fresh(&at<bfloat>(m[EXCHANGE], row + sequences, unit), narrow(y[1]));
    if (ROUNDED) at<bfloat>(m[OUTPUT], row, unit) = narrow(y[0]);
    else at(m[OUTPUT], row, unit) = y[0];
#pragma unroll
    for (int i = 0; i < SAVED; ++i) saved(m, row, unit, i) = y[2 + STATES + i];
#pragma unroll
    for (int i = 0; i < STATES; ++i) x[CARRIED + i] = y[2 + i];
    if (step + 1 < steps) fetch(step + 1);
  }

  DEVICE void end() {
#pragma unroll
    for (int i = 0; i < STATES; ++i) at(m[STATE + i], sequence, unit) = x[CARRIED + i];
  }
};

#endif

#if SPLIT > 1
// Partial sums that the blocks of a cluster send each other. Each is tagged with its round in the same 64 bits,
// so it needs no fence. No block gets two rounds ahead of another.
struct TaggedSums {
  static constexpr int STRETCH = 8 * UNITS, SLOTS = 2 * TILES * SPLIT * STRETCH;
  Bits* slots;

  DEVICE Bits* from(int round, int tile, int sender) const { return slots + ((round % 2 * TILES + tile) * SPLIT + sender) * STRETCH; }

  DEVICE void send(const float* sums, int round, int tile, int rank) const {
    for (int i = threadIdx.x; i < 8 * ROWS; i += THREADS) {
      const int sequence = i / ROWS, row = i % ROWS;
      float total;
      add_warps<1>(sums, sequence, row, &total);
      store_in_block(row / UNITS, from(round, tile, rank) + sequence * UNITS + row % UNITS, Bits(round + 1) << 32 | __float_as_uint(total));
    }
  }

  DEVICE float collect(int round, int tile, int place) const {
    for (unsigned turns = 0;; keep_waiting(turns)) {
      float total = 0;
      bool complete = true;
#pragma unroll
      for (int sender = 0; sender < SPLIT; ++sender) {
        const Bits tagged = *(volatile Bits*)(from(round, tile, sender) + place);
        complete &= unsigned(tagged >> 32) == unsigned(round + 1);
        total += __uint_as_float(unsigned(tagged));
      }
      if (complete) return total;
    }
  }
};
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1) NAME(const __grid_constant__ Arguments args) {
  const int steps = args.numbers[0], sequences = args.numbers[1], slice = blockIdx.x % SLICES;
  const int first_sequence = args.numbers[2] + blockIdx.x / SLICES * args.numbers[4];
  const int end_sequence = min(args.numbers[3], first_sequence + args.numbers[4]);
  const int rounds = BACKWARD ? steps - 1 : steps;
  float* sums = (float*)shared_memory();

  const int own_tile = threadIdx.x / CELL_THREADS, place = threadIdx.x % CELL_THREADS;
  Unit unit = {args.matrices, steps, sequences, first_sequence + own_tile * 8 + place / UNITS, slice * UNITS + place % UNITS};
  const bool active = own_tile < TILES && place < 8 * UNITS && unit.sequence < end_sequence && unit.unit < SIZE;
  Product product(args.matrices[WEIGHT], slice);
  if (active) unit.begin();
#if SPLIT > 1
  const TaggedSums partials = {(Bits*)(sums + 2 * SUMS)};
  for (int i = threadIdx.x; i < TaggedSums::SLOTS; i += THREADS) partials.slots[i] = 0;
  cluster_barrier();
#endif

  const auto request = [&](int round, int tile) {
    const int step = BACKWARD ? steps - 1 - round : round, sequence = first_sequence + tile * 8 + threadIdx.x % 32 / 4;
    product.request(&at<bfloat>(args.matrices[EXCHANGE], step * sequences + sequence, product.first), sequence < end_sequence && round < rounds);
  };
  if (EARLY) request(0, 0);
  int turn = 0;  // alternate halves of `sums`, so that one barrier a tile is enough
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
#pragma unroll 1
    for (int tile = 0; tile < TILES; ++tile, turn ^= 1) {
      if (!EARLY) request(round, tile);
      for (unsigned turns = 0; !product.arrived(); keep_waiting(turns)) request(round, tile);
      __syncwarp();
      product.multiply(sums + turn * SUMS);
      if (EARLY) request(tile + 1 < TILES ? round : round + 1, tile + 1 < TILES ? tile + 1 : 0);
      __syncthreads();
#if SPLIT > 1
      partials.send(sums + turn * SUMS, round, tile, slice % SPLIT);
      __syncwarp();
      // A block with no units listens too. Otherwise nothing might stop it overwriting unread sums.
      if ((active || threadIdx.x == 0) && tile == own_tile) unit.x[Unit::PRODUCT] = partials.collect(round, tile, place);
#endif
      if (active && tile == own_tile) {
#if SPLIT == 1
        constexpr int COUNT = BACKWARD ? 1 : GATES;
        add_warps<COUNT>(sums + turn * SUMS, place / UNITS, place % UNITS * COUNT, unit.x + Unit::PRODUCT);
#endif
        unit.advance(round);
      }
      if (PAUSE) __syncthreads();
    }
  }
  if (active) unit.end();
#if SPLIT > 1
  cluster_barrier();  // a block's shared memory must outlive the sums sent to it
#endif
}
