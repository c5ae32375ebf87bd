// Loading the operands of C[row][column] = the sum over k of A[row][k] * B[column][k].
//
// A and B need not exist as matrices. For X, either of them:
//   X_OUTER(i, p), X_INNER(k, q)  the shares of a row or column, and of a k, in X_SHARES numbers:
//                                 first an element's offset, then its coordinates in an image
//   X_INSIDE(p, q)                whether those coordinates are inside it; if not, X is zero there
//   X_RUN, X_ALONG_K              how many elements one load takes, and in which direction
//   X_K_FASTEST                   whether neighbouring threads load neighbouring k
//   X_count                       the matrix's rows or columns
// X_LOADERS threads together load X_SIDE of those, and DEPTH words of each, at a time. A word
// holds PER_WORD terms: a float, two halves or four bytes.

#define STEP (DEPTH * PER_WORD)

// A piece is the least that a thread can load and make whole words of.
#define PIECE_SIDE(X) (X##_ALONG_K ? 1 : X##_RUN)
#define PIECE_STEP(X) (X##_ALONG_K ? X##_RUN : PER_WORD)
#define PIECE_LOADS(X) (X##_ALONG_K ? 1 : PER_WORD)
#define ACROSS(X) (X##_SIDE / PIECE_SIDE(X))
#define DOWN(X) (STEP / PIECE_STEP(X))
#define PIECES(X) ((ACROSS(X) * DOWN(X) + X##_LOADERS - 1) / X##_LOADERS)
#define NUMBER(X, piece) (THREAD % X##_LOADERS + (piece) * X##_LOADERS)
#define EXISTS(X, n) (ACROSS(X) * DOWN(X) % X##_LOADERS == 0 || NUMBER(X, n) < ACROSS(X) * DOWN(X))
#define PIECE_I(X, n) \
    ((X##_K_FASTEST ? NUMBER(X, n) / DOWN(X) : NUMBER(X, n) % ACROSS(X)) * PIECE_SIDE(X))
#define PIECE_K(X, n) \
    ((X##_K_FASTEST ? NUMBER(X, n) % DOWN(X) : NUMBER(X, n) / ACROSS(X)) * PIECE_STEP(X))

// Rows beyond the matrix repeat its last, and their sums are never stored.
#define PREPARE(X, first) \
    index_t X##_outer[PIECES(X)][X##_SHARES]; \
    uint X##_raw[PIECES(X)][PIECE_LOADS(X)][4]; \
    EACH(n, PIECES(X)) { \
        const index_t i = min((index_t)(first + PIECE_I(X, n)), X##_count - PIECE_SIDE(X)); \
        X##_OUTER(i, X##_outer[n]); \
    }

#define LOAD_BITS(X, offset) { \
    __global const void* source = X + (index_t)(offset); \
    if (X##_RUN * sizeof(*X) == 16) bits = *(__global const uint4*)source; \
    else if (X##_RUN * sizeof(*X) == 8) bits.xy = *(__global const uint2*)source; \
    else if (X##_RUN * sizeof(*X) == 4) bits.x = *(__global const uint*)source; \
    else if (sizeof(*X) == 2) bits.x = *(__global const ushort*)source; \
    else bits.x = *(__global const uchar*)source; \
}

#define UNPACK(to, v) { (to)[0] = (v).x; (to)[1] = (v).y; (to)[2] = (v).z; (to)[3] = (v).w; }

// Element e of one load.
#define BYTE_AT(raw, e) (raw[(e) / 4 % 4] >> (e) % 4 * 8 & 0xFF)
#define HALF_AT(raw, e) ((ushort)(raw[(e) / 2 % 4] >> (e) % 2 * 16))
#define AS_FLOAT(X, raw, e) \
    (sizeof(*X) == 4 ? raw[(e) % 4] : as_uint(from_float16(HALF_AT(raw, e))))
#define AS_HALF(X, raw, e) \
    (uint)(sizeof(*X) == 2 ? HALF_AT(raw, e) : to_float16(as_float(raw[(e) % 4])))

// Word w of piece n, which runs along k; and the word at place e of one that runs across.
#if PER_WORD == 1
#define WORD_ALONG(X, n, w) AS_FLOAT(X, X##_raw[n][0], w)
#define WORD_ACROSS(X, n, e) AS_FLOAT(X, X##_raw[n][0], e)
#elif PER_WORD == 2
#define WORD_ALONG(X, n, w) \
    (AS_HALF(X, X##_raw[n][0], 2 * w) | AS_HALF(X, X##_raw[n][0], 2 * w + 1) << 16)
#define WORD_ACROSS(X, n, e) \
    (AS_HALF(X, X##_raw[n][0], e) | AS_HALF(X, X##_raw[n][1 % PIECE_LOADS(X)], e) << 16)
#else
#define WORD_ALONG(X, n, w) X##_raw[n][0][w]
#define BYTE_OF(X, n, load, e) (BYTE_AT(X##_raw[n][load % PIECE_LOADS(X)], e) << 8 * load)
#define WORD_ACROSS(X, n, e) \
    (BYTE_OF(X, n, 0, e) | BYTE_OF(X, n, 1, e) | BYTE_OF(X, n, 2, e) | BYTE_OF(X, n, 3, e))
#endif

// This group takes the GROUP_Y-th `share` of the terms of one tile.
const index_t batch = GROUP_Z, band = BAND(GROUP_X);
const index_t top = band * TILE_ROWS, left = (GROUP_X - band * tiles_across) * TILE_COLUMNS;
const index_t begin = GROUP_Y * share, end = min(begin + share, terms);

SUM sums[OWN_ROWS][OWN_COLUMNS];
EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) sums[i][j] = 0;
