// Pad + convolution + GroupNorm + Mish + FiLM + residual over float32 (batch, time, channels), forward and backward.
//
// A convolution is a list of links per tap: "input step i feeds output step o". Zero padding is a missing link and
// other padding is a link to the step that it copies, so nothing is padded in memory and no product is spent on
// zeros. Stride and transposition are other lists, and the input's gradient is the same list read backwards.
//
// No sum's order depends on the number of threads.

#include "product.h"

// Mirrored by `Layer` in native.py.
struct Layer {
    Index steps_in, steps_out, channels_in, channels_out, taps;
    Index weight_stride_in, weight_stride_out;  // taps are adjacent
    const Index *tap_start, *link_in, *link_out;  // tap k has the links from tap_start[k] to tap_start[k + 1]
    Index groups;                                 // 0: no normalisation, Mish or FiLM
    Index steps_per_norm;                         // steps_out, or 1 to stay causal
    double epsilon;
};

// One forward call, mirrored by `Call` in native.py. Any of packed, bias, film and residual may be null; so may
// standard and inverse_std if no backward pass follows. A layer with no taps joins the channels of x and residual.
struct Call {
    const Layer* layer;
    Index batch, film_stride;
    const float *x, *weight;
    float* packed;
    const float *bias, *gain, *offset, *film, *residual;
    float *standard, *inverse_std, *y;
};

