// Muon's whole update of small matrices, each within one core's cache. training/muon.py has the same steps in torch.

#include "product.h"

// Mirrored by `muon_update` in muon.py. The shorter side is a multiple of 16.
struct Matrix {
    Index rows, columns;
    float *weight, *momentum;
    const float* gradient;
};

struct Rule {
    double lr, weight_decay, momentum, iterations, a, b, c;
};

namespace {

// to = from (rows, columns), transposed.
void transpose(const float* from, Index from_stride, Index rows, Index columns, float* to, Index to_stride) {
    for (Index row = 0; row < rows; row += LANES)
        for (Index column = 0; column < columns; ++column)
            if (row + LANES <= rows) at(to + column * to_stride + row) = gather(from + row * from_stride + column, from_stride);
            else for (Index r = row; r < rows; ++r) to[column * to_stride + r] = from[r * from_stride + column];
}

void update(const Matrix& m, const Rule& rule) {
    const bool is_tall = m.rows >= m.columns;
    const Index S = std::min(m.rows, m.columns), L = std::max(m.rows, m.columns), size = S * L;
    const Index stride = S | 16, square = S * stride;  // a power of two would crowd a few places in the cache
    float *ahead = scratch<0>(size), *tall = scratch<1>(L * stride), *gram = scratch<2>(4 * square);
    float *factor = gram + square, *product = factor + square, *spare = product + square;
    const Offsets lines = steps(L, stride), entries = steps(S, 1);

    // Every square here is a polynomial of the Gram matrix, so their products are symmetric: compute one half.
    const auto symmetric = [&](const float* left, const float* right, Index depth, float* out) {
        for (Index first = 0; first < S; first += 2 * LANES) {
            const Index width = std::min(2 * LANES, S - first);
            multiply({left, entries, lines, depth, right + first, stride, out + first, lines}, first + width, width);
            transpose(out + first, stride, first, width, out + first * stride, stride);
        }
    };
#define EACH_ENTRY for (Index row = 0; row < square; row += stride) for (Index i = row; i < row + S; i += LANES)

    const float beta = rule.momentum, rest = 1 - rule.momentum, a = rule.a, b = rule.b, c = rule.c;
    for (Index i = 0; i < size; i += LANES) {
        const Vector g = at(m.gradient + i), momentum = at(m.momentum + i) += rest * (g - at(m.momentum + i));
        at(ahead + i) = beta * momentum + rest * g;
    }
    if (is_tall) for (Index row = 0; row < L; ++row) std::copy_n(ahead + row * S, S, tall + row * stride);
    else transpose(ahead, L, S, L, tall, stride);
    symmetric(tall, tall, L, gram);
    Vector squares = {};
    EACH_ENTRY squares += at(gram + i) * at(gram + i);
    float norm = 0;
    for (Index i = 0; i < LANES; ++i) norm += squares[i];
    norm = std::max(std::sqrt(norm), 1e-16f);
    EACH_ENTRY at(gram + i) *= 1 / norm;

    for (int iteration = 0; iteration < rule.iterations; ++iteration) {
        if (iteration) symmetric(factor, gram, S, spare), symmetric(spare, factor, S, gram);
        symmetric(gram, gram, S, factor);
        EACH_ENTRY at(factor + i) = b * at(gram + i) + c * at(factor + i);
        for (Index i = 0; i < square; i += stride + 1) factor[i] += a;
        if (iteration) symmetric(product, factor, S, spare), std::swap(product, spare);
        else std::copy_n(factor, square, product);
    }

    float* step = scratch<3>(size);
    multiply({tall, lines, entries, S, product, stride, is_tall ? step : ahead, steps(L, S)}, L, S);
    if (!is_tall) transpose(ahead, S, L, S, step, L);
    const float kept = 1 - rule.lr * rule.weight_decay, rate = rule.lr * std::sqrt(double(m.rows) / S / norm);
    for (Index i = 0; i < size; i += LANES) at(m.weight + i) = kept * at(m.weight + i) - rate * at(step + i);
}

}  // namespace

extern "C" void muon(const Matrix* matrices, Index count, const Rule* rule) {
#pragma omp parallel for schedule(dynamic)
    for (Index i = 0; i < count; ++i) update(matrices[i], *rule);
}
