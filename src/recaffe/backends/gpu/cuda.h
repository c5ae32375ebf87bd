// The words that kernels are written in, for NVRTC. No header is needed.

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define LOCAL __shared__
#define BARRIER __syncthreads()
#define THREAD threadIdx.x
#define GROUP_X blockIdx.x
#define GROUP_Y blockIdx.y
#define GROUP_Z blockIdx.z
#define ATOMIC_MIN atomicMin

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long long wide_t;

#define as_float __uint_as_float
#define as_uint __float_as_uint
#define mul_hi __umulhi
#define to_int32 __float2int_rn

FUNCTION float from_float16(ushort bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
FUNCTION ushort to_float16(float x) {
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

#if __CUDA_ARCH__ >= 800
#define HAS_AMPERES_INSTRUCTIONS
FUNCTION ushort to_bfloat16(float x) {
    ushort bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

#define PAIR(T, ptx) FUNCTION uint pair_##T(float first, float second) { \
    uint pair; \
    asm("cvt.rn." ptx "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second)); \
    return pair; \
}
PAIR(float16, "f16")
PAIR(bfloat16, "bf16")

FUNCTION float relu(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}
#endif
