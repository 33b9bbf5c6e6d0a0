// Pooling and convolution of contiguous, channels-last arrays. A thread owns one element of its
// result and collects what goes into it, so the gradients need no atomics.

INLINE i64 inputs(const WindowArgs &g) { return g.batch * g.z.input * g.y.input * g.x.input * g.channels; }
INLINE i64 outputs(const WindowArgs &g) { return g.batch * g.z.output * g.y.output * g.x.output * g.channels; }
INLINE i64 taps(const WindowArgs &g) { return g.z.size * g.y.size * g.x.size; }

// One element of the input or the output.
struct Place { i64 image, z, y, x, channel; };

INLINE Place place_of(i64 i, i64 depth, i64 height, i64 width, i64 channels) {
    const i64 pixel = i / channels, line = pixel / width, plane = line / height;
    return {plane / depth, plane % depth, line % height, pixel % width, i % channels};
}

INLINE Place output_place(const WindowArgs &g, i64 i) {
    return place_of(i, g.z.output, g.y.output, g.x.output, g.channels);
}

// Along one axis: the input that a tap of an output reads, and the reverse. Both are -1 for none.
INLINE i64 input_at(const Span &s, i64 output, i64 tap) {
    const i64 input = output * s.stride + tap * s.dilation - s.low;
    return input >= 0 && input < s.input ? input : -1;
}

INLINE i64 output_at(const Span &s, i64 input, i64 tap) {
    const i64 shifted = input + s.low - tap * s.dilation;
    const i64 output = s.stride == 1 ? shifted : shifted / s.stride;
    return shifted >= 0 && output * s.stride == shifted && output < s.output ? output : -1;
}

// Calls visit(tap, input element) for each tap of output element `i` that is not on padding.
template <class Visit> INLINE void each_input(const WindowArgs &g, i64 i, Visit visit) {
    const Place p = output_place(g, i);
    ROLLED for (i64 kz = 0, tap = 0; kz < g.z.size; kz++)
        ROLLED for (i64 ky = 0; ky < g.y.size; ky++)
            ROLLED for (i64 kx = 0; kx < g.x.size; kx++, tap++) {
                const i64 z = input_at(g.z, p.z, kz), y = input_at(g.y, p.y, ky), x = input_at(g.x, p.x, kx);
                if (z < 0 || y < 0 || x < 0) continue;
                const i64 pixel = ((p.image * g.z.input + z) * g.y.input + y) * g.x.input + x;
                visit(tap, pixel * g.channels + p.channel);
            }
}

// Calls visit(tap, output element) for each window that covers input element `i`.
template <class Visit> INLINE void each_output(const WindowArgs &g, i64 i, Visit visit) {
    const Place p = place_of(i, g.z.input, g.y.input, g.x.input, g.channels);
    ROLLED for (i64 kz = 0; kz < g.z.size; kz++)
        ROLLED for (i64 ky = 0, z = output_at(g.z, p.z, kz); z >= 0 && ky < g.y.size; ky++)
            ROLLED for (i64 kx = 0, y = output_at(g.y, p.y, ky); y >= 0 && kx < g.x.size; kx++) {
                const i64 x = output_at(g.x, p.x, kx);
                if (x < 0) continue;
                const i64 pixel = ((p.image * g.z.output + z) * g.y.output + y) * g.x.output + x;
                visit((kz * g.y.size + ky) * g.x.size + kx, pixel * g.channels + p.channel);
            }
}

INLINE i64 cells_along(const Span &s, i64 output) {
    const i64 start = output * s.stride - s.low;
    return least(start + s.size, s.input) - (start < 0 ? 0 : start);
}

INLINE i64 cells_of(const WindowArgs &g, i64 output) {
    const Place p = output_place(g, output);
    return cells_along(g.z, p.z) * cells_along(g.y, p.y) * cells_along(g.x, p.x);
}

template <class T> INLINE void average_pool(const T *x, T *y, WindowArgs g) {
    EACH(i, outputs(g)) {
        Value<T> total = 0, cells = 0;
        each_input(g, i, [&](i64, i64 in) { total += load(x + in), cells += 1; });
        store(y + i, total / cells);
    }
}

template <class T> INLINE void average_pool_grad(const T *grad, T *dx, WindowArgs g) {
    EACH(i, inputs(g)) {
        Value<T> total = 0;
        each_output(g, i, [&](i64, i64 out) { total += load(grad + out) / cells_of(g, out); });
        store(dx + i, total);
    }
}

