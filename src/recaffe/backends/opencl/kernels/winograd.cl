// M X M' for one channel of one tile, where X is FROM by FROM and the matrix M is TO by FROM.
//
// Either side may be a tile of an image or a place in TO * TO planes. SOURCE(a, b) and
// TARGET(a, b) declare the `y` and `x` of a tile's element, and whether it is `inside`.
// LOAD declares `element`.

const index_t tile = TILE(i), channel = i - tile * channels;
const index_t band = BAND(tile), tile_x = tile - band * tiles_across;
const index_t image = IMAGE(band), tile_y = band - image * tiles_down;
const float matrix[TO][FROM] = MATRIX;

float patch[FROM][FROM];
EACH(a, FROM) EACH(b, FROM) {
    SOURCE(a, b)
    patch[a][b] = 0.0f;
    if (inside) { LOAD patch[a][b] = element[0]; }
}

float results[TO][TO], held[TO][TO][HELD][WIDTH];
EACH(a, TO) {
    float line[FROM];
    EACH(b, FROM) {
        line[b] = 0.0f;
        EACH(c, FROM) if (matrix[a][c] != 0.0f) line[b] += matrix[a][c] * patch[c][b];
    }
    EACH(b, TO) {
        results[a][b] = 0.0f;
        EACH(c, FROM) if (matrix[b][c] != 0.0f) results[a][b] += matrix[b][c] * line[c];
    }
}

EACH(a, TO) EACH(b, TO) { TARGET(a, b) if (inside) PRELOAD(held[a][b]) }
EACH(a, TO) EACH(b, TO) { TARGET(a, b) if (inside) EPILOGUE(results[a] + b, held[a][b]) }
