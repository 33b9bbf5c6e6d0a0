#include "depthwise_strips.h"

STRIPS_KERNEL(depthwise_3_1, 3, 1)
