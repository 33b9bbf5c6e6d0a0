#include "depthwise_strips.h"

STRIPS_KERNEL(depthwise_5_1, 5, 1)
