// Pack<T>: kLanes values that are computed on together. It is a SIMD register on the CPU and one
// thread's share of a tile on the GPU. Rules and formats are written once, in terms of it.
//
// Each processor provides, lane by lane:
//   Bits, a Pack<uint32_t> that holds the bits of elements of up to 32 bits, zero-extended
//   Pack(T), pack[lane], pack.set(lane, T)
//   + - * / & | ^ << >>, and == > giving the mask that select(mask, a, b) takes
//   mad(a, b, c), root(a), convert<To>(a), bit_cast<To>(a), from_float16(a), to_float16(a)
//
// Contraction is off in both compilers and mad() is the only fused operation. Every kernel of one
// processor therefore rounds alike, which is what makes master weights track float32 bit for bit.
//
// Each processor also provides Windows. A window says which elements of a row the lanes stand for:
//   index(lane), has(lane)  the element's number, and whether the row is that long
//   low_indices()           the low 32 bits of every lane's number
//   load(array)             lanes past the end read as zero...
//   store(array, raw)       ...and are not written
//   prefetch(array, size)   a hint that an array with elements of that size is about to be read
//
// Loads and stores of unsigned integers deal in Raw, the elements as they travel. widen<T>(raw) and
// narrow<T>(bits) convert. So a kernel can start all of its loads before it waits for the first.
//
// A pass is handed a Span: span[0] to span[kWindows - 1], the windows whose moments are stored
// together. For 8-bit moments that is a block, or a thread's share of one, and it also has:
//   largest(bits)           the maximum over the whole block
//   anywhere(is_so)         true if that is so of this block; it may be true otherwise too
//   leads()                 whether this share is the one that writes the block's header
#pragma once

#ifdef __CUDACC__
#include "cuda/pack.cuh"
#else
#include "cpu/simd/pack.h"
#endif
