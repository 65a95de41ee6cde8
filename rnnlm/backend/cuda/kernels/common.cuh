// Shared by every kernel. THREADS, MATRICES and each kernel's own capitals are defined ahead of this text.

typedef unsigned short bfloat;
typedef unsigned long long Bits;

struct Matrix {
  void* data;
  long long pitch;  // in elements; 0 repeats one row
  template <typename T>
  DEVICE T* row(long long index) const { return (T*)data + index * pitch; }
};

struct Arguments {
  Matrix matrices[MATRICES];
  int numbers[6];
};

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

DEVICE float widen(bfloat x) { return __uint_as_float((unsigned)x << 16); }

// To nearest, ties to even. A NaN becomes 0x7FFF, and so never looks like an unwritten 0xFFFF.
DEVICE bfloat narrow(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

DEVICE void put(const Matrix& m, bool rounded, long long row, int column, float value) {
  if (rounded) m.row<bfloat>(row)[column] = narrow(value);
  else m.row<float>(row)[column] = value;
}

template <typename T, int SPAN>
struct alignas(sizeof(T) * SPAN) Group {
  T at[SPAN];
};

// Up to SPAN neighbours in one access. Integers travel as the float with the same bits.
template <int SPAN>
DEVICE Group<float, SPAN> load(const Matrix& m, bool rounded, long long row, int column, int count) {
  Group<float, SPAN> values = {};
  if (count >= SPAN && !rounded) return *(const Group<float, SPAN>*)(m.row<float>(row) + column);
  if (count >= SPAN) {
    const auto halves = *(const Group<bfloat, SPAN>*)(m.row<bfloat>(row) + column);
#pragma unroll
    for (int i = 0; i < SPAN; ++i) values.at[i] = widen(halves.at[i]);
    return values;
  }
#pragma unroll
  for (int i = 0; i < SPAN; ++i)
    if (i < count) values.at[i] = rounded ? widen(m.row<bfloat>(row)[column + i]) : m.row<float>(row)[column + i];
  return values;
}

template <int SPAN>
DEVICE void store(const Matrix& m, bool rounded, long long row, int column, int count, Group<float, SPAN> values) {
  if (count >= SPAN && !rounded) {
    *(Group<float, SPAN>*)(m.row<float>(row) + column) = values;
  } else if (count >= SPAN) {
    Group<bfloat, SPAN> halves;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) halves.at[i] = narrow(values.at[i]);
    *(Group<bfloat, SPAN>*)(m.row<bfloat>(row) + column) = halves;
  } else {
#pragma unroll
    for (int i = 0; i < SPAN; ++i)
      if (i < count) put(m, rounded, row, column + i, values.at[i]);
  }
}

// Adds up, or takes the largest, over the threads whose indices differ only in the bits from FIRST up to END.
template <int FIRST, int END, bool LARGEST = false>
DEVICE float combine(float value) {
#pragma unroll
  for (int offset = FIRST; offset < END && offset < 32; offset *= 2) {
    const float other = shuffle_xor(value, offset);
    value = LARGEST ? fmaxf(value, other) : value + other;
  }
  if (END > 32) {
    float* shared = (float*)shared_memory();
    shared[threadIdx.x] = value;
    __syncthreads();
    const float* warps = shared + threadIdx.x / END * END + threadIdx.x % 32;
    value = warps[0];
#pragma unroll
    for (int offset = 32; offset < END; offset += 32) value = LARGEST ? fmaxf(value, warps[offset]) : value + warps[offset];
    __syncthreads();
  }
  return value;
}

// The operations of a traced formula.
namespace traced {
DEVICE float as_real(unsigned x) { return __uint_as_float(x); }
DEVICE unsigned as_whole(float x) { return __float_as_uint(x); }
DEVICE float to_real(unsigned x) { return float(x); }
template <typename T>
DEVICE unsigned to_whole(T x) { return unsigned(x); }
DEVICE float exp(float x) { return expf(x); }
DEVICE float tanh(float x) { return tanhf(x); }
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE float sqrt(float x) { return sqrtf(x); }
template <typename T>
DEVICE T where(bool condition, T chosen, T otherwise) { return condition ? chosen : otherwise; }
}
