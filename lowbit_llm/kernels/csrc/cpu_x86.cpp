#if defined(__x86_64__)
#include <cpuid.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "cpu.h"

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

struct Features {
  bool avx2, avx_vnni, avx512_alone, avx512_vnni, amx;
};

#if defined(LOWBIT_EMULATE_X86)
Features features() { return {true, true, true, true, true}; }
bool may_use_tiles() { return std::getenv("LOWBIT_EMULATE_REFUSAL") == nullptr; }
bool is_amd() { return true; }
#else
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Leaf(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_bits(unsigned word, std::initializer_list<int> bits) {
  return std::all_of(bits.begin(), bits.end(), [&](int bit) { return word >> bit & 1; });
}

bool is_amd() { return Leaf(0, 0).ebx == signature_AMD_ebx; }

Features features() {
  const Leaf basic(1, 0), extended(7, 0), further(7, 1);
  if (!has_bits(basic.ecx, {/* FMA */ 12, /* OSXSAVE */ 27, /* AVX */ 28, /* F16C */ 29}))
    return {};
  // The registers that the operating system saves.
  unsigned saved, high;
  asm("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  Features found{};
  found.avx2 = has_bits(saved, {1, 2}) && has_bits(extended.ebx, {5});
  found.avx_vnni = found.avx2 && extended.eax >= 1 && has_bits(further.eax, {4});
  const bool avx512 = found.avx2 && has_bits(saved, {5, 6, 7}) &&
                      has_bits(extended.ebx, {/* F */ 16, /* DQ */ 17, /* BW */ 30, /* VL */ 31});
  found.avx512_vnni = avx512 && has_bits(extended.ecx, {/* VNNI */ 11});
  // A CPU with VNNI has no use for those kernels, and is spared building them.
  found.avx512_alone = avx512 && !found.avx512_vnni;
  found.amx = found.avx512_vnni && has_bits(saved, {17, 18}) &&
              has_bits(extended.ecx, {/* VBMI */ 1}) &&
              has_bits(extended.edx, {/* TILE */ 24, /* INT8 */ 25});
  return found;
}

// Linux kills a process that touches the tiles without having asked.
bool may_use_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}
#endif

}  // namespace

// No CPU reports its pipes or its prefetchers, so its maker stands in for them. The variable lets
// tests and benchmarks run either tuning on any CPU.
extern const bool kTunedForAmd = [] {
  const char* forced = std::getenv("LOWBIT_TUNE_FOR_AMD");
  return forced ? std::strcmp(forced, "0") != 0 : is_amd();
}();

CpuProbe probe_cpu() {
  const Features has = features();
  CpuProbe probe;
  if (has.amx && may_use_tiles()) {
    probe.isas.push_back("amx");
  } else if (has.amx) {
    probe.refused = "amx";
  }
  if (has.avx512_vnni) probe.isas.push_back("avx512_vnni");
  if (has.avx512_alone) probe.isas.push_back("avx512");
  if (has.avx_vnni) probe.isas.push_back("avx_vnni");
  if (has.avx2) probe.isas.push_back("avx2");
  probe.isas.push_back("portable");
  return probe;
}
#endif
