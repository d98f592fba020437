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

// A tile of ROWS x 2 vectors of sums takes 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
constexpr int ROWS = LANES == 16 ? 12 : 6;

Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
Vector& at(float* p) { return *reinterpret_cast<Vector*>(p); }
const Vector& at(const float* p) { return *reinterpret_cast<const Vector*>(p); }

// Memory that each thread keeps between calls, aligned to a cache line.
template <int Slot>
float* scratch(Index size) {
    thread_local std::vector<float> memory;
    if (Index(memory.size()) < size + 16) memory.resize(size + 16);
    return memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) & 63) / 4;
}

// out[to[r]][0:width] = sum over k of a[rows[r] + columns[k]] * b[k][0:width]; added to `out` if `adds`.
struct Product {
    const float* a;
    const Index *rows, *columns;
    Index depth;
    const float* b;
    Index b_stride;
    float* out;
    const Index* to;
    bool adds;
};

template <int Rows, int Vectors>
void multiply_tile(const Product& p, Index first, Index count, Index column) {
    if constexpr (Rows > 1)
        if (count < Rows) return multiply_tile<Rows - 1, Vectors>(p, first, count, column);
    Vector sums[Rows][Vectors] = {};
    const float *row[Rows], *b = p.b + column;
    for (int r = 0; r < Rows; ++r) row[r] = p.a + p.rows[first + r];
    for (const Index *k = p.columns, *end = k + p.depth; k < end; ++k, b += p.b_stride)
#pragma GCC unroll 16
        for (int r = 0; r < Rows; ++r)
            for (int v = 0; v < Vectors; ++v) sums[r][v] += row[r][*k] * at(b + v * LANES);
    float* const out = p.out + column;
    const Index* const to = p.to + first;
    const bool adds = p.adds;
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r)
        for (int v = 0; v < Vectors; ++v) {
            Vector& place = at(out + to[r] + v * LANES);
            place = adds ? place + sums[r][v] : sums[r][v];
        }
}

// `width` is a multiple of LANES. Tiles are of even height, since a short one would leave the multipliers idle.
void multiply(const Product& p, Index rows, Index width) {
    const Index height = divide_up(rows, divide_up(rows, ROWS));
    for (Index column = 0; column < width; column += 2 * LANES)
        for (Index row = 0; row < rows; row += height)
            (width - column > LANES ? multiply_tile<ROWS, 2> : multiply_tile<ROWS, 1>)(
                p, row, std::min(height, rows - row), column);
}

}  // namespace
