// A recurrent layer's whole window, forward or BACKWARD, in one launch, with the weights in the registers of the
// whole card.
//
// A block owns UNITS units of TILES tiles of 8 sequences. For each step and tile, its first PRODUCT_WARPS warps each
// multiply a stretch of the operand (the last h, or the next step's gate gradients), and leave their sums in shared
// memory. The other warps have a thread for each (sequence, unit), which applies the cell's formula and publishes
// its part of the next operand. There is no grid barrier: the operand starts out as 0xFFFF, and readers wait until
// it is not. Tiles are independent, so one is multiplied while another's values cross the chip.
//
// The backward operand is GATES times longer. SPLIT blocks of a cluster can share it, each taking a stretch
// for all the cluster's units and sending the sums to their owners.
//
// Numbers: steps, sequences, this launch's first sequence, its end sequence, sequences for each group of blocks.

#include "weights.cuh"
#include "recurrence.cuh"

constexpr int DEPTH = BACKWARD ? GATES * SIZE : SIZE;
constexpr int OWN_SUMS = BACKWARD ? 1 : GATES;  // for each unit
constexpr int ROWS = UNITS * SPLIT * OWN_SUMS;
constexpr int ROW_TILES = (ROWS + 15) / 16;
constexpr int SUM_PITCH = ROW_TILES * 16 + 4;  // keeps a warp's stores in different banks
constexpr int CELLS = 8 * UNITS;
static_assert(THREADS == 32 * PRODUCT_WARPS + CELLS);

struct alignas(16) Shared {
  float sums[2][PRODUCT_WARPS][8 * SUM_PITCH];  // used in turn, so that one barrier a tile is enough
#if SPLIT > 1
  // From the cluster's blocks. Each sum is tagged with its turn in the same 64 bits, so it needs no fence.
  Bits terms[2][SPLIT][OWN_SUMS][CELLS];
#endif
};

// What a block works on.
struct Share {
  const Matrix* m;
  int steps, sequences, first_sequence, end_sequence, slice;

  DEVICE int rounds() const { return BACKWARD ? steps - 1 : steps; }
};

// A warp's stretch of one tile's operand.
struct Operand {
  uint4 chunks[CHUNKS];

  DEVICE void request(const Share& share, int first, int round, int tile) {
    const int step = BACKWARD ? share.steps - 1 - round : round, sequence = share.first_sequence + tile * 8 + threadIdx.x % 32 / 4;
    const bfloat* start = &at<bfloat>(share.m[EXCHANGE], step * share.sequences + sequence, first);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      chunks[chunk] = uint4{};
      if (sequence < share.end_sequence && round < share.rounds() && first + chunk * 32 < DEPTH) chunks[chunk] = load_fresh(start + chunk * 32);
    }
  }

  DEVICE bool arrived() const {
    unsigned top = 0;
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) top = __vmaxu2(__vmaxu2(__vmaxu2(top, chunks[i].x), chunks[i].y), __vmaxu2(chunks[i].z, chunks[i].w));
    return top < 0xFFFF0000 && (top & 0xFFFF) != 0xFFFF;
  }
};

// EARLY says when the next tile is requested: 0 when it is needed, 1 after this one's product, 2 before it.
DEVICE void run_products(const Share& share, Shared& shared) {
  const int warp = threadIdx.x / 32, first_unit = share.slice / SPLIT * SPLIT * UNITS;
  const int first = (share.slice % SPLIT * PRODUCT_WARPS + warp) * CHUNKS * 32 + Fragment::own_depth();
  Weights<ROW_TILES, CHUNKS, SPILLED_FRAGMENTS> weights(&shared + 1);
#pragma unroll
  for (int i = 0; i < ROW_TILES * CHUNKS; ++i) {
    const int row = i / CHUNKS * 16 + Fragment::own_row(), depth = first + i % CHUNKS * 32;
    const int count = row < ROWS && first_unit + row < SIZE ? DEPTH - depth : 0;
    const Matrix& weight = share.m[WEIGHT];
    weights.set(i / CHUNKS, i % CHUNKS, BACKWARD ? Fragment::of_columns(weight, first_unit + row, depth, count) : read_gates(weight, first_unit, UNITS * SPLIT, row, depth));
  }
  Operand upcoming;
  if (EARLY) upcoming.request(share, first, 0, 0);
#pragma unroll 1
  for (int turn = 0; turn < share.rounds() * TILES; ++turn) {
    if (!EARLY) upcoming.request(share, first, turn / TILES, turn % TILES);
    for (unsigned tries = 0; !upcoming.arrived(); keep_waiting(tries)) upcoming.request(share, first, turn / TILES, turn % TILES);
    __syncwarp();
    const Operand operand = upcoming;
    if (EARLY == 2) upcoming.request(share, first, (turn + 1) / TILES, (turn + 1) % TILES);
    weights.multiply_into(operand.chunks, 1, shared.sums[turn % 2][warp], SUM_PITCH);
    if (EARLY == 1) upcoming.request(share, first, (turn + 1) / TILES, (turn + 1) % TILES);
    block_barrier();
    if (PAUSE) block_barrier();
  }
}

