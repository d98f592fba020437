// Augmentation of uint8 frames. The frames of a sample all change alike.

#include "product.h"

extern "C" {

// (batch, frames, height, width, 3) -> (batch, frames, 3, height, width), read from each sample's (down, across) in
// `shifts` further on. Beyond the edge lies the nearest pixel.
void shift_frames(Index batch, Index frames, Index height, Index width, const uint8_t* images, const Index* shifts, uint8_t* result) {
#pragma omp parallel for schedule(static) if (batch > 1)
    for (Index frame = 0; frame < batch * frames; ++frame) {
        const Index down = shifts[frame / frames * 2], across = shifts[frame / frames * 2 + 1], pixels = height * width;
        const Index first = std::clamp<Index>(-across, 0, width), stop = std::clamp<Index>(width - across, 0, width);
        const uint8_t* __restrict in = images + frame * 3 * pixels;
        uint8_t* __restrict planes = reinterpret_cast<uint8_t*>(scratch<0>(pixels));
        for (Index i = 0; i < pixels; ++i)
            planes[i] = in[3 * i], planes[pixels + i] = in[3 * i + 1], planes[2 * pixels + i] = in[3 * i + 2];
        for (Index c = 0; c < 3; ++c)
            for (Index y = 0; y < height; ++y) {
                const uint8_t* line = planes + c * pixels + std::clamp<Index>(y + down, 0, height - 1) * width;
                uint8_t* out = result + (frame * 3 + c) * pixels + y * width;
                std::fill(out, out + first, line[0]), std::fill(out + stop, out + width, line[width - 1]);
                if (first < stop) std::copy(line + first + across, line + stop + across, out + first);
            }
    }
}

// `repaint` in frames.py, on (batch, frames, 3, height, width).
void repaint(Index batch, Index frames, Index height, Index width, const uint8_t* images, const float* paint, const float* colours,
             const float* grains, const float* amounts, float alike, float unlike, uint8_t* result) {
#pragma omp parallel for schedule(dynamic) if (batch > 1)
    for (Index frame = 0; frame < batch * frames; ++frame) {
        const Index n = frame / frames, pixels = height * width;
        const uint8_t* __restrict in = images + frame * 3 * pixels;
        uint8_t* __restrict out = result + frame * 3 * pixels;
        const float* __restrict painted = paint + n * 3 * pixels;
        const float colour[3] = {colours[3 * n], colours[3 * n + 1], colours[3 * n + 2]}, grain = grains[n], amount = amounts[n];
        if (!amount) {
            std::copy_n(in, 3 * pixels, out);
            continue;
        }
#pragma omp simd
        for (Index i = 0; i < pixels; ++i) {
            float distance = 0;
            for (int c = 0; c < 3; ++c) distance = std::max(distance, std::abs(in[c * pixels + i] - colour[c]));
            const float cover = amount * std::clamp((distance - unlike) / (alike - unlike), 0.f, 1.f);
            for (int c = 0; c < 3; ++c) {
                const float value = in[c * pixels + i], wanted = painted[c * pixels + i] + grain * (value - colour[c]);
                out[c * pixels + i] = int(std::clamp(value + cover * (wanted - value), 0.f, 255.f));
            }
        }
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
