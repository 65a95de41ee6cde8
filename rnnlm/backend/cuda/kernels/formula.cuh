// A formula on WIDTH neighbouring elements.
// Matrices: OUTPUTS outputs, the inputs, and for Rows their ids and count. The kernel may have OTHERS after them.
// Numbers: rows, columns.
// ROUNDED, BROADCAST and INDEXED have a bit for each matrix that is bfloat16, has one column, or is Rows.

constexpr int INPUTS = MATRICES - OTHERS - OUTPUTS - (INDEXED ? 2 : 0);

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

DEVICE void apply(const Arguments& args, int row, int column) {
  Group<float, WIDTH> results[OUTPUTS];
  evaluate(args, row, column, results);
#pragma unroll
  for (int k = 0; k < OUTPUTS; ++k) store(args.matrices[k], Bits(ROUNDED) >> k & 1, row_of(args, k, row), column, args.numbers[1] - column, results[k]);
}
