/* The three grouped float32 products of a linear layer, for CPUs with AVX2.
 *
 * Rows are sorted by expert, and ends[e] is where expert e's rows stop. x is [rows, k], w is
 * [experts, n, k] and y is [rows, n], all contiguous. The order of every sum is fixed by the
 * shapes, never by the number of threads.
 */
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

typedef int64_t idx;
typedef __m256 vec;
#define LANES 8
#define AT(pointer) (*(__m256_u *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")

/* Both inner loops hold twelve sums in registers and need the other four. Compilers spill
 * there, so a step of each is written out, with the sums as operands 0 to 11. */
#define SUMS(s) "+x"(s[0]), "+x"(s[1]), "+x"(s[2]), "+x"(s[3]), "+x"(s[4]), "+x"(s[5]), \
                "+x"(s[6]), "+x"(s[7]), "+x"(s[8]), "+x"(s[9]), "+x"(s[10]), "+x"(s[11])
#define SCRATCH "xmm12", "xmm13", "xmm14", "xmm15", "memory"
#define LOAD(address, reg) "vmovups " address ", %%ymm" #reg "\n"
#define FMA(reg, sum) "vfmadd231ps %%ymm" #reg ", %%ymm15, %" #sum "\n"

INLINE idx least(idx a, idx b) { return a < b ? a : b; }

/* The size of equal blocks that cover `total`: a multiple of `unit`, and at most `most` rounded up
 * to one. */
INLINE idx block_size(idx total, idx most, idx unit) {
    idx blocks = (total + most - 1) / most;
    return blocks ? ((total + blocks - 1) / blocks + unit - 1) / unit * unit : unit;
}

/* Every thread walks the same loops, and does the tasks whose numbers it draws. */
typedef struct { idx *next, seen, drawn; } Turns;

INLINE int my_turn(Turns *turns) {
    if (turns->drawn < turns->seen)
        turns->drawn = __atomic_fetch_add(turns->next, 1, __ATOMIC_RELAXED);
    return turns->drawn == turns->seen++;
}

/* Forward: dot products straight from the operands. Nothing is packed, so a few rows an expert, as
 * in decoding, cost one read of the weights. A row's result does not depend on which other rows are
 * there. */

INLINE vec pair_sums(vec a, vec b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
}

#define FROM_ROW(count, code) ".if %c[rows] >= " #count "\n" code ".endif\n"
#define LINE(address, a, b, c) \
    LOAD(address, 15) FMA(12, a) FROM_ROW(2, FMA(13, b)) FROM_ROW(3, FMA(14, c))
#define STEP(at)                                                                \
    LOAD(at "(%[x])", 12)                                                       \
    FROM_ROW(2, LOAD(at "(%[x],%[k],4)", 13))                                   \
    FROM_ROW(3, LOAD(at "(%[x],%[k],8)", 14))                                   \
    LINE(at "(%[w])", 0, 4, 8) LINE(at "(%[w],%[line],4)", 1, 5, 9)             \
    LINE(at "(%[w],%[line],8)", 2, 6, 10) LINE(at "(%[w],%[third],4)", 3, 7, 11)
#define OPERANDS(ROWS)                                                    \
    [x] "r"(x + whole), [w] "r"(w + whole), [k] "r"(k), [line] "r"(line), \
    [third] "r"(3 * line), [rows] "i"(ROWS)

/* Up to three rows of x with four lines of w that lie `apart`. At 0 it is one line, four times. */
#define DOTS(ROWS)                                                                                 \
    INLINE void dots##ROWS(const float *x, const float *w, float *y, idx n, idx k, idx apart,      \
                           const float *next) {                                                    \
        vec sum[12];                                                                               \
        UNROLLED for (int i = 0; i < 12; i++) sum[i] = _mm256_setzero_ps();                        \
        idx whole = 0, line = apart * k;                                                           \
        for (; whole + 4 * LANES <= k; whole += 4 * LANES) {                                       \
            if (next) {                                                                            \
                __builtin_prefetch(next + whole, 0, 2);                                            \
                __builtin_prefetch(next + whole + 16, 0, 2);                                       \
            }                                                                                      \
            __asm__(STEP("0") STEP("32") STEP("64") STEP("96")                                     \
                    : SUMS(sum) : OPERANDS(ROWS) : SCRATCH);                                       \
        }                                                                                          \
        for (; whole + LANES <= k; whole += LANES)                                                 \
            __asm__(STEP("0") : SUMS(sum) : OPERANDS(ROWS) : SCRATCH);                             \
        UNROLLED for (int i = 0; i < ROWS; i++) {                                                  \
            vec *s = sum + 4 * i;                                                                  \
            vec halves = pair_sums(pair_sums(s[0], s[1]), pair_sums(s[2], s[3]));                  \
            __m128 total = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);      \
            for (idx p = whole; p < k; p++)                                                        \
                total += x[i * k + p] *                                                            \
                         _mm_setr_ps(w[p], w[line + p], w[2 * line + p], w[3 * line + p]);         \
            if (apart == 1) _mm_storeu_ps(y + i * n, total);                                       \
            else UNROLLED for (int j = 0; j < 4; j++) y[i * n + j * apart] = total[j];             \
        }                                                                                          \
    }
