// Matrices: table, ids, rows, and the order, inverse and runs of sort.cu. Numbers: rows, columns.
// The block of an id's first row adds up all its rows, in order: atomic adds would not repeat bit for bit.

constexpr int AHEAD = 16;

KERNEL NAME(const Arguments args) {
  await_earlier_launches();
  const Matrix &table = args.matrices[0], &rows = args.matrices[2];
  const int own = blockIdx.x, columns = args.numbers[1];
  const unsigned id = *args.matrices[1].row<unsigned>(own);
  const int place = *args.matrices[4].row<int>(own), run = *args.matrices[5].row<int>(own);
  if (!run) return;
  const int* order = args.matrices[3].row<int>(place);
  for (int column = threadIdx.x * WIDTH; column < columns; column += THREADS * WIDTH) {
    const int count = columns - column;
    const auto before = load<WIDTH>(table, false, id, column, ACCUMULATE ? count : 0);
    auto total = load<WIDTH>(rows, false, own, column, count);
    for (int first = 1; first < run; first += AHEAD) {
      int sources[AHEAD];
      Group<float, WIDTH> terms[AHEAD];
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) sources[k] = order[min(first + k, run - 1)];
#pragma unroll
      for (int k = 0; k < AHEAD; ++k) terms[k] = *(const Group<float, WIDTH>*)(rows.row<float>(sources[k]) + column);
#pragma unroll
      for (int i = 0; i < AHEAD * WIDTH; ++i) total.at[i % WIDTH] += first + i / WIDTH < run ? terms[i / WIDTH].at[i % WIDTH] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) total.at[i] += before.at[i];
    store(table, false, id, column, count, total);
  }
}
