// Tiles of ROWS by COLUMNS sums of a(row, term) * b(column, term), and then the epilogue.
//
// A group takes every `groups`-th tile. Blocks of 128 bytes of terms arrive in a ring of STAGES,
// which runs ahead from one tile into the next. A tile of an operand has a line for each row, whose
// 16-byte chunks are swizzled so that no access meets a bank twice. An operand whose rows lie side
// by side in memory (A_ACROSS, B_ACROSS) has a line for each term instead.
//
// A_ROW sets `start` and `corner` from `batch` and `row`, and A_TERM declares `offset` and `shift`
// from `term`. The element is at start + offset if A_INSIDE, and is zero otherwise.

#define ROWS (GROUP_SIZE / 2)
#define CHUNK (16 / (uint)sizeof(*a))
#define TERMS (8 * CHUNK)
#define A_BYTES (ROWS * 128)
#define B_BYTES (COLUMNS * 128)
#define B_LOADS (B_BYTES / 16 / GROUP_SIZE)
#define STAGE(n) (shared_memory + (n) * (A_BYTES + B_BYTES))
#define AFTER(n, count) ((n) + 1 == (count) ? 0 : (n) + 1)
// No offset, and beyond every image wherever a window shifts it.
#define NOWHERE (~(index_t)0 / 4 * 3)
#define ALONG(line, chunk) ((line) * 128 + ((chunk) ^ (line) % 8) * 16)
#define ACROSS(term, row, rows) (((term) * (rows) + ((row) ^ (term) % 4 * 8)) * 4)
// B's lines are shuffled so that a thread's sums are runs of WIDTH neighbouring columns.
#define COLUMN_OF(n) \
    ((n) / (4 * WIDTH) * 4 * WIDTH + (n) % 8 / 2 * WIDTH + (n) % (4 * WIDTH) / 8 * 2 + (n) % 2)

const uint lane = THREAD % 32, own_row = THREAD / 32 * 16 + lane / 4;

uint fetched_tile = GROUP_X, fetched_blocks = 0;
index_t first_term, a_starts[4], corners[4][AXES], b_starts[B_LOADS];
auto fetch = [&](uchar* stage) {
    if (fetched_tile < tiles) {
        if (fetched_blocks == 0) {
            LOCATE(fetched_tile)
            first_term = (index_t)part * blocks * TERMS;
            EACH(n, 4) {
#if A_ACROSS
                const index_t row = top + THREAD % (ROWS / 4) * 4;
#else
                const index_t row = top + (n * GROUP_SIZE + THREAD) / 8;
#endif
                A_ROW(a_starts[n], corners[n])
                if (row >= rows) corners[n][0] = NOWHERE;
            }
            EACH(n, B_LOADS) {
#if B_ACROSS
                const index_t column = left + THREAD % (COLUMNS / 4) * 4;
#else
                const uint line = (n * GROUP_SIZE + THREAD) / 8;
                const index_t column = left + COLUMN_OF(line);
#endif
                b_starts[n] = column < columns ? B_START : NOWHERE;
            }
        }
        EACH(n, 4) {
            const uint chunk = n * GROUP_SIZE + THREAD;
#if A_ACROSS
            const uint line = chunk / (ROWS / 4), place = ACROSS(line, chunk % (ROWS / 4) * 4, ROWS);
            const index_t term = first_term + line;
#else
            const uint place = ALONG(THREAD / 8, THREAD % 8) + n * GROUP_SIZE * 16;
            const index_t term = first_term + THREAD % 8 * CHUNK;
#endif
            A_TERM
            const bool inside = term < terms && A_INSIDE(corners[n]);
            start_copy(stage + place, a + (inside ? a_starts[n] + offset : 0), inside);
        }
        EACH(n, B_LOADS) {
            const uint chunk = n * GROUP_SIZE + THREAD;
#if B_ACROSS
            const uint place = chunk * 16;
            const index_t term = first_term + chunk / (COLUMNS / 4), offset = term * b_stride;
#else
            const uint place = ALONG(THREAD / 8, THREAD % 8) + n * GROUP_SIZE * 16;
            const index_t term = first_term + THREAD % 8 * CHUNK, offset = term;
#endif
            const bool inside = term < terms && b_starts[n] != NOWHERE;
            start_copy(stage + A_BYTES + place, b + (inside ? b_starts[n] + offset : 0), inside);
        }
        first_term += TERMS;
        if (++fetched_blocks == blocks) fetched_blocks = 0, fetched_tile += groups;
    }
    end_group_of_copies();
};

