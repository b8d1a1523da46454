// What this CPU can run, as it and the operating system report it.
#pragma once

#include <vector>

struct CpuProbe {
  std::vector<const char*> isas;  // names of folders in isa/, fastest first
  const char* refused = nullptr;
};

CpuProbe probe_cpu();
