// A host version of rnnlm's device.cuh. Every thread of a grid is a fibre, and barriers and waits yield.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __expf expf
#define __popc __builtin_popcount

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };

// Defined in fibres.cpp.
extern Index threadIdx, blockIdx;
char* shared_memory();
char* cluster_memory(int rank);
void yield_fibre();
void __syncthreads();
void __syncwarp();
void cluster_barrier();
unsigned* warp_slot(int lane);  // eight words

inline int min(int a, int b) { return a < b ? a : b; }
inline float __uint_as_float(unsigned x) { float y; memcpy(&y, &x, 4); return y; }
inline unsigned __float_as_uint(float x) { unsigned y; memcpy(&y, &x, 4); return y; }
inline float __fdividef(float a, float b) { return a / b; }

inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return (a >> 16 > b >> 16 ? a : b) & 0xFFFF0000 | ((a & 0xFFFF) > (b & 0xFFFF) ? a : b) & 0xFFFF;
}

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned choice) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (((unsigned long long)b << 32 | a) >> 8 * (choice >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline float shuffle_xor(float value, int offset) {
  *warp_slot(threadIdx.x % 32) = __float_as_uint(value);
  __syncwarp();
  value = __uint_as_float(*warp_slot(threadIdx.x % 32 ^ offset));
  __syncwarp();
  return value;
}

inline unsigned ballot(bool vote) {
  *warp_slot(threadIdx.x % 32) = vote;
  __syncwarp();
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= *warp_slot(lane) << lane;
  __syncwarp();
  return votes;
}

inline void keep_waiting(unsigned& turns) {
  if (++turns > 100000) fputs("a wait never ended\n", stderr), abort();
  yield_fibre();
}

inline uint4 load_fresh(const unsigned short* address) { return *(const uint4*)address; }
inline void store_fresh(unsigned short* address, unsigned short value) { *address = value; }

inline void store_in_block(int rank, unsigned long long* address, unsigned long long value) {
  *(unsigned long long*)(cluster_memory(rank) + ((char*)address - shared_memory())) = value;
}

// The fragment layout of mma.m16n8k16, from the PTX manual.
inline void warp_product(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  const int lane = threadIdx.x % 32;
  const unsigned words[6] = {a[0], a[1], a[2], a[3], b0, b1};
  memcpy(warp_slot(lane), words, sizeof words);
  __syncwarp();
  const unsigned* slots = warp_slot(0);
  const auto value = [&](int owner, int word, int k) { return __uint_as_float(slots[owner * 8 + word] >> k % 2 * 16 << 16); };
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k)
      sums[i] += value(row % 8 * 4 + k % 8 / 2, row / 8 + k / 8 * 2, k) * value(column * 4 + k % 8 / 2, 4 + k / 8, k);
  }
  __syncwarp();
}
