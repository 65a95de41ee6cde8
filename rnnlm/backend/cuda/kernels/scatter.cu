// Matrices: table, ids, rows. Numbers: rows, columns.
// The blocks of an id's first row add up all its rows, in order: atomic adds would not repeat bit for bit.

KERNEL NAME(const Arguments args) {
  constexpr int SPAN = 4 * THREADS, WORDS = SPAN / 32;
  const Matrix &ids = args.matrices[1], &rows = args.matrices[2];
  const int count = args.numbers[0], columns = args.numbers[1];
  const int own = blockIdx.x % count, column = blockIdx.x / count * THREADS + threadIdx.x;
  const unsigned id = *ids.row<unsigned>(own);
  unsigned* votes = (unsigned*)shared_memory();
  int* matches = (int*)(votes + WORDS);
  float total = 0;
  for (int start = 0; start < count; start += SPAN) {
    bool same[4];
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int row = start + part * THREADS + threadIdx.x;
      same[part] = row < count && *ids.row<unsigned>(row) == id;
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const unsigned word = ballot(same[part]);
      if (threadIdx.x % 32 == 0) votes[(part * THREADS + threadIdx.x) / 32] = word;
    }
    __syncthreads();
    int found = 0;
    for (int word = 0; word < WORDS; ++word) found += __popc(votes[word]);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if (!same[part]) continue;
      const int offset = part * THREADS + threadIdx.x;
      int place = __popc(votes[offset / 32] & ((1u << offset % 32) - 1));
      for (int word = 0; word < offset / 32; ++word) place += __popc(votes[word]);
      matches[place] = start + offset;
    }
    __syncthreads();
    if (found && matches[0] < own) return;
    if (column < columns) {
#pragma unroll 16
      for (int i = 0; i < found; ++i) total += rows.row<float>(matches[i])[column];
    }
    __syncthreads();
  }
  if (column >= columns) return;
  float& out = args.matrices[0].row<float>(id)[column];
  out = ACCUMULATE ? out + total : total;
}