// A cell's sums over the whole depth. No block of a cluster gets two turns ahead of another.
DEVICE void collect_sums(Shared& shared, int turn, int rank, int cell, float* totals) {
  const float* sums = shared.sums[turn % 2][0] + cell / UNITS * SUM_PITCH + cell % UNITS * OWN_SUMS;
#if SPLIT == 1
  add_shares<PRODUCT_WARPS, OWN_SUMS>(sums, 8 * SUM_PITCH, totals);
#else
  float terms[SPLIT][OWN_SUMS];
#pragma unroll
  for (int owner = 0; owner < SPLIT; ++owner) add_shares<PRODUCT_WARPS, OWN_SUMS>(sums + owner * UNITS * OWN_SUMS, 8 * SUM_PITCH, terms[owner]);
#pragma unroll
  for (int i = 0; i < SPLIT * OWN_SUMS; ++i)
    store_in_block(i / OWN_SUMS, &shared.terms[turn % 2][rank][i % OWN_SUMS][cell], Bits(turn + 1) << 32 | __float_as_uint(terms[i / OWN_SUMS][i % OWN_SUMS]));
  for (unsigned tries = 0;; keep_waiting(tries)) {
    bool complete = true;
#pragma unroll
    for (int i = 0; i < SPLIT * OWN_SUMS; ++i) {
      const Bits tagged = *(volatile Bits*)&shared.terms[turn % 2][i / OWN_SUMS][i % OWN_SUMS][cell];
      complete &= unsigned(tagged >> 32) == unsigned(turn + 1);
      totals[i % OWN_SUMS] = (i < OWN_SUMS ? 0 : totals[i % OWN_SUMS]) + __uint_as_float(unsigned(tagged));
    }
    if (complete) break;
  }
  __syncwarp();
#endif
}

DEVICE void advance(Unit& unit, int step) {
  unit.compute();
  unit.store(step);
  unit.fetch(BACKWARD ? step - 1 : step + 1);
#if FETCH_MARKS
  // The marks may have left the cache since they were made, and readers would then wait for memory.
  const int soon = BACKWARD ? step - 2 : step + 3;
#pragma unroll
  for (int part = 0; part < DEPTH; part += SIZE)
    if (soon >= 0 && soon < unit.steps) bring_into_l2(&at<bfloat>(unit.m[EXCHANGE], soon * unit.sequences + unit.sequence, unit.unit) + part);
#endif
}

DEVICE void run_cells(const Share& share, Shared& shared) {
  const int cell = threadIdx.x - 32 * PRODUCT_WARPS;
  Unit units[TILES];
  const auto active = [&](int tile) { return units[tile].sequence < share.end_sequence && units[tile].unit < SIZE; };
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    units[tile] = {share.m, share.steps, share.sequences, share.first_sequence + tile * 8 + cell / UNITS, share.slice * UNITS + cell % UNITS};
    if (active(tile)) units[tile].begin();
  }
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
    if (BACKWARD && active(tile)) advance(units[tile], share.steps - 1);
#pragma unroll 1
  for (int round = 0; round < share.rounds(); ++round) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      block_barrier();
      collect_sums(shared, round * TILES + tile, share.slice % SPLIT, cell, units[tile].x + Unit::PRODUCT);
      if (active(tile)) advance(units[tile], BACKWARD ? share.steps - 2 - round : round);
      if (PAUSE) block_barrier();
    }
  }
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
    if (active(tile)) units[tile].end();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) NAME(const __grid_constant__ Arguments args) {
  const int first_sequence = args.numbers[2] + blockIdx.x / SLICES * args.numbers[4];
  const int end_sequence = min(args.numbers[3], first_sequence + args.numbers[4]);
  const Share share = {args.matrices, args.numbers[0], args.numbers[1], first_sequence, end_sequence, int(blockIdx.x % SLICES)};
  Shared& shared = *(Shared*)shared_memory();
#if SPLIT > 1
  for (int i = threadIdx.x; i < sizeof shared.terms / sizeof(Bits); i += THREADS) ((Bits*)shared.terms)[i] = 0;
  cluster_barrier();
#endif
  await_earlier_launches();
  if (threadIdx.x < 32 * PRODUCT_WARPS) run_products(share, shared);
  else run_cells(share, shared);
}
