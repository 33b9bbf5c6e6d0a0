#include "depthwise_strips.h"

STRIPS_KERNEL(depthwise_5_2, 5, 2)
