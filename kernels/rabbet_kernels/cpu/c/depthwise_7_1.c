#include "depthwise_strips.h"

STRIPS_KERNEL(depthwise_7_1, 7, 1)
