/* The three grouped products of a linear layer.
 *
 * Rows are sorted by expert, and ends[e] is where expert e's rows stop. x is [rows, k], w is
 * [experts, n, k] and y is [rows, n], all contiguous. The order of every sum is fixed by the
 * shapes, never by the number of threads.
 */
#include "vectors.h"

/* Return the size of equal blocks that cover `total`. It is a multiple of `unit`, and at most
 * `most` rounded up to such a multiple. */
INLINE idx block_size(idx total, idx most, idx unit) {
    idx blocks = (total + most - 1) / most;
    return blocks ? ((total + blocks - 1) / blocks + unit - 1) / unit * unit : unit;
}

/* Return `total` / `parts`, rounded up. Older CPUs divide 32 bits much faster than 64. */
INLINE idx share_of(uint32_t total, uint32_t parts) { return (total + parts - 1) / parts; }

/* Dynamic scheduling: every thread runs the same loops, and claims task numbers from a shared
 * counter. */
typedef struct { idx *next, seen, drawn; } Turns;

INLINE int my_turn(Turns *turns) {
    if (turns->drawn < turns->seen)
        turns->drawn = __atomic_fetch_add(turns->next, 1, __ATOMIC_RELAXED);
    return turns->drawn == turns->seen++;
}

/* The forward pass takes dot products directly from the operands. Nothing is packed, so a few rows
 * per expert, as in decoding, cost one read of the weights. A row's result does not depend on the
 * other rows. A "line" is a row of w. */

#define COLUMNS 256
#define MOST_ROWS 192

INLINE void put_dots(const int rows, const operand *x, const w_operand *w, float *y, idx n, idx k,
                     idx line, idx apart, Ahead ahead) {
    __m128 totals[DOT_ROWS];
    dots(rows, x, w, k, line, ahead, totals);
    UNROLLED for (int i = 0; i < rows; i++)
        if (apart == 1) _mm_storeu_ps(y + i * n, totals[i]);
        else UNROLLED for (int j = 0; j < 4; j++) y[i * n + j * apart] = totals[i][j];
}

/* Multiply x by four lines of w that are `apart` lines apart; 0 repeats one line. The rows are
 * shared evenly between the passes, as a pass over a single row would wait for its own sums. Each
 * pass prefetches a share of the next four lines, so that the memory bus never idles. */
INLINE void four_lines(const operand *x, const real *w, float *y, idx rows, idx n, idx k, idx apart,
                       float *scratch) {
    const w_operand *lines = WIDENS_WEIGHTS ? (w_operand *)scratch : (w_operand *)w;
    idx line = WIDENS_WEIGHTS ? k : apart * k, unfetched = 4;
    for (int j = 0; WIDENS_WEIGHTS && j < 4; j++) widen(scratch + j * k, w + j * apart * k, k);
    Ahead ahead = {w + (apart == 1 ? 4 : 1) * k, apart * k, 0};
    for (idx passes = (rows + DOT_ROWS - 1) / DOT_ROWS; passes > 0; passes--) {
        idx height = share_of(rows, passes);
        ahead.first += ahead.count * ahead.apart;
        unfetched -= ahead.count = share_of(unfetched, passes);
        UNROLLED for (int count = 1; count <= DOT_ROWS; count++)
            if (count == height) put_dots(count, x, lines, y, n, k, line, apart, ahead);
        rows -= height, x += height * k, y += height * n;
    }
}

/* Compute a block of y = x w^T in float32. With few rows, the four lines come from the block's four
 * quarters, since the hardware prefetches four long streams fastest. */
static void forward_block(const real *x, const real *w, float *y, idx rows, idx columns, idx n,
                          idx k) {
    float wide_x[WIDENS ? rows * k : 1] ALIGNED, scratch[WIDENS_WEIGHTS ? 4 * k : 1] ALIGNED;
    for (idx i = 0; WIDENS && i < rows; i++) widen_row(wide_x + i * k, x + i * k, k);
    const operand *left = WIDENS ? (operand *)wide_x : (operand *)x;
    idx quarter = columns / 4, apart = rows <= 48 ? quarter : 1, step = rows <= 48 ? 1 : 4;
    for (idx j = 0; j < quarter * step; j += step)
        four_lines(left, w + j * k, y + j, rows, n, k, apart, scratch);
    for (idx j = 4 * quarter; j < columns; j++)
        four_lines(left, w + j * k, y + j, rows, n, k, 0, scratch);
}

static void rounded_block(const real *x, const real *w, real *y, idx rows, idx columns, idx n,
                          idx k) {
    float sums[rows * (COLUMNS + LANES)] ALIGNED;
    forward_block(x, w, sums, rows, columns, COLUMNS + LANES, k);
    for (idx i = 0; i < rows; i++) narrow(y + i * n, sums + i * (COLUMNS + LANES), columns);
}

