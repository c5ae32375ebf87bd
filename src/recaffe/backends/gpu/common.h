// Storage types and scalar functions, in the words that both dialects define.

#ifndef UNROLL
#define UNROLL _Pragma("unroll")
#endif
#define EACH(i, count) UNROLL for (uint i = 0; i < (count); i++)

typedef float stored_float32;
typedef int stored_int32;
typedef ushort stored_float16;
typedef ushort stored_bfloat16;
typedef uchar stored_uint8;
typedef signed char stored_int8;

// n / d for n below 2^31, where `Kernel.divisor` has made the other two of d.
FUNCTION uint divide(uint n, uint multiplier, uint shift) {
    return (mul_hi(n, multiplier) + n) >> shift;
}

FUNCTION float larger(float a, float b) { return a > b || a != a ? a : b; }
FUNCTION float smaller(float a, float b) { return a < b || a != a ? a : b; }
FUNCTION float limit(float x, float low, float high) { return fmin(fmax(x, low), high); }

#define from_float32(x) (x)
#define to_float32(x) (x)
#define from_int32(x) ((float)(x))
// From 2^23 on, a float's lowest bits are an integer. Using them is several times as fast as a
// conversion, either way.
#define from_uint8(x) (as_float(0x4B000000u | (x)) - 8388608.0f)
#define from_int8(x) (as_float(0x4B000080u ^ (uchar)(x)) - 8388736.0f)
#define ROUNDED_BITS(x) as_uint((x) + 12582912.0f)
FUNCTION uchar to_uint8(float x) { return (uchar)ROUNDED_BITS(limit(x, 0.0f, 255.0f)); }
FUNCTION signed char to_int8(float x) { return (signed char)ROUNDED_BITS(limit(x, -128.0f, 127.0f)); }
FUNCTION float from_bfloat16(ushort bits) { return as_float((uint)bits << 16); }
#ifndef HAS_AMPERES_INSTRUCTIONS
FUNCTION float relu(float x) { return x < 0.0f ? 0.0f : x; }
FUNCTION ushort to_bfloat16(float x) {
    uint bits = as_uint(x);
    return x != x ? 0x7FC0 : (ushort)((bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}
// Two numbers in a word, the first in its low half.
#define pair_float16(first, second) (to_float16(first) | (uint)to_float16(second) << 16)
#define pair_bfloat16(first, second) (to_bfloat16(first) | (uint)to_bfloat16(second) << 16)
#endif

// loadN_T(p, x) and storeN_T(p, x) move N aligned elements between memory and an array of floats.
// load_ifN_T gives zeros unless `inside`. It converts outside its branch, so that loads overlap.
#define ALWAYS(N, T) \
    FUNCTION void load##N##_##T(GLOBAL const stored_##T* p, float* x) { \
        load_if##N##_##T(p, x, true); \
    }

#define ACCESS_1(T) \
    FUNCTION void load_if1_##T(GLOBAL const stored_##T* p, float* x, bool inside) { \
        stored_##T v = 0; \
        if (inside) v = *p; \
        *x = from_##T(v); \
    } \
    ALWAYS(1, T) \
    FUNCTION void store1_##T(GLOBAL stored_##T* p, const float* x) { *p = to_##T(*x); }

#define ACCESS_4(T, Vector) \
    FUNCTION void load_if4_##T(GLOBAL const stored_##T* p, float* x, bool inside) { \
        Vector v; \
        v.x = v.y = v.z = v.w = 0; \
        if (inside) v = *(GLOBAL const Vector*)p; \
        x[0] = from_##T(v.x); x[1] = from_##T(v.y); x[2] = from_##T(v.z); x[3] = from_##T(v.w); \
    } \
    ALWAYS(4, T) \
    FUNCTION void store4_##T(GLOBAL stored_##T* p, const float* x) { \
        Vector v; \
        v.x = to_##T(x[0]); v.y = to_##T(x[1]); v.z = to_##T(x[2]); v.w = to_##T(x[3]); \
        *(GLOBAL Vector*)p = v; \
    }

#define ACCESS(T, Vector) ACCESS_1(T) ACCESS_4(T, Vector) \
    FUNCTION void load_if8_##T(GLOBAL const stored_##T* p, float* x, bool inside) { \
        load_if4_##T(p, x, inside); load_if4_##T(p + 4, x + 4, inside); \
    } \
    ALWAYS(8, T) \
    FUNCTION void store8_##T(GLOBAL stored_##T* p, const float* x) { \
        store4_##T(p, x); store4_##T(p + 4, x + 4); \
    }

#define ACCESS_HALVES(T) ACCESS_1(T) \
    FUNCTION void load_if4_##T(GLOBAL const ushort* p, float* x, bool inside) { \
        uint2 v; \
        v.x = v.y = 0; \
        if (inside) v = *(GLOBAL const uint2*)p; \
        EACH(i, 4) x[i] = from_##T((ushort)((i < 2 ? v.x : v.y) >> i % 2 * 16)); \
    } \
    FUNCTION void load_if8_##T(GLOBAL const ushort* p, float* x, bool inside) { \
        uint4 v; \
        v.x = v.y = v.z = v.w = 0; \
        if (inside) v = *(GLOBAL const uint4*)p; \
        uint pairs[4] = {v.x, v.y, v.z, v.w}; \
        EACH(i, 8) x[i] = from_##T((ushort)(pairs[i / 2] >> i % 2 * 16)); \
    } \
    ALWAYS(4, T) ALWAYS(8, T) \
    FUNCTION void store4_##T(GLOBAL ushort* p, const float* x) { \
        uint2 v; \
        v.x = pair_##T(x[0], x[1]); v.y = pair_##T(x[2], x[3]); \
        *(GLOBAL uint2*)p = v; \
    } \
    FUNCTION void store8_##T(GLOBAL ushort* p, const float* x) { \
        uint4 v; \
        v.x = pair_##T(x[0], x[1]); v.y = pair_##T(x[2], x[3]); \
        v.z = pair_##T(x[4], x[5]); v.w = pair_##T(x[6], x[7]); \
        *(GLOBAL uint4*)p = v; \
    }

#define ACCESS_BYTES(T, Vector) ACCESS_1(T) ACCESS_4(T, Vector) \
    FUNCTION void load_if8_##T(GLOBAL const stored_##T* p, float* x, bool inside) { \
        uint2 v; \
        v.x = v.y = 0; \
        if (inside) v = *(GLOBAL const uint2*)p; \
        EACH(i, 8) x[i] = from_##T((stored_##T)((i < 4 ? v.x : v.y) >> i % 4 * 8)); \
    } \
    ALWAYS(8, T) \
    FUNCTION void store8_##T(GLOBAL stored_##T* p, const float* x) { \
        uint words[2] = {0, 0}; \
        EACH(i, 8) words[i / 4] |= (uint)(uchar)to_##T(x[i]) << i % 4 * 8; \
        uint2 v; \
        v.x = words[0]; v.y = words[1]; \
        *(GLOBAL uint2*)p = v; \
    }

ACCESS(float32, float4)
ACCESS(int32, int4)
ACCESS_BYTES(uint8, uchar4)
ACCESS_BYTES(int8, char4)
ACCESS_HALVES(float16)
ACCESS_HALVES(bfloat16)