#if IS_SPLIT
// x is a head of 11 bits, which TF32 holds, and a tail. Then a b is the heads' product, plus
// a.tail b + a.head b.tail. Those two are 2^-11 as large, so bfloat16 pairs are enough for them.
#define HEAD(x) (as_uint(x) + 0x1000u & 0xFFFFE000u)
#define PLANES(n) (STAGE(STAGES) + (n) * 2 * B_BYTES)
auto split_b = [&](const uchar* tile, uchar* planes) {
    float x[B_LOADS][4];
    EACH(n, B_LOADS) {
        const uint chunk = n * GROUP_SIZE + THREAD;
#if B_ACROSS
        const float* column = (const float*)tile + COLUMN_OF(THREAD % COLUMNS);
        EACH(l, 4) x[n][l] = column[(chunk / COLUMNS * 4 + l) * COLUMNS];
#else
        load4_float32((const float*)tile + chunk * 4, x[n]);
#endif
    }
    EACH(n, B_LOADS) {
        const uint chunk = n * GROUP_SIZE + THREAD;
        const uint place = B_ACROSS ? ALONG(THREAD % COLUMNS, chunk / COLUMNS) : chunk * 16;
        float pairs[4], heads[4];
        EACH(l, 4) {
            heads[l] = as_float(HEAD(x[n][l]));
            pairs[l] = as_float(bfloat16_pair(x[n][l], x[n][l] - heads[l]));
        }
        store4_float32((float*)(planes + place), pairs);
        store4_float32((float*)(planes + B_BYTES + place), heads);
    }
};
uint planes = 0;
#endif

_Pragma("unroll 1")
for (uint n = 0; n < STAGES - !IS_SPLIT; n++) fetch(STAGE(n));
uint stage = 0;
#if IS_SPLIT
await_copies<STAGES - 1>();
split_b(STAGE(0) + A_BYTES, PLANES(0));
#endif

for (uint tile = GROUP_X; tile < tiles; tile += groups) {
    SUM sums[COLUMNS / 2] = {};
    _Pragma("unroll 1")
    for (uint block = 0; block < blocks; block++) {
#if IS_SPLIT
        uint words[32];
        const uint t = lane % 4, home = STAGE(stage) - STAGE(0)
            + (A_ACROSS ? ACROSS(t, own_row, ROWS) : ALONG(own_row, 0) + t * 4);
        EACH(n, 16) {
            // Row own_row + n % 2 * 8, and term t + n / 2 * 4.
            const uint place = A_ACROSS ? (home ^ n % 2 * 32) + n / 2 * 16 * ROWS
                                        : (home ^ n / 2 * 16) + n % 2 * 1024;
            const float x = *(const float*)(shared_memory + place), head = as_float(HEAD(x));
            words[n] = bfloat16_pair(x - head, head);
            words[16 + n] = as_uint(head);
        }
        float recent[COLUMNS / 2];
        await_copies<STAGES - 2>();
        MULTIPLY(recent, words, PLANES(planes));
        planes = 1 - planes;
        fetch(STAGE(stage));
        split_b(STAGE(AFTER(stage, STAGES)) + A_BYTES, PLANES(planes));
        // Tensor cores truncate their sums, so long ones are made here, where they are rounded.
        await_products(recent);
        EACH(n, COLUMNS / 2) sums[n] += recent[n];
#else
        await_copies<STAGES - 2>();
        MULTIPLY(sums, STAGE(stage), STAGE(stage) + A_BYTES);
        fetch(STAGE(stage ? stage - 1 : STAGES - 1));
        await_products(sums);
#endif
        stage = AFTER(stage, STAGES);
    }

    LOCATE(tile)
    EACH(first, COLUMNS / (4 * WIDTH * RUNS_AT_ONCE)) {
#define EACH_RUN EACH(r, RUNS_AT_ONCE) EACH(half, 2)
#define RUN (first * RUNS_AT_ONCE + r)
#define ROW (top + own_row + half * 8)
#define COLUMN (left + (RUN * 4 + lane % 4) * WIDTH)
        float held[RUNS_AT_ONCE][2][HELD][WIDTH];
        EACH_RUN {
            const index_t row = min(ROW, rows - 1), column = min(COLUMN, columns - WIDTH);
            PRELOAD(held[r][half])
        }
        EACH_RUN {
            const index_t row = ROW, column = COLUMN;
            float values[WIDTH];
            EACH(l, WIDTH) values[l] = (float)sums[(RUN * WIDTH + l) / 2 * 4 + half * 2 + l % 2];
            if (row < rows && column < columns) EPILOGUE(values, held[r][half])
        }
    }
}
