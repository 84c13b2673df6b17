// Which variants this CPU and its operating system can run.
#pragma once

#include <string_view>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace headrace {

#if defined(__x86_64__) && defined(__linux__)

// From Linux 5.16's asm/prctl.h, which older systems lack.
constexpr long kGetSupportedStates = 0x1021, kRequestState = 0x1023, kTileState = 18;

inline bool cpu_has_amx() {
  constexpr unsigned kTilesAndInt8 = 3u << 24;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & kTilesAndInt8) != kTilesAndInt8) return false;
  unsigned long states = 0;
  return syscall(SYS_arch_prctl, kGetSupportedStates, &states) == 0 && (states >> kTileState & 1);
}

// For all threads of the process. Without it, the first use of a tile ends the process.
inline bool request_amx() { return syscall(SYS_arch_prctl, kRequestState, kTileState) == 0; }

#else

inline bool cpu_has_amx() { return false; }
inline bool request_amx() { return false; }

#endif

// `variant` is one of VARIANTS in native.py.
inline bool cpu_runs(std::string_view variant) {
#if defined(__x86_64__)
  if (variant == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // all such have F16C
  if (variant == "avx512_bw") {
    return cpu_runs("avx2") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }
  if (variant == "avx512") return cpu_runs("avx512_bw") && __builtin_cpu_supports("avx512vnni");
  if (variant == "avx512_bf16") return cpu_runs("avx512") && __builtin_cpu_supports("avx512bf16");
  if (variant == "amx") return cpu_runs("avx512_bf16") && cpu_has_amx();
#elif defined(__aarch64__) && defined(__linux__)
  if (variant == "arm_dotprod") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return variant == "portable";
}

}  // namespace headrace
