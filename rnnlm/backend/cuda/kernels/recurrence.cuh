// What the two persistent kernels share: their matrices, and one thread's part of a cell.
// A block owns UNITS units. Sequences come in tiles of 8.

enum { EXCHANGE, WEIGHT, KEEP, GATE_VALUES, MORE_SAVED, OUTPUT, BIASES, STATE = BIASES + GATE_SETS, D_INPUT_GATES = BIASES };

// A 32-bit offset takes half the registers of a pointer, and the weights need them all.
template <typename T = float>
DEVICE T& at(const Matrix& m, int row, int column = 0) { return ((T*)m.data)[unsigned(row * int(m.pitch) + column)]; }

DEVICE float& saved(const Matrix* m, int row, int unit, int index) {
  return (&at(m[index < GATES ? GATE_VALUES : MORE_SAVED], row, unit))[(index < GATES ? index : index - GATES) * SIZE];
}

// Forward, a fragment's rows are the gates of the block's units, and a unit's gates are neighbours.
DEVICE Fragment read_gates(const Matrix& weight, int first_unit, int units, int row, int depth) {
  const auto stored = [&](int row) {
    const int unit = first_unit + row / GATES;
    return row < units * GATES && unit < SIZE && depth < SIZE ? row % GATES * SIZE + unit : -1;
  };
  return Fragment::of_rows(weight, stored(row), stored(row + 1), depth);
}

// One (sequence, unit). `x` holds the formula's inputs, which are fetched a step ahead, and `y` its results.
// `operand` is its part of what the next product reads.
#if BACKWARD

struct Unit {
  enum { KEEP_NEXT, D_OUTPUT, PRODUCT, D_STATE, KEPT = D_STATE + STATES, INPUTS = KEPT + SAVED };
  const Matrix* m;
  int steps, sequences, sequence, unit;
  float x[INPUTS], y[STATES + GATE_SETS * GATES];

  DEVICE void begin() {
#pragma unroll
    for (int i = 0; i < KEPT; ++i) x[i] = 0;
    fetch(steps - 1);
  }

  DEVICE void fetch(int step) {
    if (step < 0) return;
    const int row = step * sequences + sequence;
    if (step + 1 < steps) x[KEEP_NEXT] = at(m[KEEP], row + sequences);
    x[D_OUTPUT] = at(m[OUTPUT], row, unit);
#pragma unroll
    for (int i = 0; i < SAVED; ++i) x[KEPT + i] = saved(m, row, unit, i);
  }

  DEVICE void compute() {
    traced::formula(x, y);
#pragma unroll
    for (int i = 0; i < STATES; ++i) x[D_STATE + i] = y[i];
  }

  DEVICE bfloat operand(int gate) const { return narrow(y[STATES + (GATE_SETS - 1) * GATES + gate]); }

  DEVICE void store(int step) const {
    const int row = step * sequences + sequence;
#pragma unroll
    for (int gate = 0; gate < GATES; ++gate) store_fresh(&at<bfloat>(m[EXCHANGE], row, unit) + gate * SIZE, operand(gate));
#pragma unroll
    for (int gate = 0; gate < (GATE_SETS - 1) * GATES; ++gate) at<bfloat>(m[D_INPUT_GATES], row, gate * SIZE + unit) = narrow(y[STATES + gate]);
  }

  DEVICE void end() const {}
};

#else

struct Unit {
  enum { KEEP_NOW, KEEP_NEXT, FROM_INPUT, PRODUCT = FROM_INPUT + GATES, BIAS = PRODUCT + GATES };
  enum { CARRIED = BIAS + GATE_SETS * GATES, INPUTS = CARRIED + STATES };
  const Matrix* m;
  int steps, sequences, sequence, unit;
  float x[INPUTS], y[2 + STATES + SAVED];

  DEVICE void begin() {
#pragma unroll
    for (int i = 0; i < GATE_SETS * GATES; ++i) x[BIAS + i] = at(m[BIASES + i / GATES], 0, i % GATES * SIZE + unit);
#pragma unroll
    for (int i = 0; i < STATES; ++i) x[CARRIED + i] = at(m[STATE + i], sequence, unit);
    x[KEEP_NEXT] = at(m[KEEP], sequence);
    fetch(0);
    y[1] = __float_as_uint(x[KEEP_NOW]) ? x[CARRIED] : 0;
    store_fresh(&at<bfloat>(m[EXCHANGE], sequence, unit), operand());
  }

  DEVICE void fetch(int step) {
    if (step == steps) return;
    const int row = step * sequences + sequence;
    x[KEEP_NOW] = x[KEEP_NEXT];
    if (step + 1 < steps) x[KEEP_NEXT] = at(m[KEEP], row + sequences);
#pragma unroll
    for (int gate = 0; gate < GATES; ++gate) x[FROM_INPUT + gate] = saved(m, row, unit, gate);
  }

  DEVICE void compute() {
    traced::formula(x, y);
#pragma unroll
    for (int i = 0; i < STATES; ++i) x[CARRIED + i] = y[2 + i];
  }

  DEVICE bfloat operand() const { return narrow(y[1]); }

  DEVICE void store(int step) const {
    const int row = step * sequences + sequence;
    if (step + 1 < steps) store_fresh(&at<bfloat>(m[EXCHANGE], row + sequences, unit), operand());
    if (ROUNDED) at<bfloat>(m[OUTPUT], row, unit) = narrow(y[0]);
    else at(m[OUTPUT], row, unit) = y[0];
#pragma unroll
    for (int i = 0; i < SAVED; ++i) saved(m, row, unit, i) = y[2 + STATES + i];
  }

  DEVICE void end() const {
#pragma unroll
    for (int i = 0; i < STATES; ++i) at(m[STATE + i], sequence, unit) = x[CARRIED + i];
  }
};

#endif
