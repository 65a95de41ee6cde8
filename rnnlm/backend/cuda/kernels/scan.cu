// A linear recurrence over time, forward or in REVERSE. A thread takes one column of one sequence.
// Matrices: sums, factors. Numbers: steps, sequences, columns.

KERNEL NAME(const Arguments args) {
  const int steps = args.numbers[0], sequences = args.numbers[1], columns = args.numbers[2];
  const int index = blockIdx.x * THREADS + threadIdx.x, sequence = index / columns, column = index % columns;
  if (sequence >= sequences) return;
  const auto at = [&](int matrix, int step) -> float& { return args.matrices[matrix].row<float>(step * sequences + sequence)[column]; };
  float sum = at(0, REVERSE ? steps - 1 : 0);
#pragma unroll 4
  for (int turn = 1; turn < steps; ++turn) {
    const int later = REVERSE ? steps - turn : turn, step = REVERSE ? later - 1 : later;
    at(0, step) = sum = at(0, step) + at(1, later) * sum;
  }
}
