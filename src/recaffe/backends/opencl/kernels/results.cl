// The epilogue of a product. This thread's sums[i][j] belongs at ROW(i) and COLUMN(j).

#define AT_EACH_PLACE(statement) \
    EACH(r, ROWS_AT_ONCE) EACH(v, OWN_COLUMNS / WIDTH) { \
        const uint i = turn * ROWS_AT_ONCE + r, j = v * WIDTH; \
        const index_t row = ROW(i), column = COLUMN(j); \
        if (row < A_count && column < B_count) statement \
    }

EACH(turn, OWN_ROWS / ROWS_AT_ONCE) {
    float held[ROWS_AT_ONCE][OWN_COLUMNS / WIDTH][HELD][WIDTH];
    AT_EACH_PLACE(PRELOAD(held[r][v]))
    AT_EACH_PLACE(EPILOGUE(sums[i] + j, held[r][v]))
}
