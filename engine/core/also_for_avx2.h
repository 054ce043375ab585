#pragma once

// Compiles a function of plain loops a second time, for CPUs with AVX2. There is no fused
// multiply-add in either, so both give the same bits. It does not reach what is not inlined.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define QP_ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define QP_ALSO_FOR_AVX2
#endif