namespace {

// A tile of TILE x PANEL sums takes 12 of AVX2's 16 registers.
constexpr Index TILE = 6, PANEL = 2 * LANES;
constexpr Index PREFETCH = 1024;           // floats ahead, for weights that stream from memory
constexpr Index WORTH_THREADS = 1 << 18;  // products
constexpr Index PROBES = 32;              // a whole number of cache lines

Layer reversed(Layer l) {
    std::swap(l.steps_in, l.steps_out);
    std::swap(l.channels_in, l.channels_out);
    std::swap(l.weight_stride_in, l.weight_stride_out);
    std::swap(l.link_in, l.link_out);
    return l;
}

bool threaded(const Layer& l, Index batch) {
    return batch * l.tap_start[l.taps] * l.channels_in * l.channels_out > WORTH_THREADS;
}

// ---- Convolution ----

Index panel_size(const Layer& l) { return l.taps * l.channels_in * PANEL; }

// One panel of output channels as [tap][input channel][PANEL], the order in which the products read it.
void pack_panel(const Layer& l, const float* weight, Index panel, float* packed) {
    const Index width = std::min(PANEL, l.channels_out - panel * PANEL);
    if (width < PANEL) std::fill_n(packed, panel_size(l), 0.f);
    for (Index i = 0; i < l.channels_in; ++i)
        for (Index o = 0; o < width; ++o) {
            const float* taps = weight + i * l.weight_stride_in + (panel * PANEL + o) * l.weight_stride_out;
            for (Index k = 0; k < l.taps; ++k) packed[(k * l.channels_in + i) * PANEL + o] = taps[k];
        }
}

// sums[to[r]] += x[from[r]][0:depth] @ w[0:depth], for up to Rows rows.
template <int Rows>
inline void multiply(Index rows, const float* x, const Index* from, const float* w, Index depth, float* sums,
                     const Index* to) {
    if constexpr (Rows > 1)
        if (rows < Rows) return multiply<Rows - 1>(rows, x, from, w, depth, sums, to);
    Vector low[Rows] = {}, high[Rows] = {};
    const float* row[Rows];
    for (int r = 0; r < Rows; ++r) row[r] = x + from[r];
#pragma GCC unroll 4
    for (Index i = 0; i < depth; ++i, w += PANEL) {
        __builtin_prefetch(w + PREFETCH);
        const Vector w_low = at(w), w_high = at(w + LANES);
        for (int r = 0; r < Rows; ++r) low[r] += row[r][i] * w_low, high[r] += row[r][i] * w_high;
    }
    for (int r = 0; r < Rows; ++r) at(sums + to[r]) += low[r], at(sums + to[r] + LANES) += high[r];
}

// y = bias + convolution of x. Without `packed` weights, each panel is packed when its turn comes.
void convolve(const Layer& l, Index batch, const float* x, const float* weight, const float* packed,
              const float* bias, float* y) {
    // A chunk of samples fills whole tiles, and is small enough to stay in the cache for all taps.
    const Index chunk = std::min(batch, TILE * std::clamp<Index>(8192 / (l.steps_in * l.channels_in), 1, 4));
    const Index chunks = divide_up(batch, chunk), panels = divide_up(l.channels_out, PANEL);
    const Index block = batch == 1 ? 64 : 256;  // input channels at a time; short blocks keep memory streaming
    std::vector<Index> from, to;
    for (Index k = 0; k < l.taps; ++k)
        for (Index b = 0; b < chunk; ++b)
            for (Index link = l.tap_start[k]; link < l.tap_start[k + 1]; ++link) {
                from.push_back((b * l.steps_in + l.link_in[link]) * l.channels_in);
                to.push_back((b * l.steps_out + l.link_out[link]) * PANEL);
            }

#pragma omp parallel if (threaded(l, batch))
    {
        float* sums = scratch<0>(chunk * l.steps_out * PANEL);
        float* own_panel = packed ? nullptr : scratch<1>(panel_size(l));
        Index held = -1;
#pragma omp for schedule(static)
        for (Index task = 0; task < panels * chunks; ++task) {
            const Index panel = task / chunks, first = task % chunks * chunk;
            const Index samples = std::min(chunk, batch - first), width = std::min(PANEL, l.channels_out - panel * PANEL);
            if (!packed && held != panel) pack_panel(l, weight, held = panel, own_panel);
            const float* w = packed ? packed + panel * panel_size(l) : own_panel;

            float start[PANEL] = {};
            if (bias) std::copy_n(bias + panel * PANEL, width, start);
            for (Index row = 0; row < samples * l.steps_out; ++row) std::memcpy(sums + row * PANEL, start, sizeof start);
            for (Index k = 0; k < l.taps; ++k) {
                const Index begin = chunk * l.tap_start[k], end = begin + samples * (l.tap_start[k + 1] - l.tap_start[k]);
                for (Index i = 0; i < l.channels_in; i += block)
                    for (Index row = begin; row < end; row += TILE)
                        multiply<TILE>(end - row, x + first * l.steps_in * l.channels_in + i, &from[row],
                                       w + (k * l.channels_in + i) * PANEL, std::min(block, l.channels_in - i), sums,
                                       &to[row]);
            }
            float* out = y + first * l.steps_out * l.channels_out + panel * PANEL;
            for (Index row = 0; row < samples * l.steps_out; ++row, out += l.channels_out)
                if (width == PANEL) std::memcpy(out, sums + row * PANEL, sizeof start);
                else std::copy_n(sums + row * PANEL, width, out);
        }
    }
}

// Channels `first` to `first + Width` of (batch, steps, channels) as [step][sample][Width], zero past the last.
template <Index Width>
void pack_columns(const float* values, Index batch, Index steps, Index channels, Index first, float* packed) {
    for (Index b = 0; b < batch; ++b)
        for (Index t = 0; t < steps; ++t) {
            const float* in = values + (b * steps + t) * channels + first;
            float* out = packed + (t * batch + b) * Width;
            if (first + Width <= channels) std::memcpy(out, in, 4 * Width);
            else for (Index c = 0; c < Width; ++c) out[c] = first + c < channels ? in[c] : 0.f;
        }
}

void weight_gradients(const Layer& l, Index batch, const float* x, const float* dy, float* dweight, float* dbias) {
    const Index tiles = divide_up(l.channels_in, TILE), panels = divide_up(l.channels_out, PANEL);
    const Index tile_size = batch * l.steps_in * TILE;
    float* x_tiles = scratch<2>(tiles * tile_size);
#pragma omp parallel if (threaded(l, batch))
    {
#pragma omp for schedule(static)
        for (Index tile = 0; tile < tiles; ++tile)
            pack_columns<TILE>(x, batch, l.steps_in, l.channels_in, tile * TILE, x_tiles + tile * tile_size);

        float* dy_panel = scratch<0>(batch * l.steps_out * PANEL);
        Index held = -1;
#pragma omp for schedule(static)
        for (Index task = 0; task < panels * tiles; ++task) {
            const Index panel = task / tiles, tile = task % tiles;
            const Index width = std::min(PANEL, l.channels_out - panel * PANEL);
            if (held != panel) pack_columns<PANEL>(dy, batch, l.steps_out, l.channels_out, (held = panel) * PANEL, dy_panel);
            if (tile == 0) {
                float total[PANEL] = {};
                for (const float* g = dy_panel; g < dy_panel + batch * l.steps_out * PANEL; g += PANEL)
                    at(total) += at(g), at(total + LANES) += at(g + LANES);
                std::copy_n(total, width, dbias + panel * PANEL);
            }
            for (Index k = 0; k < l.taps; ++k) {
                Vector low[TILE] = {}, high[TILE] = {};
                for (Index link = l.tap_start[k]; link < l.tap_start[k + 1]; ++link) {
                    const float* in = x_tiles + tile * tile_size + l.link_in[link] * batch * TILE;
                    const float* g = dy_panel + l.link_out[link] * batch * PANEL;
#pragma GCC unroll 2
                    for (Index b = 0; b < batch; ++b, in += TILE, g += PANEL) {
                        const Vector g_low = at(g), g_high = at(g + LANES);
                        for (int r = 0; r < TILE; ++r) low[r] += in[r] * g_low, high[r] += in[r] * g_high;
                    }
                }
                float sums[TILE][PANEL];
                for (int r = 0; r < TILE; ++r) at(sums[r]) = low[r], at(sums[r] + LANES) = high[r];
                float* out = dweight + panel * PANEL * l.weight_stride_out + tile * TILE * l.weight_stride_in + k;
                for (Index o = 0; o < width; ++o)
                    for (Index r = 0; r < std::min(TILE, l.channels_in - tile * TILE); ++r)
                        out[o * l.weight_stride_out + r * l.weight_stride_in] = sums[r][o];
            }
        }
    }
}

// ---- GroupNorm, Mish and FiLM ----

// e^z within float rounding, in a form that vectorises. Past the clamp, Mish is z or 0 in float32.
inline float bounded_exp(float z) {
    z = z > -40.f ? z : -40.f;
    z = z < 20.f ? z : 20.f;
    const int32_t exponent = int32_t(z * 1.44269504f + 127.5f);
    const float whole = float(exponent - 127), r = z - whole * 0.693359375f + whole * 2.12194440e-4f;
    const float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    union { int32_t bits; float value; } power = {exponent << 23};
    return series * power.value;
}

// Replace each channel's sum by the mean of its group, over `steps` steps.
void average_groups(float* sums, Index channels, Index groups, Index steps) {
    const Index size = channels / groups;
    const float share = 1.f / (size * steps);
    for (float* group = sums; group < sums + channels; group += size) {
        float total = 0;
        for (Index c = 0; c < size; ++c) total += group[c];
        for (Index c = 0; c < size; ++c) group[c] = total * share;
    }
}

#define EACH_CHANNEL _Pragma("omp simd") for (Index c = 0; c < C; ++c)
#define EACH_VALUE for (Index row = begin; row < end; row += C) EACH_CHANNEL

// Standardises `h` in place and writes y. `inverse_std` (batch, norms, channels) is kept for the backward pass.
void activate(const Layer& l, Index batch, float* h, const float* gain, const float* offset, const float* film,
              Index film_stride, float* inverse_std, float* y) {
    const Index C = l.channels_out, norms = l.steps_out / l.steps_per_norm;
#pragma omp parallel for schedule(static) if (batch > 1 && threaded(l, batch))
    for (Index n = 0; n < batch * norms; ++n) {
        const Index begin = n * l.steps_per_norm * C, end = begin + l.steps_per_norm * C;
        float *mean = scratch<0>(2 * C), *factor = inverse_std ? inverse_std + n * C : mean + C;
        EACH_CHANNEL mean[c] = factor[c] = 0;
        EACH_VALUE mean[c] += h[row + c];
        average_groups(mean, C, l.groups, l.steps_per_norm);
        EACH_VALUE factor[c] += (h[row + c] - mean[c]) * (h[row + c] - mean[c]);
        average_groups(factor, C, l.groups, l.steps_per_norm);
        EACH_CHANNEL factor[c] = 1 / std::sqrt(factor[c] + float(l.epsilon));
        EACH_VALUE {
            const float standard = h[row + c] = (h[row + c] - mean[c]) * factor[c];
            const float z = standard * gain[c] + offset[c], e = bounded_exp(z), q = e * (e + 2);
            y[row + c] = z * q / (q + 2);  // tanh(softplus(z)) = q / (q + 2)
        }
        if (film) {
            const float *scale = film + n / norms * film_stride, *shift = scale + C;
            EACH_VALUE y[row + c] = y[row + c] * scale[c] + shift[c];
        }
    }
}

// From dy to the gradient `dh` of the convolution's output, and those of the gain, the offset and FiLM.
void activation_gradients(const Layer& l, Index batch, const float* dy, const float* standard, const float* inverse_std,
                          const float* gain, const float* offset, const float* film, float* dh, float* dgain,
                          float* doffset, float* dfilm) {
    const Index C = l.channels_out, norms = l.steps_out / l.steps_per_norm;
    float* shares = scratch<2>(batch * norms * 2 * C);  // each norm's part of doffset and dgain
    std::fill_n(shares, batch * norms * 2 * C, 0.f);
#pragma omp parallel for schedule(static) if (threaded(l, batch))
    for (Index b = 0; b < batch; ++b) {
        float *mean = scratch<0>(5 * C), *slope = mean + C, *ones = slope + C;
        float *dscale = film ? dfilm + b * 2 * C : ones + C, *dshift = dscale + C;
        const float* scale = film ? film + b * 2 * C : ones;
        EACH_CHANNEL ones[c] = 1, dscale[c] = dshift[c] = 0;
        for (Index n = b * norms; n < (b + 1) * norms; ++n) {
            const Index begin = n * l.steps_per_norm * C, end = begin + l.steps_per_norm * C;
            float *plain = shares + n * 2 * C, *weighted = plain + C;
            EACH_VALUE {
                const float z = standard[row + c] * gain[c] + offset[c], e = bounded_exp(z), q = e * (e + 2);
                const float inverse = 1 / (q + 2), tanh = q * inverse, g = dy[row + c];
                const float dz = g * scale[c] * (tanh + z * (4 * e * inverse) * ((e + 1) * inverse));
                dscale[c] += g * z * tanh, dshift[c] += g;
                plain[c] += dz, weighted[c] += dz * standard[row + c];
                dh[row + c] = dz * gain[c];
            }
            EACH_CHANNEL mean[c] = plain[c] * gain[c], slope[c] = weighted[c] * gain[c];
            average_groups(mean, C, l.groups, l.steps_per_norm);
            average_groups(slope, C, l.groups, l.steps_per_norm);
            EACH_VALUE dh[row + c] = (dh[row + c] - mean[c] - standard[row + c] * slope[c]) * inverse_std[n * C + c];
        }
    }
    EACH_CHANNEL doffset[c] = dgain[c] = 0;
    for (const float* share = shares; share < shares + batch * norms * 2 * C; share += 2 * C)
        EACH_CHANNEL doffset[c] += share[c], dgain[c] += share[C + c];
}

// ---- Between blocks ----

void add(const Layer& l, Index batch, const float* residual, float* y) {
#pragma omp parallel for simd schedule(static) if (parallel : batch > 1 && threaded(l, batch))
    for (Index i = 0; i < batch * l.steps_out * l.channels_out; ++i) y[i] += residual[i];
}

void join(const Layer& l, Index batch, const float* first, const float* second, float* y) {
    const Index rest = l.channels_out - l.channels_in;
    for (Index row = 0; row < batch * l.steps_out; ++row)
        y = std::copy_n(second + row * rest, rest, std::copy_n(first + row * l.channels_in, l.channels_in, y));
}

// Packed weights start with a few of the originals, to notice writes that torch's version counter misses.
Index probe(const Layer& l, Index number) { return (l.taps * l.channels_in * l.channels_out - 1) * number / (PROBES - 1); }

}  // namespace

