// What the kernels share: vectors, scratch memory, and one matrix product.
//
// The product's left side is read through two tables of offsets, so that a convolution and both its gradients are
// this one loop over the data as it lies.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

using Index = int64_t;
using Offsets = std::vector<Index>;

namespace {

#if defined(KERNEL_LANES)  // lets the tests try another processor's width
constexpr Index LANES = KERNEL_LANES;
#elif defined(__AVX512F__)
constexpr Index LANES = 16;
#elif defined(__AVX__)
constexpr Index LANES = 8;
#else
constexpr Index LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// A tile's sums are ROWS x 2 vectors: 12 of AVX2's 16 registers. With more than 8 rows, their addresses do not fit.
constexpr int ROWS = LANES == 16 ? 8 : 6;

inline Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
inline Vector& at(float* p) { return *reinterpret_cast<Vector*>(p); }
inline const Vector& at(const float* p) { return *reinterpret_cast<const Vector*>(p); }

inline Vector gather(const float* p, Index stride) {
    Vector v = {};
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) v[i] = p[i * stride];
    return v;
}

inline void scatter(Vector v, float* p, Index stride) {
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) p[i * stride] = v[i];
}

inline void add(const float* values, Index count, float* totals) {
    Index i = 0;
    for (; i + LANES <= count; i += LANES) at(totals + i) += at(values + i);
    for (; i < count; ++i) totals[i] += values[i];
}

// e^z within float rounding, for z from -40 to 20; beyond, as at those ends.
inline Vector bounded_exp(Vector z) {
    z = z > -40.f ? z : Vector{} - 40.f;
    z = z < 20.f ? z : Vector{} + 20.f;
    const Integers exponent = __builtin_convertvector(z * 1.44269504f + 127.5f, Integers);
    const Vector whole = __builtin_convertvector(exponent - 127, Vector), r = z - whole * 0.693359375f + whole * 2.12194440e-4f;
    const Vector series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * Vector(exponent << 23);
}

// Rounds pairs of floats to bfloat16, each pair into the place of one float. Its second lies `distance` after its first.
template <int Stride>
void pair_up(const float* values, Index distance, Index count, float* pairs) {
    typedef uint32_t Bits __attribute__((may_alias));
    const Bits* __restrict in = reinterpret_cast<const Bits*>(values);
    Bits* __restrict out = reinterpret_cast<Bits*>(pairs);
    for (Index i = 0; i < count; ++i)
        out[i] = (in[i * Stride] + 0x8000) >> 16 | ((in[i * Stride + (Stride == 2 ? 1 : distance)] + 0x8000) & 0xFFFF0000);
}

// sum + a * b. Of such pairs, both products are added, which some processors do in the time of one.
template <bool Paired>
inline Vector add_product(Vector sum, float a, Vector b) {
    if constexpr (!Paired) return sum + a * b;
    int32_t bits;
    std::memcpy(&bits, &a, sizeof a);
    const Integers left = Integers{} + bits, right = Integers(b);
#if defined(__AVX512BF16__) && !defined(KERNEL_LANES)
    return _mm512_dpbf16_ps(sum, __m512bh(right), __m512bh(left));
#else
    return sum + Vector(left << 16) * Vector(right << 16) + Vector(left & ~0xFFFF) * Vector(right & ~0xFFFF);
#endif
}

// Memory that each thread keeps between calls, aligned to a cache line.
template <int Slot>
float* scratch(Index size) {
    thread_local std::vector<float> memory;
    if (Index(memory.size()) < size + 16) memory.resize(size + 16);
    return memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) & 63) / 4;
}

// `count` runs of adjacent offsets, which start `stride` apart.
inline Offsets steps(Index count, Index stride, Index run = 1) {
    Offsets offsets(count * run);
    for (Index i = 0; i < count; ++i)
        for (Index j = 0; j < run; ++j) offsets[i * run + j] = i * stride + j;
    return offsets;
}

struct Table {
    const Index* offsets;
    Table(const Offsets& all, Index first = 0) : offsets(all.data() + first) {}
};

// out[to[r]][0:width] = sum over k of a[rows[r] + columns[k]] * b[k][0:width]; added to `out` if `adds`.
struct Product {
    const float* a;
    Table rows, columns;
    Index depth;
    const float* b;
    Index b_stride;
    float* out;
    Table to;
    bool adds = false;
};

template <int Rows, int Vectors, bool Paired>
void multiply_tile(const Product& p, Index first, Index count, Index column) {
    if constexpr (Rows > 1)
        if (count < Rows) return multiply_tile<Rows - 1, Vectors, Paired>(p, first, count, column);
    Vector sums[Rows][Vectors] = {};
    const float *row[Rows], *b = p.b + column;
    for (int r = 0; r < Rows; ++r) row[r] = p.a + p.rows.offsets[first + r];
    const Index *k = p.columns.offsets, *end = k + p.depth;
    do {
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r)
            for (int v = 0; v < Vectors; ++v) sums[r][v] = add_product<Paired>(sums[r][v], row[r][*k], at(b + v * LANES));
        b += p.b_stride;
    } while (++k < end);
    float* const out = p.out + column;
    const Index* const to = p.to.offsets + first;
    const bool adds = p.adds;
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r)
        for (int v = 0; v < Vectors; ++v) {
            Vector& place = at(out + to[r] + v * LANES);
            place = adds ? place + sums[r][v] : sums[r][v];
        }
}

// `width` is a multiple of LANES, and the depth is not 0.
template <bool Paired = false>
void multiply(const Product& p, Index rows, Index width) {
    for (Index column = 0; column < width; column += 2 * LANES)
        for (Index row = 0; row < rows; row += ROWS)
            (width - column > LANES ? multiply_tile<ROWS, 2, Paired> : multiply_tile<ROWS, 1, Paired>)(p, row, rows - row, column);
}

// total = the sum of what `work(part, share)` writes to `share`, in an order that no number of threads changes.
template <typename Work>
void sum_over(Index parts, Index size, float* total, Work work) {
    std::fill_n(total, size, 0.f);
#pragma omp parallel for ordered schedule(static, 1) if (parts > 1)
    for (Index part = 0; part < parts; ++part) {
        float* share = scratch<6>(size);
        work(part, share);
#pragma omp ordered
        add(share, size, total);
    }
}

}  // namespace