/* y = x w^T for each expert. y is float32 if `wide` is set. */
void forward(const real *x, const real *w, void *y, const int32_t *ends, idx experts, idx n, idx k,
             idx wide, idx threads) {
    idx next = 0, columns = block_size(n, COLUMNS, 16);
    /* x's block stays in L2 */
    idx most_rows = least(LANES * 24 * 1024 / sizeof(operand) / k + 12, MOST_ROWS);
#pragma omp parallel num_threads(threads)
    {
        Turns turns = {&next, 0, -1};
        for (idx e = 0, start = 0; e < experts; start = ends[e++])
            for (idx j = 0, rows = block_size(ends[e] - start, most_rows, DOT_ROWS); j < n;
                 j += columns)
                for (idx i = start; i < ends[e]; i += rows) {
                    if (!my_turn(&turns)) continue;
                    const real *from = x + i * k, *by = w + (e * n + j) * k;
                    idx height = least(rows, ends[e] - i), width = least(columns, n - j);
                    if (wide || !BFLOAT16)
                        forward_block(from, by, (float *)y + i * n + j, height, width, n, k);
                    else rounded_block(from, by, (real *)y + i * n + j, height, width, n, k);
                }
    }
}

/* The backward pass computes c += a b by outer products on tiles of 6 x TILE, from packed,
 * cache-friendly copies of the operands. DEPTH counts words. */

#define TILE (TILE_VECTORS * LANES)
#define DEPTH 256
#define WIDTH 256
#define HEIGHT 48
#define MOST_HEIGHT (8 * HEIGHT)
#define PITCH (DEPTH + 16) /* a power of two would put all six rows in one cache set */

typedef struct {
    word a[HEIGHT * PITCH], b[DEPTH * WIDTH];
    float sums[BFLOAT16 ? MOST_HEIGHT * WIDTH : LANES]; /* so that a result is rounded once */
} ALIGNED Copies;

/* An output matrix. It is float32 if `wide` is set, else `real`. `add` accumulates into it. */
typedef struct { void *values; idx pitch; int wide, add; } Result;

INLINE void put_vector(Result c, idx at, vec sum) {
    if (c.wide) AT((float *)c.values + at) = c.add ? sum + AT((float *)c.values + at) : sum;
    else store((real *)c.values + at, c.add ? load((real *)c.values + at) + sum : sum);
}

static void put_row(Result c, idx at, const float *sums, idx count) {
    idx j = 0;
    for (; j + LANES <= count; j += LANES) put_vector(c, at + j, AT(sums + j));
    float *floats = (float *)c.values + at;
    real *reals = (real *)c.values + at;
    for (; j < count; j++)
        if (c.wide) floats[j] = c.add ? floats[j] + sums[j] : sums[j];
        else reals[j] = narrowed(c.add ? widened(reals[j]) + sums[j] : sums[j]);
}

INLINE void tile(const word *a, idx a_row, idx a_step, const word *b, Result c, idx at, idx depth,
                 idx rows, idx columns) {
    vec sum[6 * TILE_VECTORS];
    UNROLLED for (int i = 0; i < 6 * TILE_VECTORS; i++) {
        sum[i] = (vec){0};
        idx place = at + i / TILE_VECTORS * c.pitch + i % TILE_VECTORS * LANES + LANES - 1;
        __builtin_prefetch((char *)c.values + place * (c.wide ? 4 : sizeof(real)), 1, 3);
    }
    _Pragma("GCC unroll 4")
    for (const word *end = b + TILE * depth; b < end; a += a_step, b += TILE)
        outer_product(sum, a, a_row, b);
    if (rows == 6 && columns == TILE) {
        UNROLLED for (int i = 0; i < 6 * TILE_VECTORS; i++)
            put_vector(c, at + i / TILE_VECTORS * c.pitch + i % TILE_VECTORS * LANES, sum[i]);
        return;
    }
    float edge[6 * TILE];
    UNROLLED for (int i = 0; i < 6 * TILE_VECTORS; i++) AT(edge + i * LANES) = sum[i];
    for (idx i = 0; i < rows; i++) put_row(c, at + i * c.pitch, edge + i * TILE, columns);
}

/* Pack `count` reals into `size` words, padded with zeros. With paired bfloat16, a word's second
 * value comes from the next row, `pitch` further on, if `left` says that there is one. */
INLINE void copy_across(word *to, const real *from, idx pitch, idx left, idx count,
                        const idx size) {
    UNROLLED for (idx at = 0; at < size; at += LANES) {
        vec rows[2] = {{0}, {0}};
        UNROLLED for (int row = 0; row < PER_WORD; row++)
            if (row < left && at < count)
                rows[row] = load_some(from + row * pitch + at, count - at);
        AT(to + at) = PAIRED ? (vec)((words)rows[0] >> 16 | (words)rows[1]) : rows[0];
    }
}