extern "C" {

Index packed_size(const Layer* l) { return PROBES + divide_up(l->channels_out, PANEL) * panel_size(*l); }

void pack(const Layer* l, const float* weight, float* packed) {
    for (Index number = 0; number < PROBES; ++number) packed[number] = weight[probe(*l, number)];
#pragma omp parallel for schedule(static) if (threaded(*l, 1))
    for (Index panel = 0; panel < divide_up(l->channels_out, PANEL); ++panel)
        pack_panel(*l, weight, panel, packed + PROBES + panel * panel_size(*l));
}

void forward(const Call* calls, Index count) {
    for (const Call* call = calls; call < calls + count; ++call) {
        const auto& [l, batch, film_stride, x, weight, packed, bias, gain, offset, film, residual, standard, inverse_std,
                     y] = *call;
        if (!l->taps) {
            join(*l, batch, x, residual, y);
            continue;
        }
        for (Index number = 0; packed && number < PROBES; ++number)
            if (std::memcmp(packed + number, weight + probe(*l, number), 4)) pack(l, weight, packed);
        float* h = !l->groups ? y : standard ? standard : scratch<3>(batch * l->steps_out * l->channels_out);
        convolve(*l, batch, x, weight, packed ? packed + PROBES : nullptr, bias, h);
        if (l->groups) activate(*l, batch, h, gain, offset, film, film_stride, inverse_std, y);
        if (residual) add(*l, batch, residual, y);
    }
}

// dx may be null, and dweight with dbias, where those gradients are not wanted.
void backward(const Layer* l, Index batch, const float* dy, const float* x, const float* weight, const float* gain,
              const float* offset, const float* film, const float* standard, const float* inverse_std, float* dx,
              float* dweight, float* dbias, float* dgain, float* doffset, float* dfilm) {
    if (l->groups) {
        float* dh = scratch<3>(batch * l->steps_out * l->channels_out);
        activation_gradients(*l, batch, dy, standard, inverse_std, gain, offset, film, dh, dgain, doffset, dfilm);
        dy = dh;
    }
    if (dx) convolve(reversed(*l), batch, dy, weight, nullptr, nullptr, dx);
    if (dweight) weight_gradients(*l, batch, x, dy, dweight, dbias);
}
}
