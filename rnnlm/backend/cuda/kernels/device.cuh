// All that only a GPU can run. The tests swap in a host version of this one file.

#define DEVICE __device__ __forceinline__

extern __shared__ __align__(16) char dynamic_shared[];

DEVICE char* shared_memory() { return dynamic_shared; }

// A kernel may start while the one before it ends. It must call this before it touches memory.
DEVICE void await_earlier_launches() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE float shuffle_xor(float value, int offset) { return __shfl_xor_sync(0xFFFFFFFF, value, offset); }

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

DEVICE void bring_into_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Unlike __syncthreads, this may be reached in different places by different warps.
DEVICE void block_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }

#if __CUDA_ARCH__ >= 800
// sums[16, 8] += a[16, 16] b[16, 8], in bfloat16, spread over a warp.
DEVICE void warp_product(float* sums, uint4 a, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#endif

#if __CUDA_ARCH__ >= 900
DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

DEVICE unsigned in_shared(const void* address) { return __cvta_generic_to_shared(address); }

// The same place in the shared memory of a block of this cluster.
DEVICE unsigned in_block(int rank, const void* address) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(in_shared(address)), "r"(rank));
  return remote;
}

DEVICE void store_in_block(int rank, unsigned long long* address, unsigned long long value) {
  asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(in_block(rank, address)), "l"(value));
}

// `arrivals` is an mbarrier, which counts the bytes sent to a block. A phase ends when all those expected have come.
DEVICE void prepare_arrivals(unsigned long long* arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\nfence.mbarrier_init.release.cluster;" ::"r"(in_shared(arrivals)) : "memory");
}

DEVICE void expect_bytes(unsigned long long* arrivals, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(in_shared(arrivals)), "r"(bytes) : "memory");
}

DEVICE bool bytes_arrived(unsigned long long* arrivals, int phase_parity) {
  unsigned done;
  asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(done)
               : "r"(in_shared(arrivals)), "r"(phase_parity)
               : "memory");
  return done;
}

DEVICE void send_to_block(int rank, void* address, uint4 v, unsigned long long* arrivals) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(in_block(rank, address)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(in_block(rank, arrivals))
               : "memory");
}
#endif
