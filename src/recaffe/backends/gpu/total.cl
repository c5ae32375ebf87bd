// The sum of `splits` partial results, in a fixed order, and then the epilogue.
//
// SHARERS threads share each run of WIDTH results. LOAD declares `part`, from `split` and `i`.

#define OWNERS (GROUP_SIZE / SHARERS)

const uint sharer = THREAD / OWNERS;
const index_t i = ((index_t)GROUP_X * OWNERS + THREAD % OWNERS) * WIDTH;
float total[WIDTH], held[HELD][WIDTH];
EACH(l, WIDTH) total[l] = 0.0f;
if (i < count) {
    if (sharer == 0) PRELOAD(held)
    _Pragma("unroll 4")
    for (index_t split = sharer; split < splits; split += SHARERS) {
        LOAD
        EACH(l, WIDTH) total[l] += part[l];
    }
}
#if SHARERS > 1
LOCAL float totals[WIDTH][GROUP_SIZE];
EACH(l, WIDTH) totals[l][THREAD] = total[l];
BARRIER;
if (sharer == 0) {
    EACH(other, SHARERS - 1) EACH(l, WIDTH) total[l] += totals[l][THREAD + (other + 1) * OWNERS];
}
#endif
if (i < count && sharer == 0) EPILOGUE(total, held)
