// The macros that let one source compile as CUDA, as HIP and as plain C++.
#pragma once

#if defined(__HIP__) && !defined(TILEGEMM_HIP)
#define TILEGEMM_HIP 1
#endif

#if defined(__HIP__)
#define TILEGEMM_INLINE inline __attribute__((always_inline))
#define TILEGEMM_DEVICE __attribute__((device)) TILEGEMM_INLINE
#define TILEGEMM_HOST_DEVICE __attribute__((host, device)) TILEGEMM_INLINE
#elif defined(__CUDACC__)
#define TILEGEMM_DEVICE __device__ __forceinline__
#define TILEGEMM_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TILEGEMM_DEVICE inline
#define TILEGEMM_HOST_DEVICE inline
#endif

// After a lambda's parameters. One that stayed a function would force what it captures into memory.
#define TILEGEMM_INLINE_LAMBDA __attribute__((always_inline))

// Set while the compiler is producing code for a real GPU of that vendor.
#if defined(__HIP_DEVICE_COMPILE__)
#define TILEGEMM_AMD_CODE 1
#elif defined(__CUDACC__) && defined(__CUDA_ARCH__)
#define TILEGEMM_NVIDIA_CODE 1
#endif

#if defined(TILEGEMM_AMD_CODE) || defined(TILEGEMM_NVIDIA_CODE)
#define TILEGEMM_UNROLL _Pragma("unroll")
#define TILEGEMM_NO_UNROLL _Pragma("unroll 1")
#else
#define TILEGEMM_UNROLL
#define TILEGEMM_NO_UNROLL
#endif
