// What this CPU can run, as it and the operating system report it.
#pragma once

#include <vector>

#include "target.h"

struct NamedTarget {
  const char* name;
  const Target* kernels;
};

struct CpuProbe {
  std::vector<NamedTarget> targets;  // fastest first
  const char* refused = nullptr;
};

CpuProbe probe_cpu();