/* Pack `count` consecutive reals of one row into whole words. */
INLINE void copy_along(word *to, const real *from, idx count) {
    if (WIDENS) return widen((float *)to, from, count);
    to[(count - 1) / PER_WORD] = 0;
    memcpy(to, from, count * sizeof(real));
}

/* Multiply a [rows, depth] by b [depth, columns] into c [rows <= MOST_HEIGHT, columns <= WIDTH]. If
 * `turned` is set, a is stored transposed. */
INLINE void product(const int turned, const real *a, idx lda, const real *b, idx ldb, Result c,
                    idx rows, idx columns, idx total_depth, Copies *copies) {
    idx step = block_size(total_depth, DEPTH * PER_WORD, PER_WORD);
    int in_parts = BFLOAT16 && !c.wide && step < total_depth;
    Result to = in_parts ? (Result){copies->sums, WIDTH, 1, 0} : c;
    to.wide |= !BFLOAT16;
    for (idx from = 0; from < total_depth; from += step, to.add = 1) {
        idx count = least(step, total_depth - from), depth = (count + PER_WORD - 1) / PER_WORD;
        for (idx p = 0; p < count; p += PER_WORD)
            for (idx j = 0; j < columns; j += TILE) {
                const real *row = b + (from + p) * ldb + j;
                UNROLLED for (int ahead = 4; ahead < 4 + PER_WORD; ahead++)
                    UNROLLED for (idx at = 0; at < TILE; at += 64 / sizeof(real))
                        __builtin_prefetch(row + (ahead + 4 * PAIRED) * ldb + at, 0, 3);
                copy_across(copies->b + j * depth + p / PER_WORD * TILE, row, ldb, count - p,
                            columns - j, TILE);
            }
        for (idx top = 0; top < rows; top += HEIGHT) {
            idx height = least(HEIGHT, rows - top);
            for (idx p = 0; turned && p < count; p += PER_WORD)
                copy_across(copies->a + p / PER_WORD * HEIGHT, a + (from + p) * lda + top, lda,
                            count - p, height, HEIGHT);
            for (idx i = 0; !turned && i < (height + 5) / 6 * 6; i++)
                copy_along(copies->a + i * PITCH, a + (top + least(i, height - 1)) * lda + from,
                           count);
            for (idx i = 0; i < height; i += 6)
                for (idx j = 0; j < columns; j += TILE)
                    tile(copies->a + i * (turned ? 1 : PITCH), turned ? 1 : PITCH,
                         turned ? HEIGHT : 1, copies->b + j * depth, to, (top + i) * to.pitch + j,
                         depth, least(6, height - i), least(TILE, columns - j));
        }
    }
    for (idx i = 0; in_parts && i < rows; i++)
        put_row(c, i * c.pitch, copies->sums + i * WIDTH, columns);
}

/* dx = dy w for each expert. dx is float32 if `wide` is set. */
void input_gradient(const real *dy, const real *w, void *dx, const int32_t *ends, idx experts,
                    idx n, idx k, idx wide, idx threads) {
    idx next = 0, columns = block_size(k, WIDTH, TILE), size = wide ? 4 : sizeof(real);
#pragma omp parallel num_threads(threads)
    {
        Turns turns = {&next, 0, -1};
        Copies copies;
        for (idx e = 0, start = 0; e < experts; start = ends[e++])
            for (idx i = start, rows = block_size(ends[e] - start, MOST_HEIGHT, 6); i < ends[e];
                 i += rows)
                for (idx j = 0; j < k; j += columns)
                    if (my_turn(&turns))
                        product(0, dy + i * n, n, w + e * n * k + j, k,
                                (Result){(char *)dx + (i * k + j) * size, k, wide, 0},
                                least(rows, ends[e] - i), least(columns, k - j), n, &copies);
    }
}

/* dw += dy^T x for each expert. dw is float32 if `wide` is set. */
void add_weight_gradient(const real *dy, const real *x, void *dw, const int32_t *ends, idx experts,
                         idx n, idx k, idx wide, idx threads) {
    idx next = 0, columns = block_size(k, WIDTH, TILE), rows = block_size(n, MOST_HEIGHT, 6);
    idx size = wide ? 4 : sizeof(real);
#pragma omp parallel num_threads(threads)
    {
        Turns turns = {&next, 0, -1};
        Copies copies;
        for (idx e = 0, start = 0; e < experts; start = ends[e++])
            for (idx j = 0; j < k; j += columns)
                for (idx i = 0; i < n; i += rows)
                    if (my_turn(&turns))
                        product(1, dy + start * n + i, n, x + start * k + j, k,
                                (Result){(char *)dw + ((e * n + i) * k + j) * size, k, wide, 1},
                                least(rows, n - i), least(columns, k - j), ends[e] - start,
                                &copies);
    }
}
