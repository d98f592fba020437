// Pad + convolution + GroupNorm + Mish + FiLM + residual over float32 (batch, time, channels), forward and backward.
//
// A convolution is a list of links per tap: "input step i feeds output step o". Zero padding is a missing link and
// other padding is a link to the step that it copies, so nothing is padded in memory and no product is spent on
// zeros. Stride and transposition are other lists, and the input's gradient is the same list read backwards.
//
// No sum's order depends on the number of threads.

#include <optional>
#include <utility>

#include "winograd.h"

// Mirrored by `Layer` in native.py.
struct Layer {
    Index steps_in, steps_out, channels_in, channels_out, taps;
    Index weight_stride_in, weight_stride_out;  // taps are adjacent
    const Index *tap_start, *link_in, *link_out;  // tap k has the links from tap_start[k] to tap_start[k + 1]
    Index groups;                                 // 0: no normalisation, Mish or FiLM
    Index steps_per_norm;                         // steps_out, or 1 to stay causal
    Index is_narrow;                              // whether packed weights have 16 bits
    double epsilon;
};

// One forward call, mirrored by `Call` in native.py. Any of packed, bias, film and residual may be null; so may
// standard and inverse_std if no backward pass follows. A layer with no taps joins the channels of x and residual.
// The backward pass takes a second call, which points to the gradients of the first one's tensors.
struct Call {
    const Layer* layer;
    Index batch, film_stride, adds_to_x, adds_to_residual;
    float *x, *weight, *packed, *bias, *gain, *offset, *film, *residual, *standard, *inverse_std, *y;
};

