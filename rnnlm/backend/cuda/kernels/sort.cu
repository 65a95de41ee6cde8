// A stable sort of a few thousand keys: each thread counts the keys that come before its own.
// Matrices: order, inverse, keys. Numbers: rows.

KERNEL NAME(const Arguments args) {
  const Matrix& keys = args.matrices[2];
  const int row = blockIdx.x * THREADS + threadIdx.x, rows = args.numbers[0];
  if (row >= rows) return;
  const unsigned key = *keys.row<unsigned>(row);
  int place = 0;
#pragma unroll 8
  for (int other = 0; other < rows; ++other) place += *keys.row<unsigned>(other) < key + (other < row);
  *args.matrices[0].row<int>(place) = row;
  *args.matrices[1].row<int>(row) = place;
}
