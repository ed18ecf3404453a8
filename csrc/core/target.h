// Annotations for code that is compiled for more than one processor.
#pragma once

// FUSEDOPT_INLINE code runs inside kernels. FUSEDOPT_ANYWHERE code also runs on a GPU's host.
// Both always inline, so that the linker can never hand an AVX-512 copy to baseline code.
#ifdef __CUDACC__
#define FUSEDOPT_INLINE __device__ __forceinline__
#define FUSEDOPT_ANYWHERE __host__ __device__ __forceinline__
#define FUSEDOPT_OUT_OF_LINE __device__ __noinline__
#define FUSEDOPT_LAMBDA
#define FUSEDOPT_UNROLL _Pragma("unroll")
#define FUSEDOPT_NO_UNROLL _Pragma("unroll 1")
#else
#define FUSEDOPT_INLINE inline __attribute__((always_inline))
#define FUSEDOPT_ANYWHERE FUSEDOPT_INLINE
#define FUSEDOPT_OUT_OF_LINE __attribute__((noinline))
#define FUSEDOPT_LAMBDA __attribute__((always_inline))
#define FUSEDOPT_UNROLL _Pragma("GCC unroll 16")
#define FUSEDOPT_NO_UNROLL
#endif

// Code that depends on Pack lives in an inline namespace per target, for the same reason.
#if defined(__CUDACC__)
#define FUSEDOPT_TARGET on_gpu
#elif !defined(FUSEDOPT_TARGET)
#define FUSEDOPT_TARGET on_baseline
#endif