namespace {

constexpr Index TILE = ROWS, PANEL = 2 * LANES;
constexpr Index PREFETCH = 1024;           // floats ahead, for weights that stream from memory
constexpr Index WORTH_THREADS = 1 << 18;  // products
constexpr Index CHUNK = 32;               // samples at a time, and the fewest, for Winograd's method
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

// A narrow panel is its scale, on a cache line of its own, and then two 16-bit weights in each lane.
Index packed_panel_size(const Layer& l) { return l.is_narrow ? 16 + panel_size(l) / 2 : panel_size(l); }

void pack_narrow_panel(const Layer& l, const float* weight, Index panel, float* packed) {
    float *wide = scratch<1>(panel_size(l)), largest = 1e-30f, invalid = 0;
    pack_panel(l, weight, panel, wide);
#pragma omp simd reduction(max : largest) reduction(+ : invalid)
    for (Index i = 0; i < panel_size(l); ++i) largest = std::max(largest, std::abs(wide[i])), invalid += 0 * wide[i];
    packed[0] = largest / 32767 / 65536 + invalid;
    const auto whole = [=](Vector w) {
        return __builtin_convertvector(w * (32767 / largest) + 32768.5f, Integers) - 32768;
    };
    for (Index i = 0; i < panel_size(l); i += PANEL)
        at(packed + 16 + i / 2) = Vector((whole(at(wide + i)) & 0xffff) | whole(at(wide + i + LANES)) << 16);
}

// sums[to[r]] += scale * x[from[r]][0:depth] @ w[0:depth], for up to Rows rows.
template <int Rows, bool Narrow>
inline void accumulate(Index rows, const float* x, const Index* from, const float* w, Index depth, float scale,
                       float* sums, const Index* to) {
    if constexpr (Rows > 1)
        if (rows < Rows) return accumulate<Rows - 1, Narrow>(rows, x, from, w, depth, scale, sums, to);
    constexpr Index STEP = Narrow ? LANES : PANEL;
    Vector low[Rows] = {}, high[Rows] = {};
    const float* row[Rows];
    for (int r = 0; r < Rows; ++r) row[r] = x + from[r];
#pragma GCC unroll 2
    for (Index i = 0; i < depth; ++i, w += STEP) {
        for (Index line = 0; line < STEP; line += 16) __builtin_prefetch(w + PREFETCH + line, 0, 2);
        const Vector w_low = Narrow ? __builtin_convertvector(Integers(at(w)) << 16, Vector) : at(w);
        const Vector w_high = Narrow ? __builtin_convertvector(Integers(at(w)) & ~0xffff, Vector) : at(w + LANES);
        for (int r = 0; r < Rows; ++r) low[r] += row[r][i] * w_low, high[r] += row[r][i] * w_high;
    }
    for (int r = 0; r < Rows; ++r) at(sums + to[r]) += scale * low[r], at(sums + to[r] + LANES) += scale * high[r];
}

// y = bias + convolution of x, or y plus that. Without `packed` weights, each panel is packed when its turn comes.
void convolve(const Layer& l, Index batch, const float* x, const float* weight, const float* packed,
              const float* bias, float* y, bool adds) {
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
            const float* w = packed ? packed + panel * packed_panel_size(l) : own_panel;
            const bool is_narrow = packed && l.is_narrow;

            float start[PANEL] = {};
            if (bias) std::copy_n(bias + panel * PANEL, width, start);
            for (Index row = 0; row < samples * l.steps_out; ++row) std::memcpy(sums + row * PANEL, start, sizeof start);
            for (Index k = 0; k < l.taps; ++k) {
                const Index begin = chunk * l.tap_start[k], end = begin + samples * (l.tap_start[k + 1] - l.tap_start[k]);
                for (Index i = 0; i < l.channels_in; i += block)
                    for (Index row = begin; row < end; row += TILE) {
                        const float* in = x + first * l.steps_in * l.channels_in + i;
                        const Index place = k * l.channels_in + i, depth = std::min(block, l.channels_in - i);
                        if (is_narrow) accumulate<TILE, true>(end - row, in, &from[row], w + 16 + place * LANES, depth, *w, sums, &to[row]);
                        else accumulate<TILE, false>(end - row, in, &from[row], w + place * PANEL, depth, 1, sums, &to[row]);
                    }
            }
            float* out = y + first * l.steps_out * l.channels_out + panel * PANEL;
            for (Index row = 0; row < samples * l.steps_out; ++row, out += l.channels_out)
                if (adds) add(sums + row * PANEL, width, out);
                else if (width == PANEL) std::memcpy(out, sums + row * PANEL, sizeof start);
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

// ---- Convolution of large batches, three taps wide ----

std::optional<Winograd> winograd_for(const Layer& l, Index batch) {
    const Index T = l.steps_out;
    if (batch < CHUNK || l.taps != 3 || l.steps_in != T || !Winograd::suits(T, l.channels_in, l.channels_out)) return {};
    // It suits links that slide along one padded line, and leave the weight's taps in their order.
    Offsets line(T + 2, -1);
    for (Index k = 0; k < 3; ++k)
        for (Index link = l.tap_start[k]; link < l.tap_start[k + 1]; ++link) line[l.link_out[link] + k] = l.link_in[link];
    for (Index k = 0; k < 3; ++k) {
        if (l.tap_start[k + 1] - l.tap_start[k] != T - std::count(&line[k], &line[k] + T, -1)) return {};
        for (Index link = l.tap_start[k]; link < l.tap_start[k + 1]; ++link)
            if (line[l.link_out[link] + k] != l.link_in[link]) return {};
    }
    Offsets sources;
    for (Index b = 0; b < CHUNK; ++b)
        for (const Index t : line) sources.push_back(t < 0 ? t : (b * T + t) * l.channels_in);
    return Winograd{T, 1, l.channels_in, l.channels_out, l.weight_stride_in, l.weight_stride_out, sources};
}

void convolve(const Winograd& w, const Call& call, float* y) {
    float* points = scratch<2>(w.weight_size);
    w.transform(call.weight, false, points);
#pragma omp parallel for schedule(static)
    for (Index first = 0; first < call.batch; first += CHUNK)
        w.forward(std::min(CHUNK, call.batch - first), call.x + first * w.width * w.inputs, points, call.bias,
                  y + first * w.width * w.outputs);
}

void convolution_gradients(const Winograd& w, const Call& call, const Call& d, const float* dy) {
    const Index C = w.outputs;
    float *points = scratch<2>(2 * w.weight_size + C), *total = points + w.weight_size;
    w.transform(call.weight, true, points);
    sum_over(divide_up(call.batch, CHUNK), C + w.weight_size, total, [&](Index part, float* share) {
        const Index first = part * CHUNK * w.width, samples = std::min(CHUNK, call.batch - part * CHUNK);
        float* dx = d.x ? d.x + first * w.inputs : nullptr;
        if (dx && !d.adds_to_x) std::fill_n(dx, samples * w.width * w.inputs, 0.f);
        w.backward(samples, call.x + first * w.inputs, dy + first * C, points, dx, share + C);
        for (Index c = 0; c < C; c += LANES) {
            Vector sum = {};
            for (Index row = first; row < first + samples * w.width; ++row) sum += at(dy + row * C + c);
            at(share + c) = sum;
        }
    });
    if (d.bias) std::copy_n(total, C, d.bias);
    if (d.weight) w.untransform(total + C, d.weight);
}

// ---- GroupNorm, Mish and FiLM ----

// Reads and writes a vector of channels, of which the last may be cut short unless they are `Whole`.
template <bool Whole>
struct Channels {
    Index first, count;

    Vector operator()(const float* p) const {
        if (Whole) return at(p + first);
        Vector v = {};
        std::memcpy(&v, p + first, 4 * count);
        return v;
    }
    void operator()(float* p, Vector v) const {
        if (Whole) at(p + first) = v;
        else std::memcpy(p + first, &v, 4 * count);
    }
};

#define EACH_VECTOR for (Channels<Whole> c{0, std::min(LANES, C)}; c.first < C; c.first += LANES, c.count = std::min(LANES, C - c.first))
#define EACH_STEP for (Index row = begin; row < end; row += C)

template <size_t Distance, size_t... Lane>
Vector plus_neighbours(Vector v, std::index_sequence<Lane...>) { return v + Vector{v[(Lane ^ Distance) % LANES]...}; }

// Replace each channel's sum by the mean of its group of `size`.
inline void average_groups(float* sums, Index channels, Index size, float share) {
    constexpr auto lanes = std::make_index_sequence<LANES>();
    if (channels % LANES || size & (size - 1)) {
        for (float* group = sums; group < sums + channels; group += size) {
            float total = 0;
            for (Index c = 0; c < size; ++c) total += group[c];
            std::fill_n(group, size, total * share);
        }
        return;
    }
    for (Index first = 0, span = std::max(size, LANES); first < channels; first += span) {
        Vector v = at(sums + first);
        for (Index c = LANES; c < span; c += LANES) v += at(sums + first + c);
        if (size > 1) v = plus_neighbours<1>(v, lanes);
        if (size > 2) v = plus_neighbours<2>(v, lanes);
        if (size > 4 && LANES > 4) v = plus_neighbours<4>(v, lanes);
        if (size > 8 && LANES > 8) v = plus_neighbours<8>(v, lanes);
        for (Index c = 0; c < span; c += LANES) at(sums + first + c) = v * share;
    }
}

// Standardises `h` in place and writes y. `inverse_std` (batch, norms, channels) is kept for the backward pass.
template <bool Whole>
void activate(const Call& call, float* h) {
    const Layer& l = *call.layer;
    const Index C = l.channels_out, norms = l.steps_out / l.steps_per_norm, size = C / l.groups;
    const float share = 1.f / (size * l.steps_per_norm), epsilon = l.epsilon;
    float *const y = call.y, *const residual = call.residual;
#pragma omp parallel if (call.batch > 1 && threaded(l, call.batch))
    {
        float* mean = scratch<0>(2 * C);
#pragma omp for schedule(static) collapse(2)
        for (Index b = 0; b < call.batch; ++b)
            for (Index norm = 0; norm < norms; ++norm) {
                const Index n = b * norms + norm, begin = n * l.steps_per_norm * C, end = begin + l.steps_per_norm * C;
                float* factor = call.inverse_std ? call.inverse_std + n * C : mean + C;
                EACH_VECTOR {
                    Vector sum = {};
                    EACH_STEP sum += c(h + row);
                    c(mean, sum);
                }
                average_groups(mean, C, size, share);
                EACH_VECTOR {
                    Vector sum = {}, m = c(mean);
                    EACH_STEP sum += (c(h + row) - m) * (c(h + row) - m);
                    c(factor, sum);
                }
                average_groups(factor, C, size, share);
                EACH_VECTOR {
                    float roots[LANES];
                    at(roots) = c(factor) + epsilon;
#pragma omp simd simdlen(LANES)
                    for (Index i = 0; i < LANES; ++i) roots[i] = std::sqrt(roots[i]);
                    c(factor, 1 / at(roots));
                }
                const float* film = call.film ? call.film + b * call.film_stride : nullptr;
                EACH_VECTOR {
                    const Vector m = c(mean), f = c(factor), gain = c(call.gain), offset = c(call.offset);
                    const Vector scale = film ? c(film) : Vector{} + 1, shift = film ? c(film + C) : Vector{};
                    EACH_STEP {
                        const Vector standard = (c(h + row) - m) * f, z = standard * gain + offset;
                        const Vector e = bounded_exp(z), q = e * (e + 2);  // tanh(softplus(z)) = q / (q + 2)
                        const Vector result = z * q / (q + 2) * scale + shift;
                        c(h + row, standard), c(y + row, residual ? result + c(residual + row) : result);
                    }
                }
            }
    }
}

// From dy to the gradient `dh` of the convolution's output, and those of the gain, the offset and FiLM.
template <bool Whole>
void activation_gradients(const Call& call, const Call& d, float* dh) {
    const Layer& l = *call.layer;
    const Index C = l.channels_out, norms = l.steps_out / l.steps_per_norm, size = C / l.groups, SAMPLES = 16;
    const float share = 1.f / (size * l.steps_per_norm), *dy = d.y, *standard = call.standard;
    float* total = scratch<2>(2 * C);
    sum_over(divide_up(call.batch, SAMPLES), 2 * C, total, [&](Index part, float* dgain) {
        float *doffset = dgain + C, *mean = scratch<0>(2 * C), *slope = mean + C;
        std::fill_n(dgain, 2 * C, 0.f);
        for (Index b = part * SAMPLES; b < std::min(call.batch, (part + 1) * SAMPLES); ++b)
            for (Index n = b * norms; n < (b + 1) * norms; ++n) {
                const Index begin = n * l.steps_per_norm * C, end = begin + l.steps_per_norm * C;
                EACH_VECTOR {
                    const Vector gain = c(call.gain), offset = c(call.offset);
                    const Vector scale = call.film ? c(call.film + b * call.film_stride) : Vector{} + 1;
                    Vector dscale = {}, dshift = {}, plain = {}, weighted = {};
                    EACH_STEP {
                        const Vector s = c(standard + row), z = s * gain + offset, e = bounded_exp(z), q = e * (e + 2);
                        const Vector inverse = 1 / (q + 2), tanh = q * inverse, g = c(dy + row);
                        const Vector dz = g * scale * (tanh + z * (4 * e * inverse) * ((e + 1) * inverse));
                        dscale += g * z * tanh, dshift += g, plain += dz, weighted += dz * s;
                        c(dh + row, dz * gain);
                    }
                    c(doffset, c(doffset) + plain), c(dgain, c(dgain) + weighted);
                    c(mean, plain * gain), c(slope, weighted * gain);
                    if (!call.film) continue;
                    float* dfilm = d.film + b * call.film_stride;
                    if (n > b * norms) dscale += c(dfilm), dshift += c(dfilm + C);
                    c(dfilm, dscale), c(dfilm + C, dshift);
                }
                average_groups(mean, 2 * C, size, share);
                EACH_VECTOR {
                    const Vector m = c(mean), tilt = c(slope), factor = c(call.inverse_std + n * C);
                    EACH_STEP c(dh + row, (c(dh + row) - m - c(standard + row) * tilt) * factor);
                }
            }
    });
    std::copy_n(total, C, d.gain), std::copy_n(total + C, C, d.offset);
}

// ---- Whole calls ----

// Copies or adds `rows` rows of `width`.
void move(Index rows, Index width, const float* from, Index from_stride, float* to, Index to_stride, bool adds) {
#pragma omp parallel for schedule(static) if (rows * width > WORTH_THREADS)
    for (Index row = 0; row < rows; ++row)
        if (adds) add(from + row * from_stride, width, to + row * to_stride);
        else std::copy_n(from + row * from_stride, width, to + row * to_stride);
}

// Packed weights start with a few of the originals, to notice writes that torch's version counter misses.
Index probe(const Layer& l, Index number) { return (l.taps * l.channels_in * l.channels_out - 1) * number / (PROBES - 1); }

}  // namespace

extern "C" {

Index packed_size(const Layer* l) { return PROBES + divide_up(l->channels_out, PANEL) * packed_panel_size(*l); }

void pack(const Layer* l, const float* weight, float* packed) {
    for (Index number = 0; number < PROBES; ++number) packed[number] = weight[probe(*l, number)];
#pragma omp parallel for schedule(static) if (threaded(*l, 1))
    for (Index panel = 0; panel < divide_up(l->channels_out, PANEL); ++panel)
        (l->is_narrow ? pack_narrow_panel : pack_panel)(*l, weight, panel, packed + PROBES + panel * packed_panel_size(*l));
}

void forward(const Call* calls, Index count) {
    for (const Call* call = calls; call < calls + count; ++call) {
        const Layer& l = *call->layer;
        const Index rows = call->batch * l.steps_out, C = l.channels_out, left = l.channels_in, size = l.steps_out * C;
        if (!l.taps) {
            move(rows, left, call->x, left, call->y, C, false);
            move(rows, C - left, call->residual, C - left, call->y + left, C, false);
            continue;
        }
        float *packed = call->packed, *h = l.groups && call->standard ? call->standard : call->y;
        for (Index number = 0; packed && number < PROBES; ++number)
            if (std::memcmp(packed + number, call->weight + probe(l, number), 4)) pack(&l, call->weight, packed);
        if (const auto winograd = winograd_for(l, call->batch)) convolve(*winograd, *call, h);
        else convolve(l, call->batch, call->x, call->weight, packed ? packed + PROBES : nullptr, call->bias, h, false);
        if (l.groups) (C % LANES ? activate<false> : activate<true>)(*call, h);
        else if (call->residual) move(call->batch, size, call->residual, size, call->y, size, true);
    }
}

// The gradients of x, of the residual, and of the weight with the bias may be null, where they are not wanted.
void backward(const Call* calls, const Call* gradients, Index count) {
    while (count--) {
        const Call &call = calls[count], &d = gradients[count];
        const Layer& l = *call.layer;
        const Index batch = call.batch, rows = batch * l.steps_out, C = l.channels_out, left = l.channels_in, size = l.steps_out * C;
        if (!l.taps) {
            move(rows, C - left, d.y + left, C, d.residual, C - left, d.adds_to_residual);
            move(rows, left, d.y, C, d.x, left, d.adds_to_x);
            continue;
        }
        if (d.residual) move(batch, size, d.y, size, d.residual, size, d.adds_to_residual);
        float* dh = l.groups ? scratch<3>(rows * C) : d.y;
        if (l.groups) (C % LANES ? activation_gradients<false> : activation_gradients<true>)(call, d, dh);
        if (const auto winograd = winograd_for(l, batch)) {
            convolution_gradients(*winograd, call, d, dh);
            continue;
        }
        if (d.x) convolve(reversed(l), batch, dh, call.weight, nullptr, nullptr, d.x, d.adds_to_x);
        if (d.weight) weight_gradients(l, batch, call.x, dh, d.weight, d.bias ? d.bias : scratch<1>(C));
    }
}
}