DOTS(1)
DOTS(2)
DOTS(3)

/* The first pass waits for the memory. Each of the next four fetches one of the lines that will
 * follow. */
INLINE void four_lines(const float *x, const float *w, float *y, idx rows, idx n, idx k,
                       idx apart) {
    for (idx pass = 0; rows > 0; pass++, rows -= 3, x += 3 * k, y += 3 * n) {
        const float *next =
            pass >= 1 && pass <= 4 ? w + ((pass - 1) * apart + (apart == 1 ? 4 : 1)) * k : NULL;
        if (rows >= 3) dots3(x, w, y, n, k, apart, next);
        else if (rows == 2) dots2(x, w, y, n, k, apart, NULL);
        else dots1(x, w, y, n, k, apart, NULL);
    }
}

/* With few rows the lines come from the block's quarters, as the hardware fetches four long streams
 * fastest. */
static void forward_block(const float *x, const float *w, float *y, idx rows, idx columns, idx n,
                          idx k) {
    idx quarter = columns / 4, apart = rows <= 48 ? quarter : 1, step = rows <= 48 ? 1 : 4;
    for (idx j = 0; j < quarter * step; j += step)
        four_lines(x, w + j * k, y + j, rows, n, k, apart);
    for (idx j = 4 * quarter; j < columns; j++) four_lines(x, w + j * k, y + j, rows, n, k, 0);
}

/* y = x w^T */
void forward(const float *x, const float *w, float *y, const int32_t *ends, idx experts, idx n,
             idx k, idx threads) {
    idx next = 0, columns = block_size(n, 256, 16);
    idx most_rows = 48 * 1024 / k + 12; /* x's block stays in L2 */
#pragma omp parallel num_threads(threads)
    {
        Turns turns = {&next, 0, -1};
        for (idx e = 0, start = 0; e < experts; start = ends[e++])
            for (idx j = 0, rows = block_size(ends[e] - start, most_rows, 3); j < n; j += columns)
                for (idx i = start; i < ends[e]; i += rows)
                    if (my_turn(&turns))
                        forward_block(x + i * k, w + (e * n + j) * k, y + i * n + j,
                                      least(rows, ends[e] - i), least(columns, n - j), n, k);
    }
}

/* Backward: c += a b by outer products on 6 x 16 tiles, from copies that lie well in the caches. */

#define DEPTH 256
#define WIDTH 256
#define HEIGHT 48
#define PITCH (DEPTH + 16) /* a power of two would put all six rows in one cache set */

typedef struct { float a[HEIGHT * PITCH], b[DEPTH * WIDTH]; } __attribute__((aligned(64))) Copies;

#define ROW(address, left, right) "vbroadcastss " address ", %%ymm15\n" FMA(12, left) FMA(13, right)

INLINE void tile(const float *a, idx a_row, idx a_step, const float *b, float *c, idx ldc,
                 idx depth, idx rows, idx columns, int add) {
    vec sum[12];
    UNROLLED for (int i = 0; i < 12; i++) {
        sum[i] = _mm256_setzero_ps();
        __builtin_prefetch(c + i / 2 * ldc + i % 2 * 15, 1, 3);
    }
    _Pragma("GCC unroll 4") for (const float *end = b + 16 * depth; b < end; a += a_step, b += 16)
        __asm__(LOAD("(%[b])", 12) LOAD("32(%[b])", 13)
                ROW("(%[a])", 0, 1) ROW("(%[a],%[row],4)", 2, 3) ROW("(%[a],%[row],8)", 4, 5)
                ROW("(%[low])", 6, 7) ROW("(%[low],%[row],4)", 8, 9)
                ROW("(%[low],%[row],8)", 10, 11)
                : SUMS(sum)
                : [a] "r"(a), [low] "r"(a + 3 * a_row), [b] "r"(b), [row] "r"(a_row)
                : SCRATCH);
    float edge[6][16];
    int whole = rows == 6 && columns == 16;
    UNROLLED for (int i = 0; i < 12; i++) {
        float *to = (whole ? c + i / 2 * ldc : edge[i / 2]) + i % 2 * LANES;
        if (whole && add) AT(to) += sum[i];
        else AT(to) = sum[i];
    }
    for (idx i = 0; !whole && i < rows; i++)
        for (idx j = 0; j < columns; j++)
            c[i * ldc + j] = add ? c[i * ldc + j] + edge[i][j] : edge[i][j];
}

