// What this machine can do at most, on all its cores. Usage: ceilings THREADS. Prints one JSON object.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512BW__)
#include <immintrin.h>
enum { VECTOR_BYTES = 64, NUM_SUMS = 24 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { VECTOR_BYTES = 32, NUM_SUMS = 12 };
#else
enum { VECTOR_BYTES = 16, NUM_SUMS = 12 };
#endif

enum { LANES = VECTOR_BYTES / 4, ITERATIONS = 1 << 24, REPEATS = 7, NUM_STREAMS = 4, HUGE_PAGE = 2 << 20 };
enum { LINE = 64, PREFETCH = 1024, STAGGER = 269 * LINE };
static const size_t BUFFER_BYTES = (size_t)2 << 30;  // far beyond any cache

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Ints __attribute__((vector_size(VECTOR_BYTES)));

// Makes the compiler forget what a register holds, so that it can neither hoist nor drop the work.
#if defined(__aarch64__)
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#endif

// Adds two products of 16-bit numbers to each 32-bit lane.
#if defined(__AVX512BF16__)
#define DOT_NAME "vdpbf16ps"
static inline Floats dot(Floats sum, Floats a) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)a); }
#elif defined(__AVX512VNNI__)
#define DOT_NAME "vpdpwssd"
static inline Floats dot(Floats sum, Floats a) {
  return (Floats)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)a);
}
#elif defined(__AVX512BW__)
#define DOT_NAME "vpmaddwd"
static inline Floats dot(Floats sum, Floats a) {
  return (Floats)((Ints)sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)a));
}
#elif defined(__AVX2__)
#define DOT_NAME "vpmaddwd"
static inline Floats dot(Floats sum, Floats a) {
  return (Floats)((Ints)sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)a));
}
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#define DOT_NAME "bfdot"
static inline Floats dot(Floats sum, Floats a) { return vbfdotq_f32(sum, (bfloat16x8_t)a, (bfloat16x8_t)a); }
#endif

static inline Floats multiply_add(Floats sum, Floats a) { return sum + a * a; }

static int num_threads;
static char *buffer;
static size_t share_bytes;

static size_t stream_bytes(void) { return share_bytes / NUM_STREAMS - STAGGER; }

// One core reads fastest from a few streams at once, which are not a power of two apart, with prefetching.
static void *read_share(void *thread) {
  const Ints *share = (const Ints *)(buffer + (size_t)thread * share_bytes);
  const size_t length = stream_bytes() / sizeof(Ints);
  Ints sum = {0};
  for (size_t line = 0; line < length; line += LINE / sizeof(Ints))
    for (int stream = 0; stream < NUM_STREAMS; stream++) {
      const Ints *from = share + stream * length + line;
      __builtin_prefetch(from + PREFETCH / sizeof(Ints));
      for (size_t i = 0; i < LINE / sizeof(Ints); i++) sum ^= from[i];
    }
  OPAQUE(sum);
  return NULL;
}

// Enough independent sums to hide the instruction's latency, and few enough to stay in registers.
static inline __attribute__((always_inline)) void accumulate(Floats (*operation)(Floats, Floats)) {
  Floats sums[NUM_SUMS] = {0}, a = (Floats){0} + 0.5f;
  for (int i = 0; i < ITERATIONS; i++) {
#pragma GCC unroll 24
    for (int j = 0; j < NUM_SUMS; j++) {
      OPAQUE(a);
      Floats sum = operation(sums[j], a);
      OPAQUE(sum);
      sums[j] = sum;
    }
  }
}

static void *run_multiply_add(void *thread) { return accumulate(multiply_add), thread; }
#ifdef DOT_NAME
static void *run_dot(void *thread) { return accumulate(dot), thread; }
#endif

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// Billions of units a second, in the best of a few runs.
static double best_rate(void *(*work)(void *), double units_per_thread) {
  double best = 0;
  for (int repeat = 0; repeat < REPEATS; repeat++) {
    pthread_t threads[num_threads];
    const double start = now();
    for (size_t i = 0; i < (size_t)num_threads; i++)
      if (pthread_create(&threads[i], NULL, work, (void *)i)) exit(1);
    for (int i = 0; i < num_threads; i++) pthread_join(threads[i], NULL);
    const double rate = units_per_thread * num_threads / (now() - start) / 1e9;
    if (rate > best) best = rate;
  }
  return best;
}

int main(int argc, char **argv) {
  if (argc != 2 || (num_threads = atoi(argv[1])) < 1) return 2;
  if (!(buffer = aligned_alloc(HUGE_PAGE, BUFFER_BYTES))) return 1;
#ifdef MADV_HUGEPAGE
  madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);
#endif
  memset(buffer, 1, BUFFER_BYTES);
  share_bytes = BUFFER_BYTES / num_threads / HUGE_PAGE * HUGE_PAGE;

  const double lanes = (double)ITERATIONS * NUM_SUMS * LANES;
  printf("{\"read_gb_s\": %.1f", best_rate(read_share, NUM_STREAMS * stream_bytes()));
  printf(", \"fma_gflop_s\": %.1f", best_rate(run_multiply_add, 2 * lanes));
#ifdef DOT_NAME
  printf(", \"dot_instruction\": \"%s\", \"dot_gop_s\": %.1f", DOT_NAME, best_rate(run_dot, 4 * lanes));
#endif
  puts("}");
}
