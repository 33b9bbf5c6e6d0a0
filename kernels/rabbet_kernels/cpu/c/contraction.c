/* A product whose operands are all of T. Only float32 is worth the code that skips zeros. */
#include "zeros.h"

KERNEL(contract, ContractArgs) {
    ContractTask t = start_contracting(args, operands, task, scratch);
    if (T_IS_FLOAT) t.shortcut = skip_zeros;
    return contract_depths(&t, operands + C);
}
