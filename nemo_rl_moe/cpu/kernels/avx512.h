/* The two inner loops for AVX-512. Each holds 24 sums in registers. */
#define DOT_ROWS 6
#define TILE_VECTORS 4

#if PAIRED
#define MULTIPLY_ADD(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#define FIRST(count, from) ((vec)_mm512_maskz_loadu_epi16((1ull << (count)) - 1, from))
#else
#define MULTIPLY_ADD(sum, a, b) _mm512_fmadd_ps(a, b, sum)
#define FIRST(count, from) ((vec)_mm512_maskz_loadu_ps((1u << (count)) - 1, from))
#endif
#define SPAN (LANES * PER_WORD)

/* Without bfloat16 instructions, the dot products read float copies of x and of the weights. */
#define WIDENS_WEIGHTS WIDENS
typedef operand w_operand;
#define widen_row widen

INLINE void dot_step(const int rows, vec *sum, const operand *x, const w_operand *w, idx k,
                     idx line, idx count) {
    vec lines[4];
    UNROLLED for (int j = 0; j < 4; j++) {
        lines[j] = count == SPAN ? (vec)AT(w + j * line) : FIRST(count, w + j * line);
        __asm__("" : "+v"(lines[j])); /* or it would be loaded again for each use */
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        vec row = count == SPAN ? (vec)AT(x + i * k) : FIRST(count, x + i * k);
        __asm__("" : "+v"(row));
        UNROLLED for (int j = 0; j < 4; j++)
            sum[4 * i + j] = MULTIPLY_ADD(sum[4 * i + j], row, lines[j]);
    }
}

/* Take the dot products of each row of x with four rows of w, `line` elements apart. */
INLINE void dots(const int rows, const operand *x, const w_operand *w, idx k, idx line, Ahead ahead,
                 __m128 *totals) {
    vec sum[4 * DOT_ROWS];
    UNROLLED for (int i = 0; i < 4 * rows; i++) sum[i] = (vec){0};
    idx at = 0;
    for (; at + SPAN <= k; at += SPAN) {
        fetch(ahead, at);
        dot_step(rows, sum, x + at, w + at, k, line, SPAN);
    }
    if (at < k) dot_step(rows, sum, x + at, w + at, k, line, (k - at) % SPAN);
    UNROLLED for (int i = 0; i < rows; i++) totals[i] = four_sums(sum + 4 * i);
}

/* sum += six words of a, `a_row` apart, times one row of a tile. */
INLINE void outer_product(vec *sum, const word *a, idx a_row, const word *b) {
    vec row[TILE_VECTORS];
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        row[j] = AT(b + j * LANES);
        __asm__("" : "+v"(row[j]));
    }
    UNROLLED for (int i = 0; i < 6; i++) {
        vec factor = (vec)_mm512_set1_epi32(a[i * a_row]);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
            sum[i * TILE_VECTORS + j] = MULTIPLY_ADD(sum[i * TILE_VECTORS + j], factor, row[j]);
    }
}
