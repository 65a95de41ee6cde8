// A stable sort of some thousands of keys: a warp counts the keys that come before its own.
// Matrices: order, inverse, runs, keys. Numbers: rows. A row's run counts its key's rows if it is their first, else 0.

KERNEL NAME(const Arguments args) {
  await_earlier_launches();
  const Matrix& keys = args.matrices[3];
  const int row = (blockIdx.x * THREADS + threadIdx.x) / 32, rows = args.numbers[0];
  if (row >= rows) return;
  const unsigned key = *keys.row<unsigned>(row);
  int smaller = 0, equal = 0, earlier = 0;
#pragma unroll 8
  for (int other = threadIdx.x % 32; other < rows; other += 32) {
    const unsigned value = *keys.row<unsigned>(other);
    smaller += value < key, equal += value == key, earlier += value == key && other < row;
  }
  const int place = combine<1, 32>(smaller + earlier), run = combine<1, 32>(equal);
  const bool first = combine<1, 32>(earlier) == 0;
  if (threadIdx.x % 32) return;
  *args.matrices[0].row<int>(place) = row;
  *args.matrices[1].row<int>(row) = place;
  *args.matrices[2].row<int>(row) = first ? run : 0;
}
