// A camera encoder's layer (replicate padding, convolution, GroupNorm, ReLU), forward and backward, and its input.
//
// Each sample is taken from start to end by one thread, and so stays in that core's cache.

#include "product.h"

// Mirrored by `ImageLayer` in camera.py. The input is (batch, planes, height, width, channels), the output
// (batch, rows, columns, outputs), and the weight (planes, size, size, channels, outputs).
struct ImageLayer {
    Index batch, planes, height, width, channels, rows, columns, outputs, size, stride;
    double epsilon;
};

namespace {

constexpr Index GROUP = 16;   // channels that are normalised together
constexpr Index PIXELS = 96;  // at a time, so that they stay in the first-level cache

// Where things lie in one padded sample. A patch is what one output pixel reads.
struct Layout {
    Index before, height, line, size;
    Offsets patches, taps, pixels, weights;

    explicit Layout(const ImageLayer& l)
        : before((l.size - 1) / 2), height(l.height + l.size - 1), line((l.width + l.size - 1) * l.channels),
          size(l.planes * height * line) {
        for (Index y = 0; y < l.rows; ++y)
            for (Index x = 0; x < l.columns; ++x) {
                pixels.push_back(patches.size() * l.outputs);
                patches.push_back((y * line + x * l.channels) * l.stride);
            }
        for (Index plane = 0; plane < l.planes; ++plane)
            for (Index y = 0; y < l.size; ++y)
                for (Index i = 0; i < l.size * l.channels; ++i) {
                    weights.push_back(taps.size() * l.outputs);
                    taps.push_back((plane * height + y) * line + i);
                }
    }
};

// Calls `visit(offset in the padded sample, offset in the sample, length)` for every run of values.
template <typename Visit>
void each_run(const ImageLayer& l, const Layout& padded, Visit visit) {
    const Index C = l.channels, line = l.width * C, left = padded.before * C;
    for (Index plane = 0; plane < l.planes; ++plane)
        for (Index y = 0; y < padded.height; ++y) {
            const Index to = (plane * padded.height + y) * padded.line;
            const Index from = (plane * l.height + std::clamp<Index>(y - padded.before, 0, l.height - 1)) * line;
            for (Index x = 0; x < left; x += C) visit(to + x, from, C);
            visit(to + left, from, line);
            for (Index x = left + line; x < padded.line; x += C) visit(to + x, from + line - C, C);
        }
}

const float* pad(const ImageLayer& l, const Layout& layout, const float* x) {
    float* padded = scratch<0>(layout.size);
    each_run(l, layout, [=](Index to, Index from, Index length) { std::copy_n(x + from, length, padded + to); });
    return padded;
}

// Replace each channel's sum by the mean of its group.
void average_groups(float* sums, Index channels, Index pixels) {
    for (float* group = sums; group < sums + channels; group += GROUP) {
        double total = 0;
        for (Index c = 0; c < GROUP; ++c) total += group[c];
        std::fill_n(group, GROUP, total / (GROUP * pixels));
    }
}

#define EACH_VECTOR for (Index c = 0; c < C; c += LANES)
#define EACH_PIXEL for (Index i = c; i < pixels * C; i += C)

// Standardises `h` (pixels, C) in place.
void activate(const ImageLayer& l, float* h, const float* gain, const float* offset, float* inverse_std, float* y) {
    const Index C = l.outputs, pixels = l.rows * l.columns;
    float* mean = scratch<1>(C);
    EACH_VECTOR {
        Vector sum = {};
        EACH_PIXEL sum += at(h + i);
        at(mean + c) = sum;
    }
    average_groups(mean, C, pixels);
    EACH_VECTOR {
        Vector sum = {}, m = at(mean + c);
        EACH_PIXEL sum += (at(h + i) - m) * (at(h + i) - m);
        at(inverse_std + c) = sum;
    }
    average_groups(inverse_std, C, pixels);
    for (Index c = 0; c < C; ++c) inverse_std[c] = 1 / std::sqrt(inverse_std[c] + float(l.epsilon));
    for (Index i = 0; i < pixels * C; i += C)
        EACH_VECTOR {
            const Vector standard = at(h + i + c) = (at(h + i + c) - at(mean + c)) * at(inverse_std + c);
            const Vector z = standard * at(gain + c) + at(offset + c);
            at(y + i + c) = z < 0 ? 0 : z;
        }
}

// From dy to the gradient `dh` of the convolution's output. `daffine` is the gain's gradient, then the offset's.
void activation_gradients(const ImageLayer& l, const float* dy, const float* standard, const float* inverse_std,
                          const float* gain, const float* offset, float* dh, float* daffine) {
    const Index C = l.outputs, pixels = l.rows * l.columns;
    float *slope = scratch<1>(2 * C), *mean = slope + C;
    std::fill_n(daffine, 2 * C, 0.f);
    for (Index i = 0; i < pixels * C; i += C)
        EACH_VECTOR {
            const Vector s = at(standard + i + c), dz = s * at(gain + c) + at(offset + c) > 0 ? at(dy + i + c) : 0;
            at(daffine + c) += dz * s, at(daffine + C + c) += dz;
            at(dh + i + c) = dz * at(gain + c);
        }
    for (Index c = 0; c < 2 * C; ++c) slope[c] = daffine[c] * gain[c % C];
    average_groups(slope, 2 * C, pixels);
    for (Index i = 0; i < pixels * C; i += C)
        EACH_VECTOR at(dh + i + c) =
            (at(dh + i + c) - at(mean + c) - at(standard + i + c) * at(slope + c)) * at(inverse_std + c);
}

}  // namespace

