// Runs a CUDA kernel on the host. Each thread of a block is a fiber, and a barrier yields.

#include <math.h>
#include <string.h>
#include <ucontext.h>

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx;
static ucontext_t scheduler, fibers[1024];

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() swapcontext(&fibers[threadIdx.x], &scheduler)

// As strictly aligned as CUDA's, which the sanitizer then checks.
#define VECTOR(name, T) struct alignas(4 * sizeof(T)) name { T x, y, z, w; };
VECTOR(float4, float) VECTOR(int4, int) VECTOR(uint4, unsigned) VECTOR(ushort4, unsigned short)
VECTOR(uchar4, unsigned char) VECTOR(char4, signed char)
struct alignas(8) uint2 { unsigned x, y; };

template <class To, class From> static To same_bits(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}
template <class T> static T min(T a, T b) { return a < b ? a : b; }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
static float __uint_as_float(unsigned x) { return same_bits<float>(x); }
static unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static int __float2int_rn(float x) { return x != x ? 0 : fmin(fmax(rint(x), -0x1p31), 0x1p31 - 1); }
static void atomicMin(int* p, int x) { *p = min(*p, x); }

// The tensor cores, as tensor_cores/instructions.py describes them. Copies land as late as may be.
alignas(1024) static unsigned char shared_memory[227 << 10];
struct Copy { unsigned char* target; const void* source; unsigned group; };
static struct { Copy copies[128]; unsigned started, landed, groups; } queues[1024];

static void start_copy(unsigned char* target, const void* source, bool inside) {
    if (((size_t)target | (size_t)source) % 16) __builtin_trap();
    auto& queue = queues[threadIdx.x];
    queue.copies[queue.started++ % 128] = {target, inside ? source : 0, queue.groups};
    memset(target, 0xFF, 16);
}
static void end_group_of_copies() { queues[threadIdx.x].groups++; }
template <int unfinished> static void await_copies() {
    auto& queue = queues[threadIdx.x];
    for (; queue.landed < queue.started; queue.landed++) {
        Copy copy = queue.copies[queue.landed % 128];
        if (copy.group + unfinished >= queue.groups) break;
        copy.source ? memcpy(copy.target, copy.source, 16) : memset(copy.target, 0, 16);
    }
    __syncthreads();
}
template <int unfinished, class Sums> static void await_products(Sums&) {}
static void prefetch(const void*) {}
static float exchange(float x, unsigned bits) {
    static float offered[1024];
    offered[threadIdx.x] = x;
    __syncthreads();
    x = offered[threadIdx.x ^ bits];
    __syncthreads();
    return x;
}

struct Brain {
    unsigned short bits;
    operator float() const { return __uint_as_float(bits << 16); }
};
template <class T> static T element(const unsigned char* tile, unsigned line, unsigned term) {
    unsigned byte = term * sizeof(T);
    return *(const T*)(tile + line * 128 + (byte ^ line % 8 * 16));
}
static unsigned row_of(int sum) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + sum / 2 % 2 * 8; }
static unsigned column_of(int sum) { return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

#define MULTIPLY_AS(name, A, B) template <class Sum, int count> \
    static void name(Sum (&sums)[count], const unsigned char* a, const unsigned char* b) { \
        const int terms = 128 / sizeof(A); \
        static Sum left[128][terms], right[2 * count][terms]; \
        if (threadIdx.x == 0) for (int k = 0; k < terms; k++) { \
            for (int n = 0; n < (b - a) / 128; n++) left[n][k] = element<A>(a, n, k); \
            for (int n = 0; n < 2 * count; n++) right[n][k] = element<B>(b, n, k); \
        } \
        for (int n = 0; n < count; n++) { \
            const Sum *row = left[row_of(n)], *column = right[column_of(n)]; \
            for (int k = 0; k < terms; k++) sums[n] += row[k] * column[k]; \
        } \
    }
MULTIPLY_AS(multiply_uint8, unsigned char, signed char)
MULTIPLY_AS(multiply_int8, signed char, signed char)
MULTIPLY_AS(multiply_float16, _Float16, _Float16)
MULTIPLY_AS(multiply_bfloat16, Brain, Brain)

template <int count>
static void multiply_float32(float (&sums)[count], const unsigned (&a)[32], const unsigned char* b) {
    static unsigned words[1024][32];
    memcpy(words[threadIdx.x], a, sizeof a);
    __syncthreads();
    for (int n = 0; n < count; n++) {
        sums[n] = 0;
        for (int k = 0; k < 32; k++) {
            const unsigned* own = words[threadIdx.x / 4 * 4 + k % 4] + k / 4 * 2 + n / 2 % 2;
            for (int half = 0; half < 2; half++)
                sums[n] += ((const Brain*)own)[half] * element<Brain>(b, column_of(n), 2 * k + half);
            unsigned head = element<unsigned>(b + count * 256, column_of(n), k);
            sums[n] += __uint_as_float(own[16] & ~0x1FFF) * __uint_as_float(head & ~0x1FFF);
        }
    }
}

static void (*body)();
static bool finished[1024];
static void fiber() { body(); finished[threadIdx.x] = true; }

static void run_block(unsigned threads, bool has_barriers) {
    static char stacks[1024][1 << 16];
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
        if (!has_barriers) { body(); continue; }
        ucontext_t* context = &fibers[threadIdx.x];
        getcontext(context);
        context->uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
        context->uc_link = &scheduler;
        makecontext(context, fiber, 0);
        finished[threadIdx.x] = false;
    }
    for (bool busy = has_barriers; busy;) {
        busy = false;
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            if (!finished[threadIdx.x]) busy = !swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
}

// Each argument has eight bytes of its own.
static unsigned long long* arguments;
template <class... T> static void call(void (*kernel)(T...)) {
    struct Ordered { Ordered(void (*kernel)(T...), T... values) { kernel(values...); } };
    unsigned long long* next = arguments;
    Ordered{kernel, same_bits<T>(*next++)...};
}

#define LAUNCHER(kernel, has_barriers) \
    extern "C" void launch_##kernel(unsigned long long* values, unsigned* sizes) { \
        arguments = values; \
        body = [] { call(kernel); }; \
        for (blockIdx.z = 0; blockIdx.z < sizes[2]; blockIdx.z++) \
            for (blockIdx.y = 0; blockIdx.y < sizes[1]; blockIdx.y++) \
                for (blockIdx.x = 0; blockIdx.x < sizes[0]; blockIdx.x++) \
                    run_block(sizes[3], has_barriers); \
    }
