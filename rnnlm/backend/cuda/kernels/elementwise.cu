// A formula over every element: stored, or with AXIS defined, summed along it.

constexpr int OTHERS = 0;

#include "formula.cuh"

#ifndef AXIS

KERNEL NAME(const Arguments args) {
  await_earlier_launches();
  const int rows = row_count(args), columns = args.numbers[1];
  const unsigned groups = (columns + WIDTH - 1) / WIDTH, index = blockIdx.x * THREADS + threadIdx.x;
  const int row = index / groups, column = index % groups * WIDTH;
  if (row < rows) apply(args, row, column);
}

#else

// A block is ACROSS threads wide, and takes whole rows (axis 1), or else a share of some columns' rows (axis 0).
// The third number counts those shares, each of which has a row of the output.
KERNEL NAME(const Arguments args) {
  await_earlier_launches();
  constexpr int DOWN = THREADS / ACROSS;
  const int rows = row_count(args), columns = args.numbers[1];
  const int across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;
  const int shares = AXIS == 0 ? args.numbers[2] : 1, share = blockIdx.x % shares;
  const int first_row = (AXIS == 0 ? share : blockIdx.x) * DOWN + down;
  const int first_column = (AXIS == 0 ? blockIdx.x / shares * ACROSS + across : across) * WIDTH;
  Group<float, WIDTH> totals = {};
  if (first_row < rows && first_column < columns) {
#pragma unroll 4
    for (int at = AXIS == 0 ? first_row : first_column; at < (AXIS == 0 ? rows : columns); at += AXIS == 0 ? shares * DOWN : ACROSS * WIDTH) {
      const int column = AXIS == 0 ? first_column : at;
      Group<float, WIDTH> terms;
      evaluate(args, AXIS == 0 ? at : first_row, column, &terms);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) totals.at[AXIS == 0 ? i : 0] += column + i < columns ? terms.at[i] : 0.0f;
    }
  }
#pragma unroll
  for (int i = 0; i < (AXIS == 0 ? WIDTH : 1); ++i) {
    const float total = AXIS == 0 ? combine<ACROSS, THREADS>(totals.at[i]) : combine<1, ACROSS>(totals.at[i]);
    if (AXIS == 0 ? down == 0 && first_column + i < columns : across == 0 && first_row < rows) {
      float& out = AXIS == 0 ? args.matrices[0].row<float>(share)[first_column + i] : *args.matrices[0].row<float>(first_row);
      out = ACCUMULATE ? out + total : total;
    }
  }
}

#endif
