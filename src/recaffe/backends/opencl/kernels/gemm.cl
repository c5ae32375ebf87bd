// A tile of C[row][column] = the sum over k of A[row][k] * B[column][k].
//
// A and B need not exist as matrices. For X, either of them:
//   X_OUTER(i, p), X_INNER(k, q)  the shares of a row or column, and of a k, in X_SHARES numbers:
//                                 first an element's offset, then its coordinates in an image
//   X_INSIDE(p, q)                whether those coordinates are inside it; if not, X is zero there
//   X_RUN, X_ALONG_K              how many elements one load takes, and in which direction
//   X_K_FASTEST                   whether neighbouring threads load neighbouring k
//   X_SIDE, X_count               the tile's rows or columns, and the matrix's
// Each thread has OWN_ROWS by OWN_COLUMNS sums. DEPTH words along k pass through local memory at
// a time, while the next are on their way to registers. A word is a float, or two halves if the
// ENGINE multiplies those. Group y takes the y-th `share` of the terms.

#define FLOAT_UNITS 0
#define HALF_UNITS 1
#define TENSOR_CORES 2
#define PER_WORD (ENGINE == FLOAT_UNITS ? 1 : 2)
#define STEP (DEPTH * PER_WORD)

// The skew spreads transposing stores over all banks, and the padding does so for fragments.
#define PITCH(X) (X##_SIDE + (ENGINE == TENSOR_CORES ? 8 : 0))
#define PLACE(X, word, i) ((word) * PITCH(X) + (word) / 4 * (128 / DEPTH) + (i))
#define TILE_WORDS(X) (DEPTH * PITCH(X) + 32)

