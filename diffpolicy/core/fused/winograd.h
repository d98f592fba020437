// Convolution with a kernel three wide, at half the products: Winograd's F(4, 3) along each line (Lavin and Gray, 2016).
//
// A tile of six inputs and the three taps are each taken to six points, multiplied there, and brought back as four
// outputs. The gradients are the same steps, transposed.

#pragma once

#include "product.h"

namespace {

constexpr Index POINTS = 6, SPAN = 4;
constexpr float FROM_INPUTS[POINTS][POINTS] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                                               {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
constexpr float FROM_TAPS[POINTS][3] = {{1.f / 4, 0, 0},
                                        {-1.f / 6, -1.f / 6, -1.f / 6},
                                        {-1.f / 6, 1.f / 6, -1.f / 6},
                                        {1.f / 24, 1.f / 12, 1.f / 6},
                                        {1.f / 24, -1.f / 12, 1.f / 6},
                                        {0, 0, 1}};
constexpr float TO_OUTPUTS[SPAN][POINTS] = {
    {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};

// write(i, row i of the matrix times the vectors that `read` gives). Unrolled, so that the zeros cost nothing.
template <bool Transposed, int Rows, int Columns, typename Read, typename Write>
__attribute__((always_inline)) inline void apply(const float (&matrix)[Rows][Columns], Read read, Write write) {
    constexpr int INPUTS = Transposed ? Rows : Columns, OUTPUTS = Transposed ? Columns : Rows;
    Vector inputs[INPUTS];
#pragma GCC unroll 6
    for (int j = 0; j < INPUTS; ++j) inputs[j] = read(j);
#pragma GCC unroll 6
    for (int i = 0; i < OUTPUTS; ++i) {
        Vector sum = -Vector{};  // adding to minus zero is free
#pragma GCC unroll 6
        for (int j = 0; j < INPUTS; ++j)
            if (const float factor = Transposed ? matrix[j][i] : matrix[i][j]) sum += factor * inputs[j];
        write(i, sum);
    }
}

// An output line reads `height` input lines. Channels come in whole vectors, and the width in whole tiles.
struct Winograd {
    Index width, height, inputs, outputs;
    Index stride_in, stride_out;  // of the weight, whose height x 3 taps are adjacent
    Offsets sources;              // where x holds each of the width + 2 pixels of each padded line; -1 for zeros
    Index tiles = width / SPAN, point_size = height * inputs * outputs, weight_size = POINTS * point_size;

    static bool suits(Index width, Index inputs, Index outputs) {
        return width % SPAN == 0 && inputs % 16 == 0 && outputs % 16 == 0 && std::max(inputs, outputs) <= 256;
    }

    // As [point][line][input][output]; or for `backward`, as [point][line, last first][output][input].
    void transform(const float* weight, bool backward, float* points) const {
        const Index rows = backward ? outputs : inputs, columns = backward ? inputs : outputs;
        const Index row_stride = backward ? stride_out : stride_in, column_stride = backward ? stride_in : stride_out;
        for (Index line = 0; line < height; ++line)
            for (Index row = 0; row < rows; ++row)
                for (Index c = 0; c < columns; c += LANES, points += LANES) {
                    const float* taps = weight + 3 * (backward ? height - 1 - line : line) + row * row_stride + c * column_stride;
                    apply<false>(FROM_TAPS, [=](int k) { return gather(taps + k, column_stride); },
                                 [&](int p, Vector v) { at(points + p * point_size) = v; });
                }
    }

    // From the gradient of the points to that of the weight.
    void untransform(const float* dpoints, float* dweight) const {
        for (Index line = 0; line < height; ++line)
            for (Index i = 0; i < inputs; ++i)
                for (Index o = 0; o < outputs; o += LANES, dpoints += LANES) {
                    float* taps = dweight + 3 * line + i * stride_in + o * stride_out;
                    apply<true>(FROM_TAPS, [&](int p) { return at(dpoints + p * point_size); },
                                [&](int k, Vector v) { scatter(v, taps + k, stride_out); });
                }
    }

    void forward(Index lines, const float* x, const float* points, const float* bias, float* y) const {
        const Index rows = lines * tiles, I = inputs, O = outputs, v_size = plane(lines + height - 1, I), m_size = plane(lines, O);
        const float* v = spread(lines, x);
        float* m = scratch<5>(POINTS * m_size);
        const Offsets from = steps(rows, I), taps = steps(height, tiles * I, I), to = steps(rows, O);
        for (Index p = 0; p < POINTS; ++p)
            multiply({v + p * v_size, from, taps, height * I, points + p * point_size, O, m + p * m_size, to}, rows, O);
        for (Index row = 0; row < rows; ++row)
            for (Index c = 0; c < O; c += LANES) {
                const Vector start = bias ? at(bias + c) : Vector{};
                apply<false>(TO_OUTPUTS, [=](int p) { return at(m + p * m_size + row * O + c); },
                             [=](int i, Vector sum) { at(y + (row * SPAN + i) * O + c) = sum + start; });
            }
    }

    // Writes `dpoints` and adds to `dx`; either may be null.
    void backward(Index lines, const float* x, const float* dy, const float* points, float* dx, float* dpoints) const {
        const Index rows = lines * tiles, I = inputs, O = outputs, margin = (height - 1) * tiles;
        const Index v_size = plane(lines + height - 1, I), m_size = plane(lines + 2 * (height - 1), O);
        float *padded = scratch<5>(POINTS * m_size), *dm = padded + margin * O;
        for (Index p = 0; p < POINTS; ++p)
            for (const Index row : {-margin, rows}) std::fill_n(dm + p * m_size + row * O, margin * O, 0.f);
        for (Index row = 0; row < rows; ++row)
            for (Index c = 0; c < O; c += LANES)
                apply<true>(TO_OUTPUTS, [=](int i) { return at(dy + (row * SPAN + i) * O + c); },
                            [=](int p, Vector sum) { at(dm + p * m_size + row * O + c) = sum; });
        const Offsets of_v = steps(rows + margin, I), of_m = steps(std::max(rows + margin, height * I), O);
        if (dpoints) {
            const float* v = spread(lines, x);
            const Offsets taps = steps(height, tiles * I, I);
            for (Index p = 0; p < POINTS; ++p)
                multiply({v + p * v_size, taps, of_v, rows, dm + p * m_size, O, dpoints + p * point_size, of_m}, height * I, O);
        }
        if (!dx) return;
        float* dv = scratch<4>(POINTS * v_size);
        const Offsets taps = steps(height, tiles * O, O);
        for (Index p = 0; p < POINTS; ++p)
            multiply({padded + p * m_size, of_m, taps, height * O, points + p * point_size, I, dv + p * v_size, of_v},
                     rows + margin, I);
        each_tile(lines, [=](const Index* source, Index place, Index c) {
            apply<true>(FROM_INPUTS, [=](int p) { return at(dv + p * v_size + place); },
                        [=](int i, Vector sum) { if (source[i] >= 0) at(dx + source[i] + c) += sum; });
        });
    }

private:
    // One point's values. The extra cache line keeps the six from competing for a place in the cache.
    Index plane(Index lines, Index channels) const { return lines * tiles * channels + 16; }

    template <typename Visit>
    void each_tile(Index lines, Visit visit) const {
        for (Index line = 0, place = 0, I = inputs; line < lines + height - 1; ++line)
            for (Index tile = 0; tile < tiles; ++tile)
                for (Index c = 0; c < I; c += LANES, place += LANES) visit(&sources[line * (width + 2) + tile * SPAN], place, c);
    }

    // x as [point][line][tile][input].
    const float* spread(Index lines, const float* x) const {
        const Index size = plane(lines + height - 1, inputs);
        float* v = scratch<4>(POINTS * size);
        each_tile(lines, [=](const Index* source, Index place, Index c) {
            apply<false>(FROM_INPUTS, [=](int i) { return source[i] < 0 ? Vector{} : at(x + source[i] + c); },
                         [=](int p, Vector sum) { at(v + p * size + place) = sum; });
        });
        return v;
    }
};

}  // namespace
