// What product.cu needs of the hardware, besides its multiplications. Capability 8.0 or more.

extern __shared__ __align__(1024) uchar shared_memory[];

FUNCTION uint shared_address(const void* p) { return (uint)__cvta_generic_to_shared(p); }

// Begins to copy 16 bytes into shared memory, or to write zeros there.
FUNCTION void start_copy(uchar* target, const void* source, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(target)), "l"(source), "r"(inside ? 16 : 0) : "memory");
}
FUNCTION void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last few groups. Then every thread, and the tensor cores, see them.
template <int unfinished> FUNCTION void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(unfinished) : "memory");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    BARRIER;
}

// The value of the lane whose number differs by these bits.
FUNCTION float exchange(float x, uint bits) { return __shfl_xor_sync(~0u, x, bits); }

FUNCTION void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p)); }

// wgmma's name for a tile of 128-byte lines: swizzled, with 1024 bytes to each group of eight.
FUNCTION wide_t descriptor(const uchar* tile) {
    return (shared_address(tile) & 0x3FFFF) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Four 8x8 matrices of 16-bit words. Each lane names one line's chunk.
FUNCTION void load_fragments(uint (&words)[4], const uchar* tile, uint line, uint chunk) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(tile + line * 128 + (chunk ^ line % 8) * 16)) : "memory");
}

// Waits for all but the last few products. The empty statements keep the compiler from reading a
// sum before that.
FUNCTION void hold(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
FUNCTION void hold(int& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
template <int unfinished, class Sum, int count> FUNCTION void await_products(Sum (&sums)[count]) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(unfinished) : "memory");
    if (!unfinished) EACH(n, count) hold(sums[n]);
#endif
}
