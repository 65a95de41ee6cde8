// Copies from pinned host memory. For a few kilobytes, a copy engine takes longer to hand over to the kernels.
// Matrices: device memory, host memory. Numbers: pieces of 16 bytes.

KERNEL NAME(const Arguments args) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  uint4 piece = {};
  if (index < args.numbers[0]) piece = args.matrices[1].row<uint4>(0)[index];  // no kernel writes this
  await_earlier_launches();
  if (index < args.numbers[0]) args.matrices[0].row<uint4>(0)[index] = piece;
}
