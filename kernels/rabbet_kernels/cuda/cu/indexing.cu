// Kernels that follow or produce positions along one axis of contiguous arrays.

template <class T> INLINE void check_index(const T *x, i64 *positions, CheckIndexArgs b, Status *status) {
    EACH(i, b.count) {
        const Value<T> index = load(x + i);
        const bool is_valid = (double)index > b.lowest - 1 && (double)index < b.size;
        if (!is_valid) atomicMin(&status->first_bad, (u64)i);
        positions[i] = !is_valid ? 0 : (i64)index < 0 ? (i64)index + b.size : (i64)index;
    }
}

// A launch of its own, so that it names the first bad index whichever thread was quickest.
template <class T> INLINE void report_index(const T *x, CheckIndexArgs b, Status *status) {
    EACH(i, status->first_bad != ~0ull) {
        u64 bits = 0;
        memcpy(&bits, x + status->first_bad, sizeof(T));
        status->report->value = bits;
        status->report->check = b.check;
        status->failed = 1;
    }
}

template <class T> INLINE void gather(const T *table, const i64 *positions, T *out, LookupArgs a) {
    EACH(i, a.outer * a.count * a.inner) {
        const i64 item = i / a.inner, row = clamped(positions[item % a.count], a.size);
        out[i] = table[(item / a.count * a.size + row) * a.inner + i % a.inner];
    }
}

// `order` sorts the positions stably. The first of each run of equal ones applies the whole run,
// so there are no atomics, and sums come out as they do on a CPU.
template <bool Add, class Total, class T>
INLINE void scatter(const i64 *positions, const int *order, const T *updates, T *out, LookupArgs a) {
    EACH(i, a.outer * a.count * a.inner) {
        const i64 first = i / a.inner % a.count, outer = i / a.inner / a.count, inner = i % a.inner;
        const i64 row = clamped(positions[order[first]], a.size);
        if (first && clamped(positions[order[first - 1]], a.size) == row) continue;
        T *target = out + (outer * a.size + row) * a.inner + inner;
        Total total = load(target);
        for (i64 j = first; j < a.count && clamped(positions[order[j]], a.size) == row; j++) {
            const Value<T> update = load(updates + (outer * a.count + order[j]) * a.inner + inner);
            total = Add ? total + update : update;
        }
        store(target, (Value<T>)total);
    }
}

template <class Total, class T> INLINE void cumsum(const T *x, T *sums, CumsumArgs a) {
    EACH(line, a.outer * a.inner) {
        Total total = 0;
        i64 at = line / a.inner * a.size * a.inner + line % a.inner;
        for (i64 i = 0; i < a.size; i++, at += a.inner) store(sums + at, (Value<T>)(total += load(x + at)));
    }
}

// NaN sorts last, as in NumPy, and equal values keep their order.
template <class T> INLINE bool precedes(const T *x, i64 i, i64 j) {
    const Value<T> a = load(x + i), b = load(x + j);
    if (a != a || b != b) return a == a || (b != b && i < j);
    return a < b || (a == b && i < j);
}

// A stable merge sort in which each element works out its own place, so no thread waits.
template <class T> INLINE void sort_runs(const T *x, int *order, SortArgs r) {
    EACH(at, r.rows * r.size) {
        const i64 i = at % r.size, start = i - i % r.run;
        i64 place = start;
        for (i64 j = start; j < least(start + r.run, r.size); j++) place += precedes(x + at - i, j, i);
        order[at - i + place] = (int)i;
    }
}

template <class T> INLINE void merge_runs(const T *x, const int *from, int *to, SortArgs r) {
    EACH(at, r.rows * r.size) {
        const i64 i = at % r.size, row = at - i, other = least((i / r.run ^ 1) * r.run, r.size);
        i64 low = other, high = least(other + r.run, r.size);
        while (low < high) {
            const i64 middle = (low + high) / 2;
            if (precedes(x + row, from[row + middle], from[at])) low = middle + 1;
            else high = middle;
        }
        to[row + i - i % (2 * r.run) + i % r.run + low - other] = from[at];
    }
}

// Philox4x32-10, bit for bit as in reference/random.py.
INLINE void random_bits(const unsigned *key, unsigned *out, RandomBitsArgs args) {
    EACH(block, (args.count + 3) / 4) {
        unsigned w[4] = {(unsigned)block, (unsigned)(block >> 32), 0, 0}, k0 = key[0], k1 = key[1];
        for (int turn = 0; turn < 10; turn++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
            const u64 first = (u64)w[0] * 0xD2511F53u, second = (u64)w[2] * 0xCD9E8D57u;
            w[0] = (unsigned)(second >> 32) ^ w[1] ^ k0, w[1] = (unsigned)second;
            w[2] = (unsigned)(first >> 32) ^ w[3] ^ k1, w[3] = (unsigned)first;
        }
        for (int i = 0; i < 4; i++)
            if (4 * block + i < args.count) out[4 * block + i] = w[i];
    }
}