INLINE void copy_padded(float *to, const float *from, idx count, const idx size) {
    if (count >= size) {
        UNROLLED for (idx at = 0; at < size; at += LANES) AT(to + at) = AT(from + at);
    } else {
        memcpy(to, from, count * sizeof(float));
        memset(to + count, 0, (size - count) * sizeof(float));
    }
}

/* c [rows, columns <= WIDTH] gets a [rows, depth] times b [depth, columns]. A `turned` a is
 * stored [depth, rows]. */
INLINE void product(const int turned, const float *a, idx lda, const float *b, float *c, idx ld,
                    idx rows, idx columns, idx total_depth, int add, Copies *copies) {
    idx step = block_size(total_depth, DEPTH, 1);
    for (idx from = 0; from < total_depth; from += step, add = 1) {
        idx depth = least(step, total_depth - from);
        for (idx p = 0; p < depth; p++)
            for (idx j = 0; j < columns; j += 16) {
                __builtin_prefetch(b + (from + p + 4) * ld + j, 0, 3);
                copy_padded(copies->b + j * depth + p * 16, b + (from + p) * ld + j, columns - j,
                            16);
            }
        for (idx top = 0; top < rows; top += HEIGHT) {
            idx height = least(HEIGHT, rows - top);
            for (idx p = 0; turned && p < depth; p++)
                copy_padded(copies->a + p * HEIGHT, a + (from + p) * lda + top, height, HEIGHT);
            for (idx i = 0; !turned && i < (height + 5) / 6 * 6; i++)
                memcpy(copies->a + i * PITCH, a + (top + least(i, height - 1)) * lda + from,
                       depth * sizeof(float));
            for (idx i = 0; i < height; i += 6)
                for (idx j = 0; j < columns; j += 16)
                    tile(copies->a + i * (turned ? 1 : PITCH), turned ? 1 : PITCH,
                         turned ? HEIGHT : 1, copies->b + j * depth, c + (top + i) * ld + j, ld,
                         depth, least(6, height - i), least(16, columns - j), add);
        }
    }
}

/* dx = dy w */
void input_gradient(const float *dy, const float *w, float *dx, const int32_t *ends, idx experts,
                    idx n, idx k, idx threads) {
    idx next = 0, columns = block_size(k, WIDTH, 16);
#pragma omp parallel num_threads(threads)
    {
        Turns turns = {&next, 0, -1};
        Copies copies;
        for (idx e = 0, start = 0; e < experts; start = ends[e++])
            for (idx i = start, rows = block_size(ends[e] - start, 8 * HEIGHT, 6); i < ends[e];
                 i += rows)
                for (idx j = 0; j < k; j += columns)
                    if (my_turn(&turns))
                        product(0, dy + i * n, n, w + e * n * k + j, dx + i * k + j, k,
                                least(rows, ends[e] - i), least(columns, k - j), n, 0, &copies);
    }
}

/* dw += dy^T x */
void add_weight_gradient(const float *dy, const float *x, float *dw, const int32_t *ends,
                         idx experts, idx n, idx k, idx threads) {
    idx next = 0, columns = block_size(k, WIDTH, 16), rows = block_size(n, 12 * HEIGHT, 6);
#pragma omp parallel num_threads(threads)
    {
        Turns turns = {&next, 0, -1};
        Copies copies;
        for (idx e = 0, start = 0; e < experts; start = ends[e++])
            for (idx j = 0; j < k; j += columns)
                for (idx i = 0; i < n; i += rows)
                    if (my_turn(&turns))
                        product(1, dy + start * n + i, n, x + start * k + j,
                                dw + (e * n + i) * k + j, k, least(rows, n - i),
                                least(columns, k - j), ends[e] - start, 1, &copies);
    }
}
