// One worker's share of the gradient of a depthwise convolution's weights, for WIDTH channels and
// one `line` of TAPS taps. The macros are those of depthwise.cl, and LOAD_OUTPUT declares `output`.

const index_t job = JOB(i), channel = i - job * channels;
const index_t worker = WORKER(job), line = job - worker * lines;
float sums[TAPS][WIDTH], held[HELD][WIDTH];
EACH(tap, TAPS) EACH(l, WIDTH) sums[tap][l] = 0.0f;

for (index_t number = worker; number < runs; number += workers) {
    PLACE
    const index_t first = run * RUN, start = START;
    float seen[SPAN][WIDTH], outputs[RUN][WIDTH];
    EACH(s, SPAN) {
        const index_t source = start + s;
        const bool is_seen = inside && source < source_length;
        LOAD_INPUT
        EACH(l, WIDTH) seen[s][l] = input[l];
    }
    EACH(r, RUN) {
        const index_t place = first + r;
        LOAD_OUTPUT
        EACH(l, WIDTH) outputs[r][l] = output[l];
    }
    EACH(tap, TAPS) EACH(r, RUN) EACH(l, WIDTH) {
        sums[tap][l] += seen[SEEN((int)r, (int)tap)][l] * outputs[r][l];
    }
}
EACH(tap, TAPS) EPILOGUE(sums[tap], held)
