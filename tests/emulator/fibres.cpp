// Runs a grid on one host thread. Blocks advance in a shuffled order, some far ahead of others.

#include <setjmp.h>
#include <ucontext.h>

#include <vector>

#include "device.h"

Index threadIdx, blockIdx;

namespace {

constexpr size_t STACK = 32 << 10;

struct Barrier { int members = 0, waiting = 0, round = 0; };
struct Warp { Barrier barrier; unsigned slots[32][8]; };
struct Block { Barrier barrier, cluster; std::vector<Warp> warps; std::vector<uint4> shared; };
struct Fibre { jmp_buf place; bool started, done; };

std::vector<Block> blocks;
std::vector<Fibre> fibres;
Block* block;
Fibre* fibre;
int cluster_size;
jmp_buf scheduler;
void (*body)(const void*);
const void* arguments;

void release_if_full(Barrier& barrier) {
  if (barrier.waiting == barrier.members) barrier.waiting = 0, ++barrier.round;
}

void wait_at(Barrier& barrier) {
  const int round = barrier.round;
  ++barrier.waiting;
  release_if_full(barrier);
  while (barrier.round == round) yield_fibre();
}

void start() {
  body(arguments);
  for (Barrier* barrier : {&block->barrier, &block->warps[threadIdx.x / 32].barrier}) --barrier->members, release_if_full(*barrier);
  fibre->done = true;
  _longjmp(scheduler, 1);
}

void resume(char* stack) {
  if (_setjmp(scheduler)) return;
  if (fibre->started) _longjmp(fibre->place, 1);
  fibre->started = true;
  static ucontext_t context;
  if (!context.uc_stack.ss_sp) getcontext(&context);
  context.uc_stack = {stack, 0, STACK};
  makecontext(&context, start, 0);
  setcontext(&context);
}

Block* cluster_leader() { return block - blockIdx.x % cluster_size; }

}

char* shared_memory() { return (char*)block->shared.data(); }
char* cluster_memory(int rank) { return (char*)cluster_leader()[rank].shared.data(); }
unsigned* warp_slot(int lane) { return block->warps[threadIdx.x / 32].slots[lane]; }
void yield_fibre() { if (!_setjmp(fibre->place)) _longjmp(scheduler, 1); }
void __syncthreads() { wait_at(block->barrier); }
void __syncwarp() { wait_at(block->warps[threadIdx.x / 32].barrier); }
void cluster_barrier() { wait_at(cluster_leader()->cluster); }

extern "C" void launch(void (*kernel)(const void*), const void* values, int grid, int threads, int shared_bytes, int cluster, int together) {
  body = kernel, arguments = values, cluster_size = cluster;
  const int resident = together ? grid : 1;
  char* stacks = (char*)malloc(STACK * resident * threads);
  unsigned luck = 1;
  for (int first = 0; first < grid; first += resident) {
    // Shared memory starts as NaNs, so that reading it unwritten shows.
    const Block fresh = {{threads}, {threads * cluster}, std::vector<Warp>(threads / 32, {{32}}),
                         std::vector<uint4>((shared_bytes + 15) / 16, {~0u, ~0u, ~0u, ~0u})};
    blocks.assign(resident, fresh);
    fibres.assign(resident * threads, {});
    for (int left = resident * threads, index = 0; left;) {
      luck = luck * 1664525 + 1013904223;
      if ((luck >> 20) % 16 == 0) index = (luck >> 8) % resident;
      block = &blocks[index];
      for (int thread = 0; thread < threads; ++thread) {
        threadIdx.x = luck >> 31 ? thread : threads - 1 - thread, blockIdx.x = first + index;
        fibre = &fibres[index * threads + threadIdx.x];
        if (fibre->done) continue;
        resume(stacks + STACK * (fibre - fibres.data()));
        left -= fibre->done;
      }
    }
  }
  free(stacks);
}
