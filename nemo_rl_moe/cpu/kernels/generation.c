/* Generation's small steps, each in one call. Between two reads of the weights every cache is cold,
 * and there a handful of torch calls costs more than their arithmetic. Everything is contiguous
 * float32, and nothing has a backward. */
#include <math.h>
#include <stdlib.h>

#include "products.c"

/* e^x as 2^n e^r, with |r| <= ln 2 / 2 and e^r by its series. */
INLINE vec exponential(vec x) {
    /* This order keeps a NaN. */
    x = _mm256_min_ps(_mm256_set1_ps(88.0f), _mm256_max_ps(_mm256_set1_ps(-87.0f), x));
    vec n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f, sum = _mm256_set1_ps(1.0f);
    UNROLLED for (int term = 7; term > 0; term--)
        sum = _mm256_fmadd_ps(sum, r * (1.0f / term), _mm256_set1_ps(1.0f));
    __m256i power =
        _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127)), 23);
    return sum * _mm256_castsi256_ps(power);
}

INLINE float lane_sum(vec v) {
    return (v[0] + v[4]) + (v[1] + v[5]) + ((v[2] + v[6]) + (v[3] + v[7]));
}

/* y = x w^T */
void linear(const float *x, const float *w, float *y, idx rows, idx n, idx k, idx threads) {
    int32_t end = rows;
    forward(x, w, y, &end, 1, n, k, threads);
}

/* y = x w^T + scale (x a^T) b^T */
void adapted_linear(const float *x, const float *w, const float *a, const float *b,
                    const float *scale, float *y, idx rows, idx n, idx k, idx rank, idx threads) {
    linear(x, w, y, rows, n, k, threads);
#pragma omp parallel for num_threads(threads)
    for (idx row = 0; row < rows; row += 3) {
        idx count = least(3, rows - row);
        float low[count * rank], change[count * n];
        forward_block(x + row * k, a, low, count, rank, rank, k);
        forward_block(low, b, change, count, n, n, rank);
        _Pragma("omp simd") for (idx at = 0; at < count * n; at++)
            y[row * n + at] += *scale * change[at];
    }
}

void rms_norm(const float *x, const float *weight, const float *eps, float *y, idx rows,
              idx width) {
    for (idx row = 0; row < rows; row++, x += width, y += width) {
        vec squares = _mm256_setzero_ps();
        idx at = 0;
        for (; at + LANES <= width; at += LANES) squares += AT(x + at) * AT(x + at);
        float total = lane_sum(squares);
        for (; at < width; at++) total += x[at] * x[at];
        float scale = 1 / sqrtf(total / width + *eps);
        _Pragma("omp simd") for (at = 0; at < width; at++) y[at] = x[at] * scale * weight[at];
    }
}

/* x [token, head, 2 * half], cosines and sines [token, half] */
void rotate(const float *x, const float *cosines, const float *sines, float *y, idx tokens,
            idx heads, idx half) {
    for (idx row = 0; row < tokens * heads; row++, x += 2 * half, y += 2 * half) {
        const float *c = cosines + row / heads * half, *s = sines + row / heads * half;
        _Pragma("omp simd") for (idx at = 0; at < half; at++) {
            y[at] = x[at] * c[at] - x[half + at] * s[at];
            y[half + at] = x[half + at] * c[at] + x[at] * s[at];
        }
    }
}

/* Every token through its chosen experts. probs is [token, top-k]; scratch has (dim + 3 * width) a
 * routed row. */
void experts(const float *x, const int64_t *chosen, const float *probs, const float *w1,
             const float *w2, float *scratch, int32_t *row_of, float *y, idx tokens, idx topk,
             idx count, idx dim, idx width, idx threads) {
    idx total = tokens * topk;
    float *rows = scratch, *gate_up = rows + total * dim, *inner = gate_up + total * 2 * width;
    int32_t ends[count];
    memset(ends, 0, sizeof ends);
    for (idx at = 0; at < total; at++) ends[chosen[at]]++;
    for (int32_t e = 0, start = 0, size; e < count; e++, start += size) {
        size = ends[e];
        ends[e] = start;
    }
    for (idx at = 0; at < total; at++) row_of[at] = ends[chosen[at]]++;
#pragma omp parallel for num_threads(threads)
    for (idx at = 0; at < total; at++)
        memcpy(rows + row_of[at] * dim, x + at / topk * dim, dim * sizeof(float));
    forward(rows, w1, gate_up, ends, count, 2 * width, dim, threads);
#pragma omp parallel for num_threads(threads)
    for (idx at = 0; at < total; at++) {
        const float *gate = gate_up + row_of[at] * 2 * width, *up = gate + width;
        float *to = inner + row_of[at] * width, weight = probs[at];
        idx j = 0;
        for (; j + LANES <= width; j += LANES)
            AT(to + j) = AT(gate + j) / (1.0f + exponential(-AT(gate + j))) * AT(up + j) * weight;
        for (; j < width; j++) to[j] = gate[j] / (1 + expf(-gate[j])) * up[j] * weight;
    }
    forward(inner, w2, rows, ends, count, dim, width, threads);
#pragma omp parallel for num_threads(threads)
    for (idx token = 0; token < tokens; token++) {
        memset(y + token * dim, 0, dim * sizeof(float));
        for (idx at = token * topk; at < (token + 1) * topk; at++)
            _Pragma("omp simd") for (idx j = 0; j < dim; j++)
                y[token * dim + j] += rows[row_of[at] * dim + j];
    }
}

