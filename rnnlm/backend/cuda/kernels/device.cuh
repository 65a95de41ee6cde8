// All that only a GPU can run. The tests swap in a host version of this one file.

#define DEVICE __device__ __forceinline__

extern __shared__ __align__(16) char dynamic_shared[];

DEVICE char* shared_memory() { return dynamic_shared; }

DEVICE float shuffle_xor(float value, int offset) { return __shfl_xor_sync(0xFFFFFFFF, value, offset); }

DEVICE unsigned ballot(bool vote) { return __ballot_sync(0xFFFFFFFF, vote); }

// Called on each turn of a wait for another block. A wait of many seconds is an error, not a hang.
DEVICE void keep_waiting(unsigned& turns) {
  if (++turns > 1u << 26) __trap();
}

// Volatile accesses meet in L2, where every block sees them.
DEVICE uint4 load_fresh(const unsigned short* address) {
  uint4 v;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

DEVICE void store_fresh(unsigned short* address, unsigned short value) {
  asm volatile("st.volatile.global.u16 [%0], %1;" ::"l"(address), "h"(value));
}

#if __CUDA_ARCH__ >= 800
// sums[16, 8] += a[16, 16] b[16, 8], in bfloat16, spread over a warp.
DEVICE void warp_product(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

#if __CUDA_ARCH__ >= 900
DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Writes to the same place in the shared memory of another block of this cluster.
DEVICE void store_in_block(int rank, unsigned long long* address, unsigned long long value) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"((unsigned)__cvta_generic_to_shared(address)), "r"(rank));
  asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(remote), "l"(value));
}
#endif
