/* Operands that are stored as T or, if a kernel is compiled for a HALF, in 16 bits. T is then float. */
#pragma once
#include "typed.h"

#ifdef HALF
#include "vectors.h"

typedef unsigned short Stored;
INLINE Vector load_stored(const Stored *p) { return JOIN(load_, HALF)(p); }
INLINE void store_stored(Stored *p, Vector x) { JOIN(store_, HALF)(p, x); }
#else
typedef T Stored;
INLINE Vector load_stored(const Stored *p) { return *(const Vector *)p; }
INLINE void store_stored(Stored *p, Vector x) { *(Vector *)p = x; }
#endif
