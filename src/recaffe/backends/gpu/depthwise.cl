// A depthwise convolution or its data gradient, at RUN neighbouring places of WIDTH channels.
//
// FOR_EACH_LINE loops over the taps on all axes but the last, and says if that line is `inside`.
// Along the last, the SPAN inputs from `start` serve the whole run: output r meets tap t at
// SEEN(r, t), or nowhere if that is negative. LOAD_INPUT and LOAD_WEIGHT declare their namesakes.
// With SUMS, a worker takes every `workers`-th run, and otherwise only one.

const index_t worker = WORKER(i), channel = i - worker * channels;
#if SUMS
float totals[SUMS][WIDTH];
EACH(n, SUMS) EACH(l, WIDTH) totals[n][l] = 0.0f;
for (index_t number = worker; number < runs; number += workers) {
#else
const index_t number = worker;
#endif

PLACE
const index_t first = run * RUN, start = START;
float sums[RUN][WIDTH], held[RUN][HELD][WIDTH];
EACH(r, RUN) EACH(l, WIDTH) sums[r][l] = 0.0f;

FOR_EACH_LINE
    float seen[SPAN][WIDTH];
    EACH(s, SPAN) {
        const index_t source = start + s;
        const bool is_seen = inside && source < source_length;
        LOAD_INPUT
        EACH(l, WIDTH) seen[s][l] = input[l];
    }
    EACH(tap, TAPS) {
        LOAD_WEIGHT
        EACH(r, RUN) if (SEEN((int)r, (int)tap) >= 0) {
            EACH(l, WIDTH) sums[r][l] += seen[SEEN((int)r, (int)tap)][l] * weight[l];
        }
    }
END_OF_LINES

EACH(r, RUN) { const index_t place = first + r; if (place < length) PRELOAD(held[r]) }
EACH(r, RUN) { const index_t place = first + r; if (place < length) EPILOGUE(sums[r], held[r]) }

#if SUMS
}
STORE_TOTALS
#endif
