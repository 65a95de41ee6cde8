// out = a @ b for a time step's few rows and a small weight b, and then a formula if OUTPUTS is defined.
// A block takes 8 rows and 16 columns, and its warps share the DEPTH. The weights are fetched while the launch
// before this one still runs, so they must be older than it.
// Matrices: the formula's, out, a, b. Numbers: rows, columns.

constexpr int OTHERS = 3, SUM_PITCH = 20;

#include "weights.cuh"
#ifdef OUTPUTS
#include "formula.cuh"
#endif

constexpr int CHUNKS = (DEPTH + 32 * WARPS - 1) / (32 * WARPS);

KERNEL NAME(const Arguments args) {
  const Matrix &out = args.matrices[MATRICES - 3], &a = args.matrices[MATRICES - 2], &b = args.matrices[MATRICES - 1];
  const int rows = args.numbers[0], columns = args.numbers[1], across = (columns + 15) / 16;
  const int first_row = blockIdx.x / across * 8, first_column = blockIdx.x % across * 16;
  const int warp = threadIdx.x / 32, first = warp * CHUNKS * 32 + Fragment::own_depth();
  Weights<1, CHUNKS> weights;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int column = first_column + Fragment::own_row(), depth = first + chunk * 32;
    const auto stored = [&](int column) { return column < columns && depth < DEPTH ? column : -1; };
    if (TRANSPOSED) weights.set(0, chunk, Fragment::of_rows(b, stored(column), stored(column + 1), depth));
    else weights.set(0, chunk, Fragment::of_columns(b, column, depth, column < columns ? DEPTH - depth : 0));
  }
  await_earlier_launches();

  uint4 operand[CHUNKS];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int row = first_row + threadIdx.x % 32 / 4, depth = first + chunk * 32;
    operand[chunk] = row < rows && depth < DEPTH ? *(const uint4*)(a.row<bfloat>(row) + depth) : uint4{};
  }
  const int row = first_row + threadIdx.x / 16, column = first_column + threadIdx.x % 16;
  const bool active = threadIdx.x < 128 && row < rows && column < columns;
  float total = ACCUMULATE && active ? load<1>(out, ROUNDED_PRODUCT, row, column, 1).at[0] : 0;
  float* sums = (float*)shared_memory();
  weights.multiply_into(operand, 1, sums + warp * 8 * SUM_PITCH, SUM_PITCH);
  __syncthreads();
  if (!active) return;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) total += sums[(other * 8 + threadIdx.x / 16) * SUM_PITCH + threadIdx.x % 16];
  put(out, ROUNDED_PRODUCT, row, column, total);
#ifdef OUTPUTS
  apply(args, row, column);
#endif
}