// The input element that holds the first maximum of a window. NaN beats any number.
template <class T> INLINE i64 winner_of(const WindowArgs &g, const T *x, i64 output) {
    i64 winner = -1;
    Value<T> best = 0;
    each_input(g, output, [&](i64, i64 in) {
        const Value<T> value = load(x + in);
        if (winner < 0 || value > best || (value != value && best == best)) winner = in, best = value;
    });
    return winner;
}

template <class T> INLINE void max_pool(const T *x, T *y, WindowArgs g) {
    EACH(i, outputs(g)) y[i] = x[winner_of(g, x, i)];
}

template <class T> INLINE void max_pool_grad(const T *grad, const T *x, const T *y, T *dx, WindowArgs g) {
    EACH(i, inputs(g)) {
        const Value<T> value = load(x + i);
        Value<T> total = 0;
        each_output(g, i, [&](i64, i64 out) {
            const bool may_win = value == load(y + out) || value != value;
            if (may_win && winner_of(g, x, out) == i) total += load(grad + out);
        });
        store(dx + i, total);
    }
}

template <class T> INLINE void max_pool_pick(const T *values, const T *x, const T *, T *out, WindowArgs g) {
    EACH(i, outputs(g)) out[i] = values[winner_of(g, x, i)];
}

template <class T> INLINE void depthwise_conv(const T *x, const T *kernel, T *y, WindowArgs g) {
    EACH(i, outputs(g)) {
        const T *weights = kernel + i % g.channels;
        Value<T> total = 0;
        each_input(g, i, [&](i64 tap, i64 in) { total += load(x + in) * load(weights + tap * g.channels); });
        store(y + i, total);
    }
}

template <class T> INLINE void depthwise_conv_input_grad(const T *grad, const T *kernel, T *dx, WindowArgs g) {
    EACH(i, inputs(g)) {
        const T *weights = kernel + i % g.channels;
        Value<T> total = 0;
        each_output(g, i, [&](i64 tap, i64 out) { total += load(grad + out) * load(weights + tap * g.channels); });
        store(dx + i, total);
    }
}

// Writes (part, tap, channel) partial sums, each over `pixels_per_part` pixels of the output.
template <class T>
INLINE void depthwise_conv_kernel_grad(const T *x, const T *grad, Value<T> *sums, WindowArgs g) {
    const i64 pixels = outputs(g) / g.channels, parts = (pixels - 1) / g.pixels_per_part + 1;
    EACH(i, parts * taps(g) * g.channels) {
        const Place k = place_of(i, g.z.size, g.y.size, g.x.size, g.channels);  // Its image is the part.
        const i64 first = k.image * g.pixels_per_part, end = least(first + g.pixels_per_part, pixels);
        Place p = output_place(g, first * g.channels);
        Value<T> total = 0;
        ROLLED for (i64 pixel = first; pixel < end; pixel++) {
            const i64 z = input_at(g.z, p.z, k.z), y = input_at(g.y, p.y, k.y), at = input_at(g.x, p.x, k.x);
            if (z >= 0 && y >= 0 && at >= 0) {
                const i64 in = ((p.image * g.z.input + z) * g.y.input + y) * g.x.input + at;
                total += load(x + in * g.channels + k.channel) * load(grad + pixel * g.channels + k.channel);
            }
            if (++p.x == g.x.output) p.x = 0, p.y++;
            if (p.y == g.y.output) p.y = 0, p.z++;
            if (p.z == g.z.output) p.z = 0, p.image++;
        }
        sums[i] = total;
    }
}

// The matrix that cuBLAS multiplies is (output pixel, group, tap, channel in the group). This is
// where tap 0 of an output element lies in it.
INLINE i64 column_of(const WindowArgs &g, i64 output) {
    const i64 within = output % g.group_channels;
    return (output - within) * taps(g) + within;
}

template <class T> INLINE void unfold(const T *x, T *columns, WindowArgs g) {
    EACH(i, outputs(g)) {
        T *to = columns + column_of(g, i);
        i64 next = 0;
        each_input(g, i, [&](i64 tap, i64 in) {
            while (next < tap) to[next++ * g.group_channels] = T{};
            to[next++ * g.group_channels] = x[in];
        });
        while (next < taps(g)) to[next++ * g.group_channels] = T{};
    }
}

template <class T> INLINE void fold(const T *columns, T *dx, WindowArgs g) {
    EACH(i, inputs(g)) {
        Value<T> total = 0;
        each_output(g, i, [&](i64 tap, i64 out) {
            total += load(columns + column_of(g, out) + tap * g.group_channels);
        });
        store(dx + i, total);
    }
}
