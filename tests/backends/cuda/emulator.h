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
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() swapcontext(&fibers[threadIdx.x], &scheduler)

// As strictly aligned as CUDA's, which the sanitizer then checks.
#define VECTOR(name, T) struct alignas(4 * sizeof(T)) name { T x, y, z, w; };
VECTOR(float4, float) VECTOR(int4, int) VECTOR(uint4, unsigned) VECTOR(ushort4, unsigned short)
VECTOR(uchar4, unsigned char) VECTOR(char4, signed char)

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