extern "C" {

void image_forward(const ImageLayer* layer, const float* x, const float* weight, const float* gain, const float* offset,
                   float* standard, float* inverse_std, float* y) {
    const ImageLayer& l = *layer;
    const Layout layout(l);
    const Index pixels = l.rows * l.columns, C = l.outputs, inputs = l.planes * l.height * l.width * l.channels;
#pragma omp parallel for schedule(static) if (l.batch > 1)
    for (Index n = 0; n < l.batch; ++n) {
        float* h = standard + n * pixels * C;
        multiply({pad(l, layout, x + n * inputs), layout.patches.data(), layout.taps.data(), Index(layout.taps.size()),
                  weight, C, h, layout.pixels.data(), false}, pixels, C);
        activate(l, h, gain, offset, inverse_std + n * C, y + n * pixels * C);
    }
}

// `transposed` is the weight as (planes, size, outputs, size, channels). `dweight` and `daffine` are each sample's
// own, so that no sum depends on the number of threads. `dx` may be null, and otherwise needs whole vectors of channels.
void image_backward(const ImageLayer* layer, const float* dy, const float* x, const float* transposed, const float* gain,
                    const float* offset, const float* standard, const float* inverse_std, float* dx, float* dweight,
                    float* daffine) {
    const ImageLayer& l = *layer;
    const Layout layout(l);
    const Index pixels = l.rows * l.columns, C = l.outputs, inputs = l.planes * l.height * l.width * l.channels;
    const Index taps = layout.taps.size(), run = l.size * l.channels;
    Offsets channels;
    for (Index c = 0; c < C; ++c) channels.push_back(c);
#pragma omp parallel for schedule(static) if (l.batch > 1)
    for (Index n = 0; n < l.batch; ++n) {
        float* dh = scratch<2>(pixels * C);
        activation_gradients(l, dy + n * pixels * C, standard + n * pixels * C, inverse_std + n * C, gain, offset, dh,
                             daffine + n * 2 * C);
        const float* padded = pad(l, layout, x + n * inputs);
        for (Index first = 0; first < pixels; first += PIXELS)
            multiply({padded, layout.taps.data(), &layout.patches[first], std::min(PIXELS, pixels - first),
                      dh + first * C, C, dweight + n * taps * C, layout.weights.data(), first > 0}, taps, C);
        if (!dx) continue;
        float *dpadded = scratch<0>(layout.size), *dsample = dx + n * inputs;
        std::fill_n(dpadded, layout.size, 0.f);
        for (Index first = 0; first < pixels; first += 2 * ROWS)
            for (Index tap = 0; tap < taps; tap += run)
                multiply({dh, &layout.pixels[first], channels.data(), C, transposed + tap * C, run,
                          dpadded + layout.taps[tap], &layout.patches[first], true},
                         std::min<Index>(2 * ROWS, pixels - first), run);
        std::fill_n(dsample, inputs, 0.f);
        each_run(l, layout, [=](Index from, Index to, Index length) {
            for (Index i = 0; i < length; i += LANES) at(dsample + to + i) += at(dpadded + from + i);
        });
    }
}

// uint8 (batch, frames, 3, pixels) -> float (batch, frames, pixels, 3), within [-1, 1]. Each sample has a (7, 3)
// matrix in `mixes`, whose rows multiply a pixel's three colours, the sample's three mean colours, and 1.
void recolour(Index batch, Index frames, Index pixels, const uint8_t* images, const float* mixes, float* result) {
#pragma omp parallel for schedule(static) if (batch > 1)
    for (Index n = 0; n < batch; ++n) {
        float mix[7][3];
        std::memcpy(mix, mixes + n * 21, sizeof mix);
        for (Index plane = 0; plane < 3 * frames; ++plane) {
            const uint8_t* in = images + (n * 3 * frames + plane) * pixels;
            Index total = 0;
            for (Index i = 0; i < pixels; ++i) total += in[i];
            for (int c = 0; c < 3; ++c) mix[6][c] += mix[3 + plane % 3][c] * total / (frames * pixels);
        }
        for (Index frame = n * frames; frame < (n + 1) * frames; ++frame) {
            const uint8_t* __restrict in = images + frame * 3 * pixels;
            float* __restrict out = result + frame * 3 * pixels;
            for (Index i = 0; i < pixels; ++i)
                for (int c = 0; c < 3; ++c) {
                    float value = mix[6][c] + in[i] * mix[0][c] + in[pixels + i] * mix[1][c] + in[2 * pixels + i] * mix[2][c];
                    value = value > -1.f ? value : -1.f;
                    out[3 * i + c] = value < 1.f ? value : 1.f;
                }
        }
    }
}
}
