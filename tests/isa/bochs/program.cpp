// Runs without an operating system. It prints the variants that the CPU is offered and, with AMX, the trial's result.
#include <cstddef>
#include <initializer_list>
#include <new>
#include <utility>
#include <vector>

#include "cpu_features.h"

bool try_amx();  // trial.cpp, which alone is built for AMX

namespace {

unsigned long states;  // of the registers, which an operating system enables
char* heap = reinterpret_cast<char*>(4 << 20);

void print(const char* text) {
  for (; *text; text++) asm volatile("outb %0, $0xe9" : : "a"(*text));
}

void report(const char* name) { print("\nfound "), print(name), print("\n"); }

}  // namespace

extern "C" [[gnu::section(".start")]] void start() {
  unsigned supported, ebx, ecx, edx;
  __cpuid_count(13, 0, supported, ebx, ecx, edx);
  states = supported & 0x600e7;  // up to AVX-512, and tiles
  asm volatile("xsetbv" : : "a"(states), "c"(0), "d"(0));
  __builtin_cpu_init();

  for (const char* variant : {"avx2", "avx512_bw", "avx512", "avx512_bf16", "amx"}) {
    if (headrace::cpu_runs(variant)) report(variant);
  }
  if (headrace::cpu_runs("amx") && try_amx()) report("agreement");
  report("end");
  __builtin_trap();
}

// The little that the trial needs of Linux and of the C and C++ libraries.

extern "C" long syscall(long number, ...) noexcept {
  __builtin_va_list arguments;
  __builtin_va_start(arguments, number);
  if (__builtin_va_arg(arguments, long) != headrace::kGetSupportedStates) __builtin_trap();
  *__builtin_va_arg(arguments, unsigned long*) = states;
  __builtin_va_end(arguments);
  return 0;
}

extern "C" void* memmove(void* to, const void* from, size_t size) {
  for (size_t i = 0; i < size; i++) {
    const size_t at = to < from ? i : size - 1 - i;
    static_cast<volatile char*>(to)[at] = static_cast<const char*>(from)[at];
  }
  return to;
}

extern "C" void* memcpy(void* to, const void* from, size_t size) { return memmove(to, from, size); }

extern "C" void* memset(void* to, int byte, size_t size) {
  for (size_t i = 0; i < size; i++) static_cast<volatile char*>(to)[i] = byte;
  return to;
}

extern "C" int memcmp(const void* a, const void* b, size_t size) {
  for (size_t i = 0; i < size; i++) {
    if (const int difference = static_cast<const unsigned char*>(a)[i] - static_cast<const unsigned char*>(b)[i]) return difference;
  }
  return 0;
}

extern "C" size_t strlen(const char* text) { return *text ? 1 + strlen(text + 1) : 0; }

void* operator new(size_t size) { return std::exchange(heap, heap + (size + 63) / 64 * 64); }
void* operator new(size_t size, std::align_val_t) { return operator new(size); }
void operator delete(void*, size_t) noexcept {}
void operator delete(void*, size_t, std::align_val_t) noexcept {}
void std::__throw_length_error(const char*) { __builtin_trap(); }
