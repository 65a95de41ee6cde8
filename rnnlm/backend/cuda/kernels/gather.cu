// Matrices: out, table, ids. Numbers: rows, columns.

KERNEL NAME(const Arguments args) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, columns = args.numbers[1];
  const int row = index / columns, column = index % columns;
  if (row >= args.numbers[0]) return;
  const unsigned id = *args.matrices[2].row<unsigned>(row);
  args.matrices[0].row<ELEMENT>(row)[column] = args.matrices[1].row<ELEMENT>(id)[column];
}