/* Scores become their softmax, beside a sink's logit. There is room for a vector after them. */
static void softmax(float *scores, idx count, float scale, float sink) {
    for (idx at = count; at < count + LANES; at++) scores[at] = -INFINITY;
    vec highest = AT(scores), sum = _mm256_setzero_ps();
    for (idx at = 0; at < count; at += LANES) highest = _mm256_max_ps(highest, AT(scores + at));
    float most = highest[0];
    for (int lane = 1; lane < LANES; lane++) most = highest[lane] > most ? highest[lane] : most;
    for (idx at = 0; at < count; at += LANES)
        sum += AT(scores + at) = exponential((AT(scores + at) - most) * scale);
    float total = lane_sum(sum) + expf(sink - most * scale);
    for (idx at = 0; at < count; at += LANES) AT(scores + at) /= total;
}

/* y += weights [count] times values [count, width] */
static void add_weighted(const float *weights, const float *values, float *y, idx count,
                         idx width) {
    idx j = 0;
    for (; j + 4 * LANES <= width; j += 4 * LANES) {
        vec sum[4] = {AT(y + j), AT(y + j + LANES), AT(y + j + 2 * LANES), AT(y + j + 3 * LANES)};
        for (idx t = 0; t < count; t++)
            UNROLLED for (int i = 0; i < 4; i++)
                sum[i] = _mm256_fmadd_ps(_mm256_set1_ps(weights[t]),
                                         AT(values + t * width + j + i * LANES), sum[i]);
        UNROLLED for (int i = 0; i < 4; i++) AT(y + j + i * LANES) = sum[i];
    }
    for (idx t = 0; j < width && t < count; t++)
        _Pragma("omp simd") for (idx at = j; at < width; at++)
            y[at] += weights[t] * values[t * width + at];
}

/* Store each reader's new key and value, and attend over its prompt's and its own. The two stores
 * are [head, stored, size, width]. A reader is {its place in `blocks`, its prompt's tokens, its own
 * tokens}; there its prompt's blocks are listed, then its own. y starts as zeros. */
void attend(const float *query, const float *key, const float *value, float *keys, float *values,
            const int64_t *blocks, const int64_t *readers, const float *scale, const float *sinks,
            float *y, idx count, idx heads, idx repeats, idx k, idx v, idx stored, idx size,
            idx longest, idx threads) {
    idx pitch = longest + LANES;
#pragma omp parallel num_threads(threads)
    {
        float *scores = malloc(repeats * pitch * sizeof(float));
        struct { idx slot, first, tokens; } *runs = malloc((longest / size + 2) * sizeof *runs);
        /* A head at a time, so that its readers find their prompt in the cache. */
#pragma omp for collapse(2) schedule(static)
        for (idx head = 0; head < heads; head++)
            for (idx r = 0; r < count; r++) {
                const int64_t *block = blocks + readers[3 * r];
                idx at = r * heads + head, length = 0, last = -1;
                for (int part = 1; part <= 2; part++)
                    for (idx left = readers[3 * r + part]; left > 0; left -= size) {
                        runs[++last].slot = (head * stored + *block++) * size;
                        runs[last].first = length;
                        length += runs[last].tokens = least(left, size);
                    }
                idx newest = runs[last].slot + runs[last].tokens - 1;
                memcpy(keys + newest * k, key + at * k, k * sizeof(float));
                memcpy(values + newest * v, value + at * v, v * sizeof(float));
                for (idx n = 0; n <= last; n++)
                    forward_block(query + at * repeats * k, keys + runs[n].slot * k,
                                  scores + runs[n].first, repeats, runs[n].tokens, pitch, k);
                for (idx i = 0; i < repeats; i++) {
                    float *weights = scores + i * pitch, *to = y + (at * repeats + i) * v;
                    softmax(weights, length, *scale, sinks[head * repeats + i]);
                    for (idx n = 0; n <= last; n++)
                        add_weighted(weights + runs[n].first, values + runs[n].slot * v, to,
                                     runs[n].tokens, v);
                }
            }
        free(runs);
        free(scores);
    }
}
