// A recurrent layer's whole window, forward or BACKWARD, in one launch, for weights that fit in the registers of a
// cluster. Each cluster of SLICES blocks has a copy of them, and TILES tiles of sequences. Its blocks write into
// each other's shared memory, which takes a fraction of the time of a trip through L2.
//
// A block has the weights of its own units' gates. Forward, it sends its part of h to every block. Backward, it
// multiplies its own gates' gradients, and sends every block a term of that block's part of h's gradient.
// No block can get two steps ahead of another, so two buffers are enough.
//
// Numbers: steps, sequences.

#include "weights.cuh"
#include "recurrence.cuh"

static_assert(THREADS == 8 * UNITS && UNITS % 16 == 0 && GATES <= 4);

// A warp has ROW_TILES by CHUNKS fragments. Forward, ROW_TILES warps share the depth, so each reads less of h.
constexpr int SHARES = BACKWARD ? 1 : ROW_TILES;
constexpr int SUM_PITCH = 4 * UNITS + 4;  // keeps a warp's stores in different banks

// A chunk is 32 of the depth for each of 8 sequences, so that a warp reads it in one piece.
struct alignas(16) Operand {
  uint4 chunks[SHARES * CHUNKS][32];

  DEVICE bfloat& at(int sequence, int depth) { return ((bfloat*)chunks[depth / 32])[sequence * 32 + depth % 32]; }
};

struct Tile {
  Operand operands[2];
#if BACKWARD
  alignas(16) float terms[2][SLICES][THREADS];
#else
  alignas(16) float sums[SHARES][8 * SUM_PITCH];
  alignas(16) bfloat h[THREADS];
#endif
  Bits arrivals[2];

  DEVICE void receive(int round) {
    if (threadIdx.x == 0) expect_bytes(&arrivals[round % 2], SLICES * THREADS * (BACKWARD ? 4 : 2));
    for (unsigned turns = 0; !bytes_arrived(&arrivals[round % 2], round / 2 % 2);) keep_waiting(turns);
  }
};

#if !BACKWARD
// Eight threads pool their values, and each sends them to other blocks.
DEVICE void send_h(Tile& tile, int round, int slice, bfloat value) {
  tile.h[threadIdx.x] = value;
  __syncwarp();
  const int first = threadIdx.x / 8 * 8;
  const uint4 eight = *(const uint4*)(tile.h + first);
  bfloat* place = &tile.operands[round % 2].at(first / UNITS, slice * UNITS + first % UNITS);
#pragma unroll
  for (int block = 0; block < SLICES; block += 8)
    if (block + threadIdx.x % 8 < SLICES) send_to_block(block + threadIdx.x % 8, place, eight, &tile.arrivals[round % 2]);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1) NAME(const __grid_constant__ Arguments args) {
  const int steps = args.numbers[0], sequences = args.numbers[1], slice = blockIdx.x % SLICES;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // Backward, threads are in the order in which the tensor cores leave their terms.
  const int own_sequence = BACKWARD ? threadIdx.x / (2 * UNITS) * 2 + threadIdx.x % 2 : threadIdx.x / UNITS;
  const int own_unit = BACKWARD ? threadIdx.x / 2 % UNITS : threadIdx.x % UNITS;
  Tile* tiles = (Tile*)shared_memory();
  constexpr int PIECES = sizeof tiles->operands / sizeof(uint4);
  for (int i = threadIdx.x; i < TILES * PIECES; i += THREADS) ((uint4*)tiles[i / PIECES].operands)[i % PIECES] = uint4{};
  if (threadIdx.x < 2 * TILES) prepare_arrivals(&tiles[threadIdx.x / 2].arrivals[threadIdx.x % 2]);
  cluster_barrier();
  await_earlier_launches();

  Weights<ROW_TILES, CHUNKS, SPILLED_FRAGMENTS> weights(tiles + TILES);
  const int share = warp % SHARES;
#pragma unroll
  for (int i = 0; i < ROW_TILES * CHUNKS; ++i) {
    const int row_tile = i / CHUNKS, chunk = i % CHUNKS, depth = (share * CHUNKS + chunk) * 32 + Fragment::own_depth();
    const int row = (BACKWARD ? row_tile * WARPS + warp : warp - share + row_tile) * 16 + Fragment::own_row();
    const int gate = depth / UNITS, unit = slice * UNITS + depth % UNITS;
    if (BACKWARD) weights.set(row_tile, chunk, Fragment::of_columns(args.matrices[WEIGHT], row, gate * SIZE + unit, gate < GATES && row < SIZE ? SIZE - unit : 0));
    else weights.set(row_tile, chunk, read_gates(args.matrices[WEIGHT], slice * UNITS, UNITS, row, depth));
  }
  Unit units[TILES];
  bool active[TILES];
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    units[t] = {args.matrices, steps, sequences, int(blockIdx.x / SLICES * TILES + t) * 8 + own_sequence, slice * UNITS + own_unit};
    active[t] = units[t].sequence < sequences && units[t].unit < SIZE;
    if (active[t]) units[t].begin();
#if !BACKWARD
    send_h(tiles[t], 0, slice, active[t] ? units[t].operand() : 0);
#endif
  }

#pragma unroll 1
  for (int round = 0; round < steps; ++round) {
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      Tile& tile = tiles[t];
      Unit& unit = units[t];
      Operand& operand = tile.operands[round % 2];
#if BACKWARD
      const int step = steps - 1 - round;
      if (round) {
        tile.receive(round - 1);
        float totals[2] = {};
#pragma unroll
        for (int block = 0; block < SLICES; ++block) totals[block % 2] += tile.terms[(round - 1) % 2][block][threadIdx.x];
        unit.x[Unit::PRODUCT] = totals[0] + totals[1];
      }
      unit.compute();
      if (active[t]) {
#pragma unroll
        for (int gate = 0; gate < GATES; ++gate) operand.at(own_sequence, gate * UNITS + own_unit) = unit.operand(gate);
        unit.fetch(step - 1);
      }
      __syncthreads();
      if (step) {
        Group<float, 4> sums[ROW_TILES];
        weights.multiply(operand.chunks[0] + lane, 32, sums);
#pragma unroll
        for (int i = 0; i < ROW_TILES; ++i) {
          const int row = (i * WARPS + warp) * 16 + Fragment::own_row();
          float* place = &tile.terms[round % 2][slice][(lane % 4 * UNITS + row % UNITS) * 2];
          if (row < SLICES * UNITS) send_to_block(row / UNITS, place, *(const uint4*)&sums[i], &tile.arrivals[round % 2]);
        }
      }
      if (active[t]) unit.store(step);
#else
      tile.receive(round);
      __syncwarp();
      const int first_row = (warp - share) * 16;
      if (first_row < UNITS * GATES) weights.multiply_into(operand.chunks[share * CHUNKS] + lane, 32, tile.sums[share] + first_row, SUM_PITCH);
      __syncthreads();
      add_shares<SHARES, GATES>(tile.sums[0] + own_sequence * SUM_PITCH + own_unit * GATES, 8 * SUM_PITCH, unit.x + Unit::PRODUCT);
      unit.compute();
      if (round + 1 < steps) send_h(tile, round + 1, slice, active[t] ? unit.operand() : 0);
      if (active[t]) unit.fetch(round + 1), unit.store(round);
#endif
    }
  }
#pragma unroll
  for (int t = 0; t < TILES; ++t)
    if (active[t]) units[t].end();
}
