// A formula over every element: stored, or with AXIS defined, summed along it.
// Matrices: OUTPUTS outputs, the inputs, and for Rows their ids and count. Numbers: rows, columns.
// ROUNDED, BROADCAST and INDEXED have a bit for each matrix that is bfloat16, has one column, or is Rows.

constexpr int INPUTS = MATRICES - OUTPUTS - (INDEXED ? 2 : 0);

DEVICE int row_count(const Arguments& args) { return INDEXED ? *args.matrices[MATRICES - 1].row<int>(0) : args.numbers[0]; }

DEVICE int row_of(const Arguments& args, int matrix, int row) {
  return Bits(INDEXED) >> matrix & 1 ? *args.matrices[OUTPUTS + INPUTS].row<int>(row) : row;
}

DEVICE void evaluate(const Arguments& args, int row, int column, Group<float, WIDTH>* results) {
  Group<float, WIDTH> inputs[INPUTS + 1];
#pragma unroll
  for (int k = 0; k < INPUTS; ++k) {
    const Matrix& m = args.matrices[OUTPUTS + k];
    const bool rounded = Bits(ROUNDED) >> (OUTPUTS + k) & 1;
    const int own_row = row_of(args, OUTPUTS + k, row);
    if (Bits(BROADCAST) >> (OUTPUTS + k) & 1) {
      const float value = load<1>(m, rounded, own_row, 0, 1).at[0];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) inputs[k].at[i] = value;
    } else {
      inputs[k] = load<WIDTH>(m, rounded, own_row, column, args.numbers[1] - column);
    }
  }
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    float x[INPUTS + 1], y[OUTPUTS];
#pragma unroll
    for (int k = 0; k < INPUTS; ++k) x[k] = inputs[k].at[i];
    traced::formula(x, y);
#pragma unroll
    for (int k = 0; k < OUTPUTS; ++k) results[k].at[i] = y[k];
  }
}

#ifndef AXIS

KERNEL NAME(const Arguments args) {
  const int rows = row_count(args), columns = args.numbers[1];
  const unsigned groups = (columns + WIDTH - 1) / WIDTH, index = blockIdx.x * THREADS + threadIdx.x;
  const int row = index / groups, column = index % groups * WIDTH;
  if (row >= rows) return;
  Group<float, WIDTH> results[OUTPUTS];
  evaluate(args, row, column, results);
#pragma unroll
  for (int k = 0; k < OUTPUTS; ++k) store(args.matrices[k], Bits(ROUNDED) >> k & 1, row_of(args, k, row), column, columns - column, results[k]);
}

#else

// A block is ACROSS threads wide, and takes whole rows (axis 1), or else a share of some columns' rows (axis 0).
// The third number counts those shares, each of which has a row of the output.
KERNEL NAME(const Arguments args) {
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
