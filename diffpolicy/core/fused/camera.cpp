// A camera encoder, forward and backward: its layers (replicate padding, convolution, GroupNorm, ReLU) and its spatial
// softmax.
//
// Each sample is taken through all the layers by one thread, and so stays in that core's cache.

#include <optional>

#include "winograd.h"

// Mirrored by `ImageLayer` in camera.py. A sample's input is (planes, height, width, channels), its output
// (rows, columns, outputs), and the weight (outputs, channels, planes, size, size).
struct ImageLayer {
    Index planes, height, width, channels, rows, columns, outputs, size, stride, in_bfloat16;
    double epsilon;
    const float *gain, *offset, *weight;
};

namespace {

constexpr Index GROUP = 16;   // channels that are normalised together
constexpr Index PIXELS = 96;  // at a time, so that they stay in the first-level cache

// Where things lie in one padded sample. A patch is what one output pixel reads. The padding has room for an even
// number of pixels in a line, and of output rows, since bfloat16 is multiplied in pairs.
struct Layout {
    Index before, height, line, size, inputs;
    Offsets patches, taps, pixels, weights;

    explicit Layout(const ImageLayer& l)
        : before((l.size - 1) / 2), height(l.height + l.size - 1 + l.rows % 2 * l.stride),
          line((l.width + l.size) / 2 * 2 * l.channels), size(l.planes * height * line),
          inputs(l.planes * l.height * l.width * l.channels), pixels(steps(l.rows * l.columns, l.outputs)) {
        for (Index y = 0; y < l.rows; ++y)
            for (Index x = 0; x < l.columns; ++x) patches.push_back((y * line + x * l.channels) * l.stride);
        for (Index plane = 0; plane < l.planes; ++plane)
            for (Index y = 0; y < l.size; ++y)
                for (Index i = 0; i < l.size * l.channels; ++i) taps.push_back((plane * height + y) * line + i);
        weights = steps(taps.size(), l.outputs);
    }
};

// Where every `step`th of those values lies once each has been paired with its neighbour.
Offsets halved(const Offsets& offsets, Index step) {
    Offsets halves(offsets.size() / step);
    for (size_t i = 0; i < halves.size(); ++i) halves[i] = offsets[i * step] / 2;
    return halves;
}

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

// Each channel's sum of `term(place, channel)`. Four run side by side, or each addition would wait for the last.
template <typename Term>
void sum_pixels(Index pixels, Index C, float* sums, Term term) {
    EACH_VECTOR {
        Vector parts[4] = {};
        Index i = c;
        for (; i + 3 * C < pixels * C; i += 4 * C)
            for (int k = 0; k < 4; ++k) parts[k] += term(i + k * C, c);
        for (; i < pixels * C; i += C) parts[0] += term(i, c);
        at(sums + c) = parts[0] + parts[1] + parts[2] + parts[3];
    }
}

// In place, `h` (pixels, C); the C values after it get the inverse of the standard deviation.
void standardise(const ImageLayer& l, float* h) {
    const Index C = l.outputs, pixels = l.rows * l.columns;
    float *mean = scratch<1>(C), *inverse_std = h + pixels * C;
    sum_pixels(pixels, C, mean, [=](Index i, Index) { return at(h + i); });
    average_groups(mean, C, pixels);
    sum_pixels(pixels, C, inverse_std, [=](Index i, Index c) { return (at(h + i) - at(mean + c)) * (at(h + i) - at(mean + c)); });
    average_groups(inverse_std, C, pixels);
    for (Index c = 0; c < C; ++c) inverse_std[c] = 1 / std::sqrt(inverse_std[c] + float(l.epsilon));
    EACH_VECTOR {
        const Vector m = at(mean + c), scale = at(inverse_std + c);
        EACH_PIXEL at(h + i) = (at(h + i) - m) * scale;
    }
}

const float* activate(const ImageLayer& l, const float* standard, float* y) {
    const Index C = l.outputs, pixels = l.rows * l.columns;
    for (Index i = 0; i < pixels * C; i += C)
        EACH_VECTOR {
            const Vector z = at(standard + i + c) * at(l.gain + c) + at(l.offset + c);
            at(y + i + c) = z < 0 ? 0 : z;
        }
    return y;
}

// From dy to the gradient `dh` of the convolution's output. `daffine` is the gain's gradient, then the offset's.
void activation_gradients(const ImageLayer& l, const float* dy, const float* standard, float* dh, float* daffine) {
    const Index C = l.outputs, pixels = l.rows * l.columns;
    float *slope = scratch<1>(2 * C), *mean = slope + C;
    EACH_VECTOR {
        Vector dgain = {}, doffset = {}, gain = at(l.gain + c), offset = at(l.offset + c);
        EACH_PIXEL {
            const Vector s = at(standard + i), dz = s * gain + offset > 0 ? at(dy + i) : 0;
            dgain += dz * s, doffset += dz, at(dh + i) = dz * gain;
        }
        at(daffine + c) = dgain, at(daffine + C + c) = doffset;
        at(slope + c) = dgain * gain, at(mean + c) = doffset * gain;
    }
    average_groups(slope, 2 * C, pixels);
    EACH_VECTOR {
        const Vector m = at(mean + c), s = at(slope + c), inverse_std = at(standard + pixels * C + c);
        EACH_PIXEL at(dh + i) = (at(dh + i) - m - at(standard + i) * s) * inverse_std;
    }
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

// A layer's convolution, for one pass: with the weight in the order that the forward or the backward one reads.
class Convolution {
public:
    const ImageLayer& l;
    const Layout layout;
    const Index pixels, C, taps, run;
    const bool is_paired;
    const std::optional<Winograd> winograd;
    const Index saved_size, gradient_size;  // of a sample: for `standardise`, and for the gain, offset and weight

    Convolution(const ImageLayer& layer, bool backward)
        : l(layer), layout(l), pixels(l.rows * l.columns), C(l.outputs), taps(layout.taps.size()), run(l.size * l.channels),
          is_paired(l.in_bfloat16 && run % 2 == 0 && l.stride * l.channels % 2 == 0),
          winograd(is_paired ? std::nullopt : winograd_for(l)), saved_size((pixels + 1) * C),
          gradient_size(2 * C + (winograd ? winograd->weight_size : taps * C)), weight(gradient_size / LANES) {
        if (winograd) {
            winograd->transform(l.weight, backward, packed());
            return;
        }
        // As [tap][output], or backward as [line of a patch][output][place in the line]. Pairs lie along what is summed.
        const Index pair = is_paired;
        float* values = pair ? scratch<0>(taps * C) : packed();
        each_weight(l, [&](Index place, Index o, Index tap) {
            const Index row = backward ? tap / run * C + o : tap, column = backward ? tap % run : o;
            values[(((row >> pair) * (backward ? run : C) + column) << pair) + (row & pair)] = l.weight[place];
        });
        if (!pair) return;
        pair_up<2>(values, 1, taps * C / 2, packed());
        paired_patches = halved(layout.patches, 1), paired_taps = halved(layout.taps, 2), paired_pixels = halved(layout.pixels, 1);
    }

    void forward(const float* x, float* h) {
        if (winograd) return winograd->forward(l.rows, x, packed(), nullptr, h);
        const float* padded = pad(l, layout, x);
        if (!is_paired) return multiply({padded, layout.patches, layout.taps, taps, packed(), C, h, layout.pixels}, pixels, C);
        float* pairs = scratch<4>(layout.size / 2);
        pair_up<2>(padded, 1, layout.size / 2, pairs);
        multiply<true>({pairs, paired_patches, paired_taps, taps / 2, packed(), C, h, layout.pixels}, pixels, C);
    }

    // `dh` has room for another row. `dx` may be null.
    void backward(const float* x, float* dh, float* dx, float* dweight) {
        if (dx) std::fill_n(dx, layout.inputs, 0.f);
        if (winograd) return winograd->backward(l.rows, x, dh, packed(), dx, dweight);
        is_paired ? weight_gradient<true>(x, dh, dweight) : weight_gradient<false>(x, dh, dweight);
        if (dx) is_paired ? input_gradient<true>(dh, dx) : input_gradient<false>(dh, dx);
    }

    // From the sum of what `backward` gave, to the order of the weight.
    void unpack(const float* total, float* dweight) const {
        if (winograd) winograd->untransform(total, dweight);
        else each_weight(l, [&](Index place, Index o, Index tap) { dweight[place] = total[tap * C + o]; });
    }

private:
    struct alignas(4 * LANES) Aligned { float values[LANES]; };
    std::vector<Aligned> weight;
    Offsets paired_patches, paired_taps, paired_pixels;

    float* packed() { return reinterpret_cast<float*>(weight.data()); }

    // A pixel of the upper half is paired with its like in the lower half.
    template <bool Paired>
    void weight_gradient(const float* x, float* dh, float* dweight) const {
        const Index rows = Paired ? divide_up(l.rows, 2) : l.rows, count = rows * l.columns;
        const float* padded = pad(l, layout, x);
        if constexpr (Paired) {
            const Index distance = rows * l.stride * layout.line;
            float *x_pairs = scratch<4>(layout.size - distance), *dh_pairs = scratch<5>(count * C);
            std::fill(dh + pixels * C, dh + 2 * count * C, 0.f);
            pair_up<1>(padded, distance, layout.size - distance, x_pairs), pair_up<1>(dh, count * C, count * C, dh_pairs);
            padded = x_pairs, dh = dh_pairs;
        }
        for (Index first = 0; first < count; first += PIXELS)
            multiply<Paired>({padded, layout.taps, {layout.patches, first}, std::min(PIXELS, count - first), dh + first * C, C,
                              dweight, layout.weights, first > 0}, taps, C);
    }

    template <bool Paired>
    void input_gradient(const float* dh, float* dx) {
        const Index depth = C >> Paired;
        const Offsets channels = steps(depth, 1);
        float *dpadded = scratch<0>(layout.size), *pairs = scratch<5>(pixels * depth);
        if constexpr (Paired) pair_up<2>(dh, 1, pixels * depth, pairs), dh = pairs;
        std::fill_n(dpadded, layout.size, 0.f);
        for (Index first = 0; first < pixels; first += PIXELS)
            for (Index tap = 0; tap < taps; tap += run)
                multiply<Paired>({dh, {Paired ? paired_pixels : layout.pixels, first}, channels, depth, packed() + tap * depth, run,
                                  dpadded + layout.taps[tap], {layout.patches, first}, true}, std::min(PIXELS, pixels - first), run);
        each_run(l, layout, [=](Index from, Index to, Index length) { add(dpadded + from, length, dx + to); });
    }
};

struct Chain {
    std::vector<Convolution> layers;
    Index saved_size = 0, gradient_size = 0, largest = 0;

    Chain(const ImageLayer* first, Index count, bool backward) {
        layers.reserve(count);
        for (const ImageLayer* l = first; l < first + count; ++l) {
            const Convolution& layer = layers.emplace_back(*l, backward);
            saved_size += layer.saved_size, gradient_size += layer.gradient_size;
            largest = std::max(largest, (l->rows + 1) * l->columns * l->outputs);
        }
    }
};

// Calls `visit(offset, x, y)` for each pixel of a map with `stride` values per pixel. x and y run from -1 to 1.
template <typename Visit>
void each_position(Index height, Index width, Index stride, Visit visit) {
    const float across = 2.f / (width - 1), down = 2.f / (height - 1);
    for (Index y = 0; y < height; ++y)
        for (Index x = 0; x < width; ++x) visit((y * width + x) * stride, x * across - 1, y * down - 1);
}

}  // namespace

extern "C" {

// `saved` gets each sample's standardised maps, layer after layer.
void image_forward(const ImageLayer* layers, Index count, Index batch, const float* x, float* saved, float* y) {
    Chain chain(layers, count, false);
#pragma omp parallel for schedule(static) if (batch > 1)
    for (Index n = 0; n < batch; ++n) {
        const float* input = x + n * chain.layers[0].layout.inputs;
        float* h = saved + n * chain.saved_size;
        for (Convolution& layer : chain.layers) {
            layer.forward(input, h);
            standardise(layer.l, h);
            input = activate(layer.l, h, &layer == &chain.layers.back() ? y + n * layer.pixels * layer.C : scratch<7>(chain.largest));
            h += layer.saved_size;
        }
    }
}

// `dx` may be null, and otherwise needs channels in whole vectors. `dparameters` is for each gain, offset and weight.
void image_backward(const ImageLayer* layers, Index count, Index batch, const float* dy, const float* x, const float* saved,
                    float* dx, float* dparameters) {
    Chain chain(layers, count, true);
    float* total = scratch<3>(chain.gradient_size);
    sum_over(batch, chain.gradient_size, total, [&](Index n, float* share) {
        const float *doutput = dy + n * chain.layers.back().pixels * chain.layers.back().C, *standard = saved + (n + 1) * chain.saved_size;
        float *dh = scratch<2>(chain.largest), *input = scratch<7>(chain.largest), *dinput = scratch<8>(chain.largest);
        share += chain.gradient_size;
        for (Index k = count - 1; k >= 0; --k, doutput = dinput) {
            Convolution& layer = chain.layers[k];
            standard -= layer.saved_size, share -= layer.gradient_size;
            activation_gradients(layer.l, doutput, standard, dh, share);
            const Index sample = n * layer.layout.inputs;
            if (k) activate(layers[k - 1], standard - chain.layers[k - 1].saved_size, input);
            layer.backward(k ? input : x + sample, dh, k ? dinput : dx ? dx + sample : nullptr, share + 2 * layer.C);
        }
    });
    for (const Convolution& layer : chain.layers) {
        std::copy_n(total, 2 * layer.C, dparameters);
        layer.unpack(total + 2 * layer.C, dparameters + 2 * layer.C);
        total += layer.gradient_size, dparameters += (2 + layer.taps) * layer.C;
    }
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
}
