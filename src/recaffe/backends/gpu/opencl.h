// The words that kernels are written in, for OpenCL C 1.2.

#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define LOCAL __local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define THREAD ((uint)get_local_id(0))
#define ATOMIC_MIN atomic_min

// Under a watchdog, a launch may come in several parts. OpenCL counts each one's groups from zero.
#ifdef WATCHDOG
#define GROUP(axis, size) ((uint)(get_group_id(axis) + get_global_offset(axis) / (size)))
#else
#define GROUP(axis, size) ((uint)get_group_id(axis))
#endif
#define GROUP_X GROUP(0, GROUP_SIZE)
#define GROUP_Y GROUP(1, 1)
#define GROUP_Z GROUP(2, 1)

typedef ulong wide_t;

#if defined(NVIDIA)
// This driver sends vload_half of a private value through memory.
FUNCTION float from_float16(ushort bits) {
    float x;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
FUNCTION ushort to_float16(float x) {
    ushort bits;
    __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#else
FUNCTION float from_float16(ushort bits) { return vload_half(0, (const half*)&bits); }
FUNCTION ushort to_float16(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (half*)&bits);
    return bits;
}
#endif

#define to_int32 convert_int_sat_rte

// `sum` plus the dot product of two words of four bytes. Those of `b` have signs.
#if defined(NVIDIA)
#define DEFINE_DOT(T, Bytes, khronos, ptx) \
    FUNCTION int add_dot_##T(int sum, uint a, uint b) { \
        __asm__("dp4a." ptx " %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b)); \
        return sum; \
    }
#elif defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
#define DEFINE_DOT(T, Bytes, khronos, ptx) \
    FUNCTION int add_dot_##T(int sum, uint a, uint b) { return sum + khronos(a, b); }
#else
// Intel's compiler makes one instruction of this.
#define DEFINE_DOT(T, Bytes, khronos, ptx) \
    FUNCTION int add_dot_##T(int sum, uint a, uint b) { \
        const Bytes x = as_##Bytes(a); \
        const char4 y = as_char4(b); \
        return sum + x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w; \
    }
#endif
#ifdef BYTES
DEFINE_DOT(uint8, uchar4, dot_4x8packed_us_int, "u32.s32")
DEFINE_DOT(int8, char4, dot_4x8packed_ss_int, "s32.s32")
#endif
