/* A product whose operands are all of T. Only float32 is worth the code that skips zeros. */
#include "zeros.h"

INLINE StoredA stored_a(const ContractTask *t) { return (StoredA){t->operands[A] + t->start[A] * sizeof(T)}; }
INLINE Vector vector_of_a(StoredA a, i64 offset) { return *(const Vector *)((const T *)a.first + offset); }
INLINE T element_of_a(StoredA a, i64 offset) { return ((const T *)a.first)[offset]; }

KERNEL(contract, ContractArgs) {
    ContractTask t = start_contracting(args, operands, sizeof(T), task, scratch);
    if (T_IS_FLOAT) t.shortcut = skip_zeros;
    return contract_depths(&t, t.operands + C);
}
