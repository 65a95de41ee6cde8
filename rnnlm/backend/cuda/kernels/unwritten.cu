// Marks a bfloat16 matrix as not yet written, for persistent.cu, and keeps its padding zero.
// Numbers: rows, columns.

KERNEL NAME(const Arguments args) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, columns = args.numbers[1], groups = (columns + 7) / 8;
  const int row = index / groups, column = index % groups * 8;
  if (row >= args.numbers[0]) return;
  Group<bfloat, 8> marks;
#pragma unroll
  for (int i = 0; i < 8; ++i) marks.at[i] = column + i < columns ? 0xFFFF : 0;
  *(Group<bfloat, 8>*)(args.matrices[0].row<bfloat>(row) + column) = marks;
}
