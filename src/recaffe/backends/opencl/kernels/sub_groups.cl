// A tile of a product, in registers alone. It comes between operands.cl and results.cl.
//
// A group is one sub-group. Its threads have the same rows, which they load together, and
// each has its own columns. On Intel's GPUs a sub-group is one hardware thread, so any lane's word
// of A is an operand for all of them, at no cost.

#define A_LOADERS GROUP_SIZE
#define B_LOADERS 1
#define ROW(i) (top + (i))
#define COLUMN(j) (left + THREAD * OWN_COLUMNS + (j))

// Word w of row or column i is at PLACE in piece number HOLDER of all X's loaders.
#define PIECE_WORDS(X) (X##_ALONG_K ? X##_RUN / PER_WORD : X##_RUN)
#define PLACE(X, i, w) ((X##_ALONG_K ? w : i) % PIECE_WORDS(X))
#define DOWN_TO(X, w) (w * PER_WORD / PIECE_STEP(X))
#define ACROSS_TO(X, i) (i / PIECE_SIDE(X))
#define HOLDER(X, i, w) (X##_K_FASTEST \
    ? ACROSS_TO(X, i) * DOWN(X) + DOWN_TO(X, w) : DOWN_TO(X, w) * ACROSS(X) + ACROSS_TO(X, i))

// Where each thread loads every term of a step, each works out the place of one, for all.
#define SHARES_PLACES(X) (X##_LOADERS == 1 && X##_SHARES > 1 && STEP <= GROUP_SIZE)

// Intel's compiler waits for a load where its branch ends, so what is absent is loaded from a safe
// place, and cleared.
#define FETCH(X) { \
    const index_t own_k = step + THREAD; \
    index_t own_inner[X##_SHARES], inner[X##_SHARES]; \
    X##_INNER(own_k, own_inner); \
    EACH(n, PIECES(X)) EACH(load, PIECE_LOADS(X)) { \
        const uint term = PIECE_K(X, n) + load; \
        const index_t k = step + term; \
        if (!SHARES_PLACES(X)) X##_INNER(k, inner) \
        else EACH(s, X##_SHARES) inner[s] = sub_group_broadcast(own_inner[s], term); \
        const bool is_term = WHOLE_STEPS || k < end; \
        const bool is_there = EXISTS(X, n) & is_term & X##_INSIDE(X##_outer[n], inner); \
        uint4 bits = (uint4)(0); \
        LOAD_BITS(X, is_there ? X##_outer[n][0] + inner[0] : 0) \
        UNPACK(X##_raw[n][load], bits & (is_there ? ~0u : 0u)); \
    } \
}

#define WORDS(X) \
    uint X##_words[PIECES(X)][PIECE_WORDS(X)]; \
    EACH(n, PIECES(X)) EACH(e, PIECE_WORDS(X)) \
        X##_words[n][e] = X##_ALONG_K ? WORD_ALONG(X, n, e) : WORD_ACROSS(X, n, e);

PREPARE(A, top)
PREPARE(B, COLUMN(0))
for (index_t step = begin; step < end; step += STEP) {
    FETCH(A)
    FETCH(B)
    WORDS(A)
    WORDS(B)
    EACH(i, OWN_ROWS) EACH(w, DEPTH) {
        const uint n = HOLDER(A, i, w) / GROUP_SIZE, lane = HOLDER(A, i, w) % GROUP_SIZE;
        const uint a = sub_group_broadcast(A_words[n][PLACE(A, i, w)], lane);
        EACH(j, OWN_COLUMNS) MULTIPLY_ADD(sums[i][j], a, B_words[HOLDER(B, j, w)][PLACE(B, j, w)]);
    }
}
