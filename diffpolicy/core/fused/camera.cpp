// A camera encoder, forward and backward: its input, its layers (replicate padding, convolution, GroupNorm, ReLU) and
// its spatial softmax.
//
// Each sample is taken from start to end by one thread, and so stays in that core's cache.

#include <optional>

#include "winograd.h"

// Mirrored by `ImageLayer` in camera.py. The input is (batch, planes, height, width, channels), the output
// (batch, rows, columns, outputs), and the weight (outputs, channels, planes, size, size).
struct ImageLayer {
    Index batch, planes, height, width, channels, rows, columns, outputs, size, stride;
    double epsilon;
};

namespace {

constexpr Index GROUP = 16;   // channels that are normalised together
constexpr Index PIXELS = 96;  // at a time, so that they stay in the first-level cache

// Where things lie in one padded sample. A patch is what one output pixel reads.
struct Layout {
    Index before, height, line, size, inputs;
    Offsets patches, taps, pixels, weights;

    explicit Layout(const ImageLayer& l)
        : before((l.size - 1) / 2), height(l.height + l.size - 1), line((l.width + l.size - 1) * l.channels),
          size(l.planes * height * line), inputs(l.planes * l.height * l.width * l.channels) {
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

// For layers of stride 1, which are most of the work.
std::optional<Winograd> winograd_for(const ImageLayer& l) {
    if (l.size != 3 || l.stride != 1 || l.planes != 1 || !Winograd::suits(l.width, l.channels, l.outputs)) return {};
    Offsets sources;
    for (Index y = -1; y <= l.height; ++y)
        for (Index x = -1; x <= l.width; ++x)
            sources.push_back((std::clamp<Index>(y, 0, l.height - 1) * l.width + std::clamp<Index>(x, 0, l.width - 1)) * l.channels);
    return Winograd{l.width, 3, l.channels, l.outputs, 9, 9 * l.channels, sources};
}

// Calls `visit(place in the weight, output, tap)`, with taps in the order of a patch.
template <typename Visit>
void each_weight(const ImageLayer& l, Visit visit) {
    const Index pixels = l.planes * l.size * l.size;
    for (Index o = 0, place = 0; o < l.outputs; ++o)
        for (Index c = 0; c < l.channels; ++c)
            for (Index pixel = 0; pixel < pixels; ++pixel) visit(place++, o, pixel * l.channels + c);
}

// Adds to dx, from the weight as [line of a patch][output][place in the line].
void input_gradient(const ImageLayer& l, const Layout& layout, const float* dh, const float* weight, float* dx) {
    const Index pixels = l.rows * l.columns, C = l.outputs, run = l.size * l.channels;
    const Offsets channels = steps(C, 1);
    float* dpadded = scratch<0>(layout.size);
    std::fill_n(dpadded, layout.size, 0.f);
    for (Index first = 0; first < pixels; first += PIXELS)
        for (Index tap = 0; tap < Index(layout.taps.size()); tap += run)
            multiply({dh, {layout.pixels, first}, channels, C, weight + tap * C, run, dpadded + layout.taps[tap],
                      {layout.patches, first}, true}, std::min(PIXELS, pixels - first), run);
    each_run(l, layout, [=](Index from, Index to, Index length) { add(dpadded + from, length, dx + to); });
}

// Calls `visit(offset, x, y)` for each pixel of a map with `stride` values per pixel. x and y run from -1 to 1.
template <typename Visit>
void each_position(Index height, Index width, Index stride, Visit visit) {
    const float across = 2.f / (width - 1), down = 2.f / (height - 1);
    for (Index y = 0; y < height; ++y)
        for (Index x = 0; x < width; ++x) visit((y * width + x) * stride, x * across - 1, y * down - 1);
}

}  // namespace

extern "C" {

void image_forward(const ImageLayer* layer, const float* x, const float* weight, const float* gain, const float* offset,
                   float* standard, float* inverse_std, float* y) {
    const ImageLayer& l = *layer;
    const Layout layout(l);
    const auto winograd = winograd_for(l);
    const Index pixels = l.rows * l.columns, C = l.outputs, taps = layout.taps.size();
    float* packed = scratch<3>(winograd ? winograd->weight_size : taps * C);
    if (winograd) winograd->transform(weight, false, packed);
    else each_weight(l, [=](Index place, Index o, Index tap) { packed[tap * C + o] = weight[place]; });
#pragma omp parallel for schedule(static) if (l.batch > 1)
    for (Index n = 0; n < l.batch; ++n) {
        const float* sample = x + n * layout.inputs;
        float* h = standard + n * pixels * C;
        if (winograd) winograd->forward(l.rows, sample, packed, nullptr, h);
        else multiply({pad(l, layout, sample), layout.patches, layout.taps, taps, packed, C, h, layout.pixels}, pixels, C);
        activate(l, h, gain, offset, inverse_std + n * C, y + n * pixels * C);
    }
}

// `dx` may be null, and otherwise needs channels in whole vectors. `dparameters` is for the gain, offset and weight.
void image_backward(const ImageLayer* layer, const float* dy, const float* x, const float* weight, const float* gain,
                    const float* offset, const float* standard, const float* inverse_std, float* dx, float* dparameters) {
    const ImageLayer& l = *layer;
    const Layout layout(l);
    const auto winograd = winograd_for(l);
    const Index pixels = l.rows * l.columns, C = l.outputs, taps = layout.taps.size(), run = l.size * l.channels;
    const Index size = winograd ? winograd->weight_size : taps * C;
    float *packed = scratch<3>(2 * size + 2 * C), *total = packed + size;
    if (winograd) winograd->transform(weight, true, packed);
    else each_weight(l, [=](Index place, Index o, Index tap) { packed[(tap / run * C + o) * run + tap % run] = weight[place]; });
    sum_over(l.batch, 2 * C + size, total, [&](Index n, float* share) {
        const float* sample = x + n * layout.inputs;
        float *dh = scratch<2>(pixels * C), *dsample = dx ? dx + n * layout.inputs : nullptr;
        activation_gradients(l, dy + n * pixels * C, standard + n * pixels * C, inverse_std + n * C, gain, offset, dh, share);
        if (dx) std::fill_n(dsample, layout.inputs, 0.f);
        if (winograd) return winograd->backward(l.rows, sample, dh, packed, dsample, share + 2 * C);
        const float* padded = pad(l, layout, sample);
        for (Index first = 0; first < pixels; first += PIXELS)
            multiply({padded, layout.taps, {layout.patches, first}, std::min(PIXELS, pixels - first), dh + first * C, C,
                      share + 2 * C, layout.weights, first > 0}, taps, C);
        if (dx) input_gradient(l, layout, dh, packed, dsample);
    });
    std::copy_n(total, 2 * C, dparameters);
    if (winograd) winograd->untransform(total + 2 * C, dparameters + 2 * C);
    else each_weight(l, [=](Index place, Index o, Index tap) { dparameters[2 * C + place] = total[(2 + tap) * C + o]; });
}

// Maps (batch, height, width, C) and a weight (C, K) -> `attention` (batch, height, width, K) and `points` (batch, 2, K).
void keypoints_forward(Index batch, Index height, Index width, Index C, Index K, const float* maps, const float* weight,
                       float* attention, float* points) {
    const Index pixels = height * width;
    const Offsets from = steps(pixels, C), channels = steps(C, 1), to = steps(pixels, K);
#pragma omp parallel for schedule(static) if (batch > 1)
    for (Index n = 0; n < batch; ++n) {
        multiply({maps + n * pixels * C, from, channels, C, weight, K, attention + n * pixels * K, to}, pixels, K);
        for (Index k = 0; k < K; k += LANES) {
            float* heat = attention + n * pixels * K + k;
            Vector top = at(heat), mass = {}, across = {}, down = {};
            for (const Index i : to) top = at(heat + i) > top ? at(heat + i) : top;
            each_position(height, width, K, [&](Index i, float x, float y) {
                const Vector z = at(heat + i) - top, e = at(heat + i) = z == z ? bounded_exp(z) : z;
                mass += e, across += e * x, down += e * y;
            });
            const Vector share = 1 / mass;
            for (const Index i : to) at(heat + i) *= share;
            at(points + 2 * n * K + k) = across * share, at(points + (2 * n + 1) * K + k) = down * share;
        }
    }
}

// Here `weight` and `dweight` are (K, C).
void keypoints_backward(Index batch, Index height, Index width, Index C, Index K, const float* dpoints, const float* maps,
                        const float* weight, const float* attention, const float* points, float* dmaps, float* dweight) {
    const Index pixels = height * width;
    const Offsets of_maps = steps(std::max(pixels, K), C), of_heat = steps(pixels, K), keypoints = steps(K, 1);
    sum_over(batch, K * C, dweight, [&](Index n, float* share) {
        float* dheat = scratch<0>(pixels * K);
        for (Index k = 0; k < K; k += LANES) {
            const Index across = 2 * n * K + k, down = across + K;
            const Vector x0 = at(points + across), y0 = at(points + down), dx = at(dpoints + across), dy = at(dpoints + down);
            each_position(height, width, K, [=](Index i, float x, float y) {
                at(dheat + i + k) = at(attention + n * pixels * K + i + k) * ((x - x0) * dx + (y - y0) * dy);
            });
        }
        multiply({dheat, of_heat, keypoints, K, weight, C, dmaps + n * pixels * C, of_maps}, pixels, C);
        for (Index first = 0; first < pixels; first += PIXELS)
            multiply({dheat, keypoints, {of_heat, first}, std::min(PIXELS, pixels - first), maps + (n * pixels + first) * C,
                      C, share, of_maps, first > 0}, K, C);
    });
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
