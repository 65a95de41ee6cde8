// The products of a softmax in which each row takes only the words of one class. Rows are sorted by class.
// The last matrix has each row's range of words. Numbers: rows, words, depth. Factors are ROUNDED or not.

DEVICE int first_word(const Arguments& args, int row) { return args.matrices[MATRICES - 1].row<int>(row)[0]; }
DEVICE int end_word(const Arguments& args, int row) { return args.matrices[MATRICES - 1].row<int>(row)[1]; }
DEVICE float factor(const Matrix& m, int row, int column) { return load<1>(m, ROUNDED, row, column, 1).at[0]; }

#if defined(LOGITS)

// Matrices: logits, x, weight. A warp takes a word at a time, and BLOCKS_FOR_A_ROW blocks share a row's words.
KERNEL NAME(const Arguments args) {
  constexpr int WARPS = THREADS / 32;
  const int row = blockIdx.x / BLOCKS_FOR_A_ROW, depth = args.numbers[2], end = end_word(args, row);
  const int warp = blockIdx.x % BLOCKS_FOR_A_ROW * WARPS + threadIdx.x / 32;
  for (int word = first_word(args, row) + warp; word < end; word += BLOCKS_FOR_A_ROW * WARPS) {
    float total = 0;
    for (int k = threadIdx.x % 32 * 4; k < depth; k += 32 * 4) {
      const auto x = load<4>(args.matrices[1], ROUNDED, row, k, depth - k);
      const auto weight = load<4>(args.matrices[2], ROUNDED, word, k, depth - k);
#pragma unroll
      for (int i = 0; i < 4; ++i) total += x.at[i] * weight.at[i];
    }
    total = combine<1, 32>(total);
    if (threadIdx.x % 32 == 0) args.matrices[0].row<float>(row)[word] = total;
  }
}

#elif defined(INPUT_GRADIENT)

// Matrices: d_x, d_logits, weight. A thread takes one element of d_x.
KERNEL NAME(const Arguments args) {
  const int rows = args.numbers[0], row = blockIdx.x % rows, column = blockIdx.x / rows * THREADS + threadIdx.x;
  if (column >= args.numbers[2]) return;
  const int end = end_word(args, row);
  float total = 0;
#pragma unroll 8
  for (int word = first_word(args, row); word < end; ++word)
    total += factor(args.matrices[1], row, word) * factor(args.matrices[2], word, column);
  args.matrices[0].row<float>(row)[column] = total;
}

#else

// The first row whose range of words has this side (0 the start, 1 the end) beyond the word.
DEVICE int first_row_beyond(const Arguments& args, int side, int word) {
  int low = 0, high = args.numbers[0];
  while (low < high) {
    const int middle = (low + high) / 2;
    if (args.matrices[MATRICES - 1].row<int>(middle)[side] > word) high = middle;
    else low = middle + 1;
  }
  return low;
}

// Matrices: d_weight, d_bias, d_logits, x. A block takes a word, whose bias counts as one more column.
KERNEL NAME(const Arguments args) {
  const int word = blockIdx.x, depth = args.numbers[2];
  const int first = first_row_beyond(args, 1, word), end = first_row_beyond(args, 0, word);
  if (first == end && ADD_TO_WEIGHT && ADD_TO_BIAS) return;
  for (int column = threadIdx.x; column <= depth; column += THREADS) {
    const bool bias = column == depth;
    float total = 0;
#pragma unroll 4
    for (int row = first; row < end; ++row)
      total += factor(args.matrices[2], row, word) * (bias ? 1.0f : factor(args.matrices[3], row, column));
    float& out = bias ? args.matrices[1].row<float>(0)[word] : args.matrices[0].row<float>(word)[column];
    if (!(bias ? ADD_TO_BIAS : ADD_TO_WEIGHT)) out = total;
    else if (first < end) out += total;
  }
}

#endif
