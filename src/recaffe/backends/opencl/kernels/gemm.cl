// A tile of a product, through local memory. It comes between operands.cl and results.cl.
//
// Each thread has OWN_ROWS by OWN_COLUMNS sums. DEPTH words along k pass through local memory at
// a time, while the next are on their way to registers. If the group has threads for the tile
// several times over, each such slice multiplies its own part of those words.

#define SLICE_THREADS (TILE_ROWS * TILE_COLUMNS / (OWN_ROWS * OWN_COLUMNS))
#define SLICES (GROUP_SIZE / SLICE_THREADS)
#define A_LOADERS GROUP_SIZE
#define B_LOADERS GROUP_SIZE

// The skew spreads transposing stores over all banks, and the padding does so for fragments.
#define PITCH(X) (X##_SIDE + (TENSOR_CORES ? 8 : 0))
#define SKEW (DEPTH < 32 ? 128 / DEPTH : 4)
#define PLACE(X, word, i) ((word) * PITCH(X) + (word) / 4 * SKEW + (i))
#define TILE_WORDS(X) PLACE(X, DEPTH, 0)

// Bits stay as they are until they are stashed, so that nothing waits for them sooner.
#define FETCH(X, first) \
    EACH(n, PIECES(X)) EACH(load, PIECE_LOADS(X)) { \
        const index_t k = first + PIECE_K(X, n) + load; \
        index_t inner[X##_SHARES]; \
        X##_INNER(k, inner); \
        uint4 bits = (uint4)(0); \
        if (EXISTS(X, n) & (k < end) & X##_INSIDE(X##_outer[n], inner)) { \
            LOAD_BITS(X, X##_outer[n][0] + inner[0]) \
        } \
        UNPACK(X##_raw[n][load], bits); \
    }

#define STASH(X, side) \
    EACH(n, PIECES(X)) if (EXISTS(X, n)) { \
        __local uint* tile = (__local uint*)X##_tiles[side]; \
        const uint i = PIECE_I(X, n), word = PIECE_K(X, n) / PER_WORD; \
        if (X##_ALONG_K) { \
            EACH(w, X##_RUN / PER_WORD) \
                tile[PLACE(X, word, i) + PLACE(X, w, 0)] = WORD_ALONG(X, n, w); \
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
#define LANES_ACROSS (TENSOR_CORES ? 4 : 8)
#define LANES_DOWN (32 / LANES_ACROSS)
#define RUN (32 / LANES_ACROSS)
#define WARPS_ACROSS (B_SIDE / (OWN_COLUMNS * LANES_ACROSS))
#define ROW(i) (top + warp_top + 4 * lane_y + (i) / 4 * (4 * LANES_DOWN) + (i) % 4)
#define COLUMN(j) (left + warp_left + RUN * lane_x + (j) / RUN * 32 + (j) % RUN)

LOCAL uint4 A_tiles[2][TILE_WORDS(A) / 4], B_tiles[2][TILE_WORDS(B) / 4];

const uint lane_x = THREAD % LANES_ACROSS, lane_y = THREAD % 32 / LANES_ACROSS;
const uint slice = SLICES > 1 ? THREAD / SLICE_THREADS : 0, member = THREAD - slice * SLICE_THREADS;
const uint warp_top = member / 32 / WARPS_ACROSS * (OWN_ROWS * LANES_DOWN);
const uint warp_left = member / 32 % WARPS_ACROSS * (OWN_COLUMNS * LANES_ACROSS);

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
#if TENSOR_CORES
#if PER_WORD == 2
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#define IN_OUT(sum) "+f"(sum)
#else
#if A_IS_SIGNED
#define MMA "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
#else
#define MMA "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32"
#endif
#define IN_OUT(sum) "+r"(sum)
#endif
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
            __asm__(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : IN_OUT(sums[i][at]), IN_OUT(sums[i][at + 4]),
                  IN_OUT(sums[i + 1][at]), IN_OUT(sums[i + 1][at + 4])
                : "r"(a[0][i]), "r"(a[0][i + 1]), "r"(a[1][i]), "r"(a[1][i + 1]),
                  "r"(b[0][j]), "r"(b[1][j]));
        }
    }
#else
#if PER_WORD == 2
    half2 partial[OWN_ROWS][OWN_COLUMNS];
    EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) partial[i][j] = (half2)((half)0.0f);
#endif
    EACH(word, DEPTH / SLICES) {
        uint a[OWN_ROWS], b[OWN_COLUMNS];
        const uint skipped = slice * (DEPTH / SLICES);
        READ(A, a, OWN_ROWS, word, PLACE(A, skipped, warp_top + 4 * lane_y), 4 * LANES_DOWN)
        READ(B, b, OWN_COLUMNS, word, PLACE(B, skipped, warp_left + 4 * lane_x), 32)
        EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) {
#if PER_WORD == 2
            const union { uint word; half2 pair; } from_a = {a[i]}, from_b = {b[j]};
            partial[i][j] += from_a.pair * from_b.pair;
#else
            MULTIPLY_ADD(sums[i][j], a[i], b[j]);
#endif
        }
    }
#if PER_WORD == 2
    EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) {
        sums[i][j] += (float)partial[i][j].x + (float)partial[i][j].y;
    }
#endif
#endif
}

#if SLICES > 1
// The first slice adds the others' sums to its own, in order.
__local SUM* handed = (__local SUM*)B_tiles + member;
#define HANDED(from, i, j) handed[(((from - 1) * OWN_ROWS + i) * OWN_COLUMNS + j) * SLICE_THREADS]
BARRIER;
if (slice) EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) HANDED(slice, i, j) = sums[i][j];
BARRIER;
if (slice) return;
EACH(s, SLICES - 1) EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) sums[i][j] += HANDED(s + 1, i, j);
#endif

#if PER_WORD == 2
// An operand or a partial sum may have overflowed, which an epilogue such as ReLU could hide.
float probe = 0.0f;
EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) probe += 0.0f * sums[i][j];
WATCH(probe == 0.0f ? 0.0f : 65536.0f)
#endif
