// Bilinear, antialiased resizing of uint8 images, with torch's filter and float sums but no float copy of the input.

#include "product.h"

namespace {

// Each output pixel along one axis reads `taps` inputs from its `first`.
struct Filter {
    Index taps;
    Offsets first;
    std::vector<float> weights;

    Filter(Index inputs, Index outputs) : first(outputs) {
        const double scale = double(inputs) / outputs, reach = std::max(scale, 1.0);
        taps = std::min(inputs, Index(std::ceil(2 * reach)));
        weights.resize(outputs * taps);
        for (Index i = 0; i < outputs; ++i) {
            const double centre = scale * (i + 0.5);
            first[i] = std::clamp(Index(std::floor(centre - reach + 0.5)), Index(0), inputs - taps);
            float *own = &weights[i * taps], total = 0;
            for (Index k = 0; k < taps; ++k) total += own[k] = std::max(0.0, 1 - std::abs(first[i] + k + 0.5 - centre) / reach);
            for (Index k = 0; k < taps; ++k) own[k] /= total;
        }
    }
};

typedef float Pixel __attribute__((vector_size(16), aligned(4), may_alias));

}  // namespace

// (count, height, width, channels) -> (count, rows, columns, channels), for up to four channels.
extern "C" void resize(Index count, Index height, Index width, Index channels, Index rows, Index columns,
                       const uint8_t* images, uint8_t* resized) {
    const Filter down(height, rows), across(width, columns);
    const Index length = width * channels;
#pragma omp parallel for schedule(static) if (count * height * length > 1 << 18)
    for (Index row = 0; row < count * rows; ++row) {
        float* __restrict line = scratch<0>(length + 4);
        std::fill_n(line, length + 4, 0.f);
        for (Index k = 0; k < down.taps; ++k) {
            const uint8_t* __restrict in = images + (row / rows * height + down.first[row % rows] + k) * length;
            const float weight = down.weights[row % rows * down.taps + k];
            for (Index i = 0; i < length; ++i) line[i] += weight * in[i];
        }
        for (Index x = 0; x < columns; ++x) {
            Pixel sum = {};
            const float *in = line + across.first[x] * channels, *weights = &across.weights[x * across.taps];
            for (Index k = 0; k < across.taps; ++k) sum += weights[k] * *reinterpret_cast<const Pixel*>(in + k * channels);
            for (Index c = 0; c < channels; ++c) resized[(row * columns + x) * channels + c] = std::nearbyint(sum[c]);
        }
    }
}
