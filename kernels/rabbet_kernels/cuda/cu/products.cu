// The product of contiguous integer matrices, which cuBLAS does not offer.

template <class T> INLINE void integer_matmul(const T *a, const T *b, T *c, IntegerMatmulArgs p) {
    EACH(i, p.batch * p.rows * p.columns) {
        const T *row = a + i / p.columns * p.depth;
        const T *column = b + i / p.columns / p.rows * p.depth * p.columns + i % p.columns;
        u64 total = 0;  // Unsigned arithmetic wraps, as NumPy's does.
        for (i64 k = 0; k < p.depth; k++) total += (u64)row[k] * (u64)column[k * p.columns];
        c[i] = (T)total;
    }
}
