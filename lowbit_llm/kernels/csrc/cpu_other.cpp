// Arm, and CPUs that only the portable kernels serve.
#if !defined(__x86_64__)
#include "cpu.h"

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
static bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
// Apple's cores issue smmla at half the rate of sdot, which cancels its gain.
constexpr bool kPrefersI8mm = false;
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_dotprod() { return getauxval(AT_HWCAP) >> 20 & 1; }
static bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }
constexpr bool kPrefersI8mm = true;
#elif defined(__aarch64__) && defined(_WIN32)
#define NOMINMAX
#include <windows.h>

static bool has_dotprod() { return IsProcessorFeaturePresent(43); }
static bool has_i8mm() { return IsProcessorFeaturePresent(66); }
constexpr bool kPrefersI8mm = true;
#elif defined(__aarch64__)
static bool has_dotprod() { return false; }
static bool has_i8mm() { return false; }
constexpr bool kPrefersI8mm = false;
#endif

extern const bool kTunedForAmd = false;

CpuProbe probe_cpu() {
  CpuProbe probe;
  auto& isas = probe.isas;
#if defined(__aarch64__)
  if (has_dotprod()) isas.push_back("neon_dotprod");
  if (has_dotprod() && has_i8mm())
    isas.insert(kPrefersI8mm ? isas.begin() : isas.end(), "neon_i8mm");
  isas.push_back("neon");
#endif
  isas.push_back("portable");
  return probe;
}
#endif
