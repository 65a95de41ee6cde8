// One block a row: bias, softmax, the target's log probability and the gradient.
// Matrices: logprob, gradient, logits, bias, targets, class ranges, weights. Numbers: columns.
// Each thread keeps its first HELD groups of scores in registers, so most rows are read once.

constexpr int WIDTH = 4, STRIDE = THREADS * WIDTH;

KERNEL NAME(const Arguments args) {
  const Matrix &logits = args.matrices[2], &bias = args.matrices[3];
  const int row = blockIdx.x, columns = args.numbers[0];
  const int target = *args.matrices[4].row<int>(row);
  const int first = BY_CLASS ? args.matrices[5].row<int>(row)[0] : 0;
  const int end = BY_CLASS ? args.matrices[5].row<int>(row)[1] : columns;
  const int start = first / WIDTH * WIDTH + threadIdx.x * WIDTH;
  const float nothing = __uint_as_float(0xFF800000);
  const float target_score = logits.row<float>(row)[target] + bias.row<float>(0)[target];

  // Rows are padded to whole groups, so the last group can be read in one access too.
  const auto scores_at = [&](int column) {
    const int count = column >= end ? 0 : columns == 1 ? 1 : WIDTH;
    Group<float, WIDTH> scores = load<WIDTH>(logits, false, row, column, count);
    const Group<float, WIDTH> biases = load<WIDTH>(bias, false, 0, column, count);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      scores.at[i] = column + i >= first && column + i < end ? scores.at[i] + biases.at[i] : nothing;
    return scores;
  };
  Group<float, WIDTH> held[HELD];
#pragma unroll
  for (int k = 0; k < HELD; ++k) held[k] = scores_at(start + k * STRIDE);
  const auto visit = [&](auto action) {
#pragma unroll
    for (int k = 0; k < HELD; ++k) action(held[k], start + k * STRIDE);
    for (int column = start + HELD * STRIDE; column < end; column += STRIDE) action(scores_at(column), column);
  };

  float largest = nothing, total = 0;
  visit([&](Group<float, WIDTH> scores, int) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) largest = fmaxf(largest, scores.at[i]);
  });
  largest = combine<1, THREADS, true>(largest);
  visit([&](Group<float, WIDTH> scores, int) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) total += __expf(scores.at[i] - largest);
  });
  total = combine<1, THREADS>(total);
  if (threadIdx.x == 0) *args.matrices[0].row<float>(row) = target_score - largest - logf(total);
  if (!LEARNING) return;

  const float weight = *args.matrices[6].row<float>(row), scale = weight / total;
  visit([&](Group<float, WIDTH> scores, int column) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) scores.at[i] = __expf(scores.at[i] - largest) * scale - (column + i == target ? weight : 0.0f);
    store(args.matrices[1], ROUNDED, row, column, end - column, scores);
  });
}
