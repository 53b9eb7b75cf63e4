/* The two inner loops for AVX2. Each holds twelve sums in registers and needs the other four.
 * Compilers would spill, so each step is inline assembly, with the sums as operands 0 to 11. */
#define DOT_ROWS 3
#define TILE_VECTORS 2

#define SUMS(s) "+x"(s[0]), "+x"(s[1]), "+x"(s[2]), "+x"(s[3]), "+x"(s[4]), "+x"(s[5]), \
                "+x"(s[6]), "+x"(s[7]), "+x"(s[8]), "+x"(s[9]), "+x"(s[10]), "+x"(s[11])
#define SCRATCH "xmm12", "xmm13", "xmm14", "xmm15", "memory"
#define LOAD(address, reg) "vmovups " address ", %%ymm" #reg "\n"
#define FMA(reg, sum) "vfmadd231ps %%ymm" #reg ", %%ymm15, %" #sum "\n"

/* The dot products read bfloat16 weights in place. One load brings sixteen: a shift makes floats of
 * the even ones, and a mask makes floats of the odd ones. `widen_row` puts x in the same order. */
#define WIDENS_WEIGHTS 0
typedef real w_operand;
#define SPAN (32 / (idx)sizeof(real))
static const uint32_t ODD_HALVES[LANES] ALIGNED = {[0 ... LANES - 1] = 0xffff0000};

INLINE void widen_row(float *to, const real *from, idx count) {
    idx at = 0;
    for (; at + SPAN <= count; at += SPAN) {
        AT(to + at) = (vec)((words)AT(from + at) << 16);
        AT(to + at + LANES) = (vec)((words)AT(from + at) & ODD_HALVES[0]);
    }
    widen(to + at, from + at, count - at);
}

#define WHOLE(address) LOAD(address, 15)
#define EVEN(address) LOAD(address, 15) "vpslld $16, %%ymm15, %%ymm15\n"
#define ODD(address) LOAD(address, 15) "vandps %[odd], %%ymm15, %%ymm15\n"

#define FROM_ROW(count, code) ".if .Lrows >= " #count "\n" code ".endif\n"
#define LINE(read, a, b, c) read FMA(12, a) FROM_ROW(2, FMA(13, b)) FROM_ROW(3, FMA(14, c))
#define STEP(READ, x_at, w_at)                                                    \
    LOAD(x_at "(%[x])", 12)                                                       \
    FROM_ROW(2, LOAD(x_at "(%[x],%[k],4)", 13))                                   \
    FROM_ROW(3, LOAD(x_at "(%[x],%[k],8)", 14))                                   \
    LINE(READ(w_at "(%[w])"), 0, 4, 8) LINE(READ(w_at "(%[w],%[line])"), 1, 5, 9) \
    LINE(READ(w_at "(%[w],%[line],2)"), 2, 6, 10) LINE(READ(w_at "(%[w],%[third])"), 3, 7, 11)
#if BFLOAT16
#define ONE_SPAN STEP(EVEN, "0", "0") STEP(ODD, "32", "0")
#define FOUR_VECTORS ONE_SPAN STEP(EVEN, "64", "32") STEP(ODD, "96", "32")
#else
#define ONE_SPAN STEP(WHOLE, "0", "0")
#define FOUR_VECTORS \
    ONE_SPAN STEP(WHOLE, "32", "32") STEP(WHOLE, "64", "64") STEP(WHOLE, "96", "96")
#endif
/* The number of rows is an assembler symbol, as GCC allows no further operand. */
#define FOR_ROWS(ROWS, code)                                                                 \
    if (rows == ROWS)                                                                        \
    __asm__(".set .Lrows, " #ROWS "\n" code : SUMS(sum)                                      \
            : [x] "r"(x + whole), [w] "r"(w + whole), [k] "r"(k), [odd] "m"(ODD_HALVES),     \
              [line] "r"(line * sizeof *w), [third] "r"(3 * line * sizeof *w)                \
            : SCRATCH)
#define RUN(code) FOR_ROWS(1, code); FOR_ROWS(2, code); FOR_ROWS(3, code)

/* Take the dot products of each row of x with four rows of w, `line` elements apart. */
INLINE void dots(const int rows, const float *x, const w_operand *w, idx k, idx line, Ahead ahead,
                 __m128 *totals) {
    vec sum[12];
    UNROLLED for (int i = 0; i < 12; i++) sum[i] = (vec){0};
    idx whole = 0;
    for (; whole + 4 * LANES <= k; whole += 4 * LANES) {
        fetch(ahead, whole);
        if (!BFLOAT16) fetch(ahead, whole + 16);
        RUN(FOUR_VECTORS);
    }
    for (; whole + SPAN <= k; whole += SPAN) { RUN(ONE_SPAN); }
    UNROLLED for (int i = 0; i < rows; i++) {
        totals[i] = four_sums(sum + 4 * i);
        for (idx p = whole; p < k; p++)
            totals[i] += x[i * k + p] * _mm_setr_ps(widened(w[p]), widened(w[line + p]),
                                                    widened(w[2 * line + p]),
                                                    widened(w[3 * line + p]));
    }
}

#define ROW(address, left, right) "vbroadcastss " address ", %%ymm15\n" FMA(12, left) FMA(13, right)

/* sum += six words of a, `a_row` apart, times one row of a tile. */
INLINE void outer_product(vec *sum, const word *a, idx a_row, const word *b) {
    __asm__(LOAD("(%[b])", 12) LOAD("32(%[b])", 13)
            ROW("(%[a])", 0, 1) ROW("(%[a],%[row],4)", 2, 3) ROW("(%[a],%[row],8)", 4, 5)
            ROW("(%[low])", 6, 7) ROW("(%[low],%[row],4)", 8, 9) ROW("(%[low],%[row],8)", 10, 11)
            : SUMS(sum)
            : [a] "r"(a), [low] "r"(a + 3 * a_row), [b] "r"(b), [row] "r"(a_row)
            : SCRATCH);
}
