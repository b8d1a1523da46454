// A program by which the build learns the instruction sets that its own machine runs.
#include <cstdio>

#include "cpu.h"

int main() {
  for (const char* isa : probe_cpu().isas) std::puts(isa);
}
