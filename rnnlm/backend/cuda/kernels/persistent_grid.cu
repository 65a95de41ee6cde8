// A recurrent layer's whole window, forward or BACKWARD, in one launch, with the weights in the registers of the
// whole card.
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

#include "weights.cuh"
#include "recurrence.cuh"

constexpr int DEPTH = BACKWARD ? GATES * SIZE : SIZE;
constexpr int ROWS = BACKWARD ? UNITS * SPLIT : UNITS * GATES;
constexpr int ROW_TILES = (ROWS + 15) / 16;
constexpr int SUM_PITCH = ROW_TILES * 16 + 4;  // keeps a warp's stores in different banks
constexpr int SUMS = WARPS * 8 * SUM_PITCH;
constexpr int CELL_THREADS = (8 * UNITS + 31) / 32 * 32;

// One warp's share of the product: all the block's rows, over a stretch of the depth.
struct Product {
  Weights<ROW_TILES, CHUNKS> weights;
  uint4 operand[CHUNKS];
  int first;  // along the depth

  DEVICE Product(const Matrix& weight, int slice) {
    first = (slice % SPLIT * WARPS + threadIdx.x / 32) * CHUNKS * 32 + Fragment::own_depth();
#pragma unroll
    for (int i = 0; i < ROW_TILES * CHUNKS; ++i) {
      const int first_unit = slice / SPLIT * SPLIT * UNITS, row = i / CHUNKS * 16 + Fragment::own_row(), depth = first + i % CHUNKS * 32;
      const int count = row < ROWS && first_unit + row < SIZE ? DEPTH - depth : 0;
      weights.set(i / CHUNKS, i % CHUNKS, BACKWARD ? Fragment::of_columns(weight, first_unit + row, depth, count) : read_gates(weight, first_unit, UNITS, row, depth));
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

  DEVICE void multiply(float* sums) const { weights.multiply_into(operand, 1, sums + threadIdx.x / 32 * 8 * SUM_PITCH, SUM_PITCH); }
};

template <int COUNT>
DEVICE void add_warps(const float* sums, int sequence, int row, float* totals) {
  add_shares<WARPS, COUNT>(sums + sequence * SUM_PITCH + row, 8 * SUM_PITCH, totals);
}

DEVICE void advance(Unit& unit, int step) {
  unit.compute();
  unit.store(step);
  unit.fetch(BACKWARD ? step - 1 : step + 1);
}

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
  await_earlier_launches();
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
  if (active && BACKWARD) advance(unit, steps - 1);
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
        advance(unit, BACKWARD ? steps - 2 - round : round);
      }
      if (PAUSE) __syncthreads();
    }
  }
  if (active) unit.end();
#if SPLIT > 1
  cluster_barrier();  // a block's shared memory must outlive the sums sent to it
#endif
}
