#include "depthwise_strips.h"

STRIPS_KERNEL(depthwise_3_2, 3, 2)
