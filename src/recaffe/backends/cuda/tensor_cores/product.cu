// Tiles of ROWS by COLUMNS sums of a(row, term) * b(column, term), and then the epilogue.
//
// A group takes every `groups`-th tile. Blocks of 128 bytes of terms arrive in a ring of STAGES,
// which runs ahead from one tile into the next. A tile of an operand has a line for each row, whose
// 16-byte chunks are swizzled so that no access meets a bank twice. An operand whose rows lie side
// by side in memory (A_ACROSS, B_ACROSS) has a line for each term instead.
//
// A_ROW sets `start` and `corner` from `batch` and `row`, and A_TERM declares `offset` and `shift`
// from `term`. The element is at start + offset if A_INSIDE, and is zero otherwise.
//
// Where a stage gets the same block of b every time round, only the first `b_fetches` bring it.
// PENDING products may still be running when the next begins. The last SUMS results of the epilogue
// are added up by column, and STORE_TOTALS writes them in the group's own row.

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

uint fetched_tile = GROUP_X, fetched_blocks = 0, fetches = 0;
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
        if (fetches++ < b_fetches) EACH(n, B_LOADS) {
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
            pairs[l] = as_float(pair_bfloat16(x[n][l], x[n][l] - heads[l]));
        }
        store4_float32((float*)(planes + place), pairs);
        store4_float32((float*)(planes + B_BYTES + place), heads);
    }
};
uint planes = 0;
#endif

_Pragma("unroll 1")
for (uint n = 0; n < STAGES - !IS_SPLIT - PENDING; n++) fetch(STAGE(n));
uint stage = 0;
#if IS_SPLIT
await_copies<STAGES - 1>();
split_b(STAGE(0) + A_BYTES, PLANES(0));
#endif

// A lane ends with the sums of one column in each run.
#define RUNS (COLUMNS / (4 * WIDTH))
float column_sums[SUMS + !SUMS][RUNS] = {};

for (uint tile = GROUP_X; tile < tiles; tile += groups) {
#ifdef PREFETCH
    // The epilogue's operands come as far as the second-level cache meanwhile.
    {
        LOCATE(tile)
        const index_t row = top + THREAD / 2;
        EACH(n, (COLUMNS + 2 * LINE - 1) / (2 * LINE)) {
            const index_t column = left + (n * 2 + THREAD % 2) * LINE;
            if (row < rows && column < min(columns, left + COLUMNS)) { PREFETCH }
        }
    }
#endif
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
            words[n] = pair_bfloat16(x - head, head);
            words[16 + n] = as_uint(head);
        }
        float recent[COLUMNS / 2];
        await_copies<STAGES - 2>();
        MULTIPLY(recent, words, PLANES(planes));
        planes = 1 - planes;
        fetch(STAGE(stage));
        split_b(STAGE(AFTER(stage, STAGES)) + A_BYTES, PLANES(planes));
        // Tensor cores truncate their sums, so long ones are made here, where they are rounded.
        await_products<0>(recent);
        EACH(n, COLUMNS / 2) sums[n] += recent[n];
#else
        await_copies<STAGES - 2 - PENDING>();
        MULTIPLY(sums, STAGE(stage), STAGE(stage) + A_BYTES);
        fetch(STAGE(stage > PENDING ? stage - 1 - PENDING : stage + STAGES - 1 - PENDING));
        await_products<PENDING>(sums);
#endif
        stage = AFTER(stage, STAGES);
    }
    if (PENDING) await_products<0>(sums);

    LOCATE(tile)
    EACH(run, RUNS) {
        const index_t first_column = left + (run * 4 + lane % 4) * WIDTH;
        float held[2][HELD][WIDTH], totals[SUMS + !SUMS][WIDTH] = {};
        EACH(half, 2) {
            const index_t row = min(top + own_row + half * 8, rows - 1);
            const index_t column = min(first_column, columns - WIDTH);
            PRELOAD(held[half])
        }
        EACH(half, 2) {
            const index_t row = top + own_row + half * 8, column = first_column;
            float values[WIDTH];
            EACH(l, WIDTH) values[l] = (float)sums[(run * WIDTH + l) / 2 * 4 + half * 2 + l % 2];
            if (row < rows && column < columns) EPILOGUE(values, held[half])
        }
        // Eight lanes have the same columns. In each step, two of them share out their work.
        EACH(n, SUMS) {
            EACH(step, 3) {
                const uint bit = 16 >> step, kept = WIDTH / 2 >> step;
                EACH(l, kept ? kept : 1) {
                    const float low = totals[n][l], high = totals[n][l + kept];
                    const float given = lane & bit ? low : high;
                    totals[n][l] = (lane & bit ? high : low) + exchange(given, bit);
                }
            }
            column_sums[n][run] += totals[n][0];
        }
    }
}

#if SUMS
// All of a group's tiles have had the same columns.
await_copies<0>();
float (*by_warp)[SUMS][COLUMNS] = (float (*)[SUMS][COLUMNS])shared_memory;
EACH(n, SUMS) EACH(run, RUNS) {
    const uint column = (run * 4 + lane % 4) * WIDTH + lane / (32 / WIDTH);
    by_warp[THREAD / 32][n][column] = column_sums[n][run];
}
BARRIER;
LOCATE(GROUP_X)
const index_t column = left + THREAD;
if (THREAD < COLUMNS && column < columns) {
    float totals[SUMS] = {};
    EACH(warp, GROUP_SIZE / 32) EACH(n, SUMS) totals[n] += by_warp[warp][n][THREAD];
    STORE_TOTALS
}
#endif
