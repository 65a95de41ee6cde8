// A linear recurrence over time, forward or in REVERSE. A thread takes one column of one sequence.
// Matrices: sums, factors. Numbers: steps, sequences, columns.

constexpr int AHEAD = 24;  // steps that are read together, since no read can pass an earlier write

KERNEL NAME(const Arguments args) {
  await_earlier_launches();
  const int steps = args.numbers[0], sequences = args.numbers[1], columns = args.numbers[2];
  const int index = blockIdx.x * THREADS + threadIdx.x, sequence = index / columns, column = index % columns;
  if (sequence >= sequences) return;
  const auto at = [&](int matrix, int turn) -> float& {
    return args.matrices[matrix].row<float>((REVERSE ? steps - 1 - turn : turn) * sequences + sequence)[column];
  };
  float sum = at(0, 0);
  for (int first = 1; first < steps; first += AHEAD) {
    float terms[AHEAD], factors[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int turn = min(first + i, steps - 1);
      terms[i] = at(0, turn), factors[i] = at(1, turn - REVERSE);
    }
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      if (first + i < steps) at(0, first + i) = sum = terms[i] + factors[i] * sum;
  }
}