// A piece is the least that a thread can load and make whole words of.
#define PIECE_SIDE(X) (X##_ALONG_K ? 1 : X##_RUN)
#define PIECE_STEP(X) (X##_ALONG_K ? X##_RUN : PER_WORD)
#define PIECE_LOADS(X) (X##_ALONG_K ? 1 : PER_WORD)
#define ACROSS(X) (X##_SIDE / PIECE_SIDE(X))
#define DOWN(X) (STEP / PIECE_STEP(X))
#define PIECES(X) ((ACROSS(X) * DOWN(X) + GROUP_SIZE - 1) / GROUP_SIZE)
#define NUMBER(piece) (THREAD % GROUP_SIZE + (piece) * GROUP_SIZE)
#define EXISTS(X, n) (ACROSS(X) * DOWN(X) % GROUP_SIZE == 0 || NUMBER(n) < ACROSS(X) * DOWN(X))
#define PIECE_I(X, n) \
    ((X##_K_FASTEST ? NUMBER(n) / DOWN(X) : NUMBER(n) % ACROSS(X)) * PIECE_SIDE(X))
#define PIECE_K(X, n) \
    ((X##_K_FASTEST ? NUMBER(n) % DOWN(X) : NUMBER(n) / ACROSS(X)) * PIECE_STEP(X))

// Rows beyond the matrix repeat its last, and their sums are never stored.
#define PREPARE(X, first) \
    index_t X##_outer[PIECES(X)][X##_SHARES]; \
    uint X##_raw[PIECES(X)][PIECE_LOADS(X)][4]; \
    EACH(n, PIECES(X)) { \
        const index_t i = min((index_t)(first + PIECE_I(X, n)), X##_count - PIECE_SIDE(X)); \
        X##_OUTER(i, X##_outer[n]); \
    }

// Bits stay as they are until they are stashed, so that nothing waits for them sooner.
#define FETCH(X, first) \
    EACH(n, PIECES(X)) EACH(load, PIECE_LOADS(X)) { \
        const index_t k = first + PIECE_K(X, n) + load; \
        index_t inner[X##_SHARES]; \
        X##_INNER(k, inner); \
        uint4 bits = (uint4)(0); \
        if (EXISTS(X, n) & (k < end) & X##_INSIDE(X##_outer[n], inner)) { \
            __global const void* source = X + (index_t)(X##_outer[n][0] + inner[0]); \
            if (X##_RUN * sizeof(*X) == 16) bits = *(__global const uint4*)source; \
            else if (X##_RUN * sizeof(*X) == 8) bits.xy = *(__global const uint2*)source; \
            else if (sizeof(*X) == 4) bits.x = *(__global const uint*)source; \
            else bits.x = *(__global const ushort*)source; \
        } \
        UNPACK(X##_raw[n][load], bits); \
    }

#define UNPACK(to, v) { (to)[0] = (v).x; (to)[1] = (v).y; (to)[2] = (v).z; (to)[3] = (v).w; }
#define HALF_AT(raw, e) ((ushort)(raw[(e) / 2 % 4] >> (e) % 2 * 16))
#define AS_FLOAT(X, raw, e) \
    (sizeof(*X) == 4 ? raw[(e) % 4] : as_uint(from_float16(HALF_AT(raw, e))))
#define AS_HALF(X, raw, e) \
    (uint)(sizeof(*X) == 2 ? HALF_AT(raw, e) : to_float16(as_float(raw[(e) % 4])))
#define WORD(X, low, e, high, f) \
    (PER_WORD == 1 ? AS_FLOAT(X, low, e) : AS_HALF(X, low, e) | AS_HALF(X, high, f) << 16)
#define WORD_ACROSS(X, n, e) WORD(X, X##_raw[n][0], e, X##_raw[n][PIECE_LOADS(X) - 1], e)

#define STASH(X, side) \
    EACH(n, PIECES(X)) if (EXISTS(X, n)) { \
        __local uint* tile = (__local uint*)X##_tiles[side]; \
        const uint i = PIECE_I(X, n), word = PIECE_K(X, n) / PER_WORD; \
        if (X##_ALONG_K) { \
            EACH(w, X##_RUN / PER_WORD) tile[PLACE(X, word, i) + PLACE(X, w, 0)] = \
                WORD(X, X##_raw[n][0], w * PER_WORD, X##_raw[n][0], w * PER_WORD + 1); \
        } else if (X##_RUN == 1) { \
            tile[PLACE(X, word, i)] = WORD_ACROSS(X, n, 0); \
        } else { \
            EACH(q, X##_RUN / 4) X##_tiles[side][PLACE(X, word, i) / 4 + q] = (uint4)( \
                WORD_ACROSS(X, n, 4 * q), WORD_ACROSS(X, n, 4 * q + 1), \
                WORD_ACROSS(X, n, 4 * q + 2), WORD_ACROSS(X, n, 4 * q + 3)); \
        } \
    }

// A thread takes four words from each `gap` of a tile's line.
#define READ(X, to, count, word, first, gap) \
    EACH(q, (count) / 4) { \
        const uint4 four = X##_tiles[side][(PLACE(X, word, 0) + q * (gap)) / 4 + (first) / 4]; \
        UNPACK(to + 4 * q, four); \
    }

// 32 threads form a block of lanes, LANES_ACROSS wide, in which each has 4 rows and RUN columns.
#define LANES_ACROSS (ENGINE == TENSOR_CORES ? 4 : 8)
#define LANES_DOWN (32 / LANES_ACROSS)
#define RUN (32 / LANES_ACROSS)
#define WARPS_ACROSS (B_SIDE / (OWN_COLUMNS * LANES_ACROSS))

LOCAL uint4 A_tiles[2][TILE_WORDS(A) / 4], B_tiles[2][TILE_WORDS(B) / 4];

const index_t batch = GROUP_Z, band = BAND(GROUP_X);
const index_t top = band * A_SIDE, left = (GROUP_X - band * tiles_across) * B_SIDE;
const index_t begin = GROUP_Y * share, end = min(begin + share, terms);
const uint lane_x = THREAD % LANES_ACROSS, lane_y = THREAD % 32 / LANES_ACROSS;
const uint warp_top = THREAD / 32 / WARPS_ACROSS * (OWN_ROWS * LANES_DOWN);
const uint warp_left = THREAD / 32 % WARPS_ACROSS * (OWN_COLUMNS * LANES_ACROSS);

float sums[OWN_ROWS][OWN_COLUMNS];
EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) sums[i][j] = 0.0f;

PREPARE(A, top)
PREPARE(B, left)
FETCH(A, begin)
FETCH(B, begin)
uint side = 0;
for (index_t next = begin + STEP; next < end + STEP; next += STEP, side ^= 1) {
    STASH(A, side)
    STASH(B, side)
    BARRIER;
    FETCH(A, next)
    FETCH(B, next)
#if ENGINE == TENSOR_CORES
    // Each instruction takes two of a lane's rows, and gives it columns j and j + 4 of its run.
    EACH(eighth, DEPTH / 8) {
        uint a[2][OWN_ROWS], b[2][OWN_COLUMNS / 2];
        EACH(h, 2) {
            const uint word = 8 * eighth + 4 * h;
            READ(A, a[h], OWN_ROWS, word, lane_x * PITCH(A) + warp_top + 4 * lane_y, 32)
            READ(B, b[h], OWN_COLUMNS / 2, word, lane_x * PITCH(B) + warp_left + 4 * lane_y, 32)
        }
        EACH(pair, OWN_ROWS / 2) EACH(j, OWN_COLUMNS / 2) {
            const uint i = 2 * pair, at = j / 4 * 8 + j % 4;
            __asm__("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(sums[i][at]), "+f"(sums[i][at + 4]),
                  "+f"(sums[i + 1][at]), "+f"(sums[i + 1][at + 4])
                : "r"(a[0][i]), "r"(a[0][i + 1]), "r"(a[1][i]), "r"(a[1][i + 1]),
                  "r"(b[0][j]), "r"(b[1][j]));
        }
    }
#else
#if ENGINE == HALF_UNITS
    half2 partial[OWN_ROWS][OWN_COLUMNS];
    EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) partial[i][j] = (half2)((half)0.0f);
#endif
    EACH(word, DEPTH) {
        uint a[OWN_ROWS], b[OWN_COLUMNS];
        READ(A, a, OWN_ROWS, word, warp_top + 4 * lane_y, 4 * LANES_DOWN)
        READ(B, b, OWN_COLUMNS, word, warp_left + 4 * lane_x, 32)
        EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) {
#if ENGINE == HALF_UNITS
            const union { uint word; half2 pair; } from_a = {a[i]}, from_b = {b[j]};
            partial[i][j] += from_a.pair * from_b.pair;
#else
            sums[i][j] += as_float(a[i]) * as_float(b[j]);
#endif
        }
    }
#if ENGINE == HALF_UNITS
    EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) {
        sums[i][j] += (float)partial[i][j].x + (float)partial[i][j].y;
    }
#endif
#endif
}

#if ENGINE != FLOAT_UNITS
// An operand or a partial sum may have overflowed, which an epilogue such as ReLU could hide.
float probe = 0.0f;
EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) probe += 0.0f * sums[i][j];
WATCH(probe == 0.0f ? 0.0f : 65536.0f)
#endif

#define ROWS_AT_ONCE (HELD == 1 ? 4 : HELD == 2 ? 2 : 1)
#define AT_EACH_PLACE(statement) \
    EACH(r, ROWS_AT_ONCE) EACH(v, OWN_COLUMNS / WIDTH) { \
        const uint i = turn * ROWS_AT_ONCE + r, j = v * WIDTH; \
        const index_t row = top + warp_top + 4 * lane_y + i / 4 * (4 * LANES_DOWN) + i % 4; \
        const index_t column = left + warp_left + RUN * lane_x + j / RUN * 32 + j % RUN; \
        if (row < A_count && column < B_count) statement \
    }

EACH(turn, OWN_ROWS / ROWS_AT_ONCE) {
    float held[ROWS_AT_ONCE][OWN_COLUMNS / WIDTH][HELD][WIDTH];
    AT_EACH_PLACE(PRELOAD(held[r][v]))
    AT_EACH_PLACE(EPILOGUE(sums[i] + j, held[r][v]))
}
