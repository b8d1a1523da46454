// Routes each call to the kernels of the chosen instruction set.
#include <cstring>
#include <new>
#include <type_traits>

#include "cpu.h"
#include "link.h"
#include "target.h"
#include "team.h"

namespace {

struct NamedTarget {
  const char* name;
  const Target* kernels;
};

const CpuProbe kCpu = probe_cpu();
thread_local OpCost* op_costs = nullptr;

// A function, because other files add to it while they are being initialized.
std::vector<NamedTarget>& built_targets() {
  static std::vector<NamedTarget> targets;
  return targets;
}

const std::vector<NamedTarget>& usable_targets() {
  static const std::vector<NamedTarget> targets = [] {
    std::vector<NamedTarget> found;
    for (const char* isa : kCpu.isas) {
      for (const NamedTarget& target : built_targets()) {
        if (std::strcmp(target.name, isa) == 0) found.push_back(target);
      }
    }
    return found;
  }();
  return targets;
}

template <class Call>
int on_target(int isa, Call call) {
  try {
    const Target& target = *usable_targets()[isa].kernels;
    if constexpr (std::is_void_v<decltype(call(target))>) {
      call(target);
      return kOk;
    } else {
      return call(target);
    }
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

}  // namespace

TargetRegistration::TargetRegistration(const char* isa, const Target& kernels) {
  built_targets().push_back({isa, &kernels});
}

const char* lowbit_isa_name(int isa) {
  return isa < static_cast<int>(usable_targets().size()) ? usable_targets()[isa].name : nullptr;
}

const char* lowbit_cpu_isa_name(int index) {
  return index < static_cast<int>(kCpu.isas.size()) ? kCpu.isas[index] : nullptr;
}

const char* lowbit_refused_isa() { return kCpu.refused; }

int lowbit_quantize(int isa, int threads, const Matrix* matrix, const Rounding* rounding,
                    const float* source, int64_t first_row, int64_t row_count) {
  return on_target(isa, [&](const Target& target) {
    const bool finite = target.quantize(threads, *matrix, *rounding, source, first_row, row_count);
    return finite ? kOk : kNotFinite;
  });
}

int lowbit_decode_rows(int isa, int threads, const Matrix* matrix, const int64_t* rows,
                       int64_t count, float* output) {
  return on_target(isa, [&](const Target& target) {
    target.decode_rows(threads, *matrix, rows, count, output);
  });
}

int lowbit_decode_transposed(int isa, int threads, const Matrix* matrix, float* output) {
  return on_target(
      isa, [&](const Target& target) { target.decode_transposed(threads, *matrix, output); });
}

int lowbit_linear(int isa, int threads, const Matrix* matrix, const float* input, int64_t tokens,
                  float* output) {
  return on_target(
      isa, [&](const Target& target) { target.linear(threads, *matrix, input, tokens, output); });
}

int lowbit_float_linear(int isa, int threads, const float* weight, int64_t rows, int64_t columns,
                        const float* input, int64_t tokens, float* output) {
  return on_target(isa, [&](const Target& target) {
    target.float_linear(threads, weight, rows, columns, input, tokens, output);
  });
}

int lowbit_append(int isa, int threads, const Attention* attention, const Sequence* sequences,
                  int64_t sequence_count, const float* keys, const float* values) {
  return on_target(isa, [&](const Target& target) {
    return target.append(threads, *attention, sequences, sequence_count, keys, values);
  });
}

int lowbit_attend(int isa, int threads, const Attention* attention, const Sequence* sequences,
                  int64_t sequence_count, const float* queries, float* output) {
  return on_target(isa, [&](const Target& target) {
    target.attend(threads, *attention, sequences, sequence_count, queries, output);
  });
}

int lowbit_run_experts(int isa, int threads, const Experts* experts, const float* input,
                       int64_t tokens, const float* routing, float* output) {
  return on_target(isa, [&](const Target& target) {
    target.run_experts(threads, *experts, input, tokens, routing, output);
  });
}

int lowbit_run(int isa, int threads, const Op* ops, int64_t count, const Step* step) {
  return on_target(isa, [&](const Target& target) {
    return target.run_program(threads, ops, count, *step, op_costs);
  });
}

int lowbit_profile(int, int, OpCost* costs) {
  op_costs = costs;
  return kOk;
}

int lowbit_pin_workers(int isa, int threads, const uint8_t* masks, int64_t mask_bytes) {
  return on_target(isa, [&](const Target&) { pin_workers(threads, masks, mask_bytes); });
}

int lowbit_meet(int, int, Link* link, int64_t floats) {
  meet(*link, floats);
  return kOk;
}

int lowbit_read_memory(int isa, int threads, const uint8_t* data, int64_t bytes) {
  return on_target(isa, [&](const Target& target) { target.read_memory(threads, data, bytes); });
}

int lowbit_multiply_peak(int isa, int threads, int64_t steps, int64_t* multiply_adds) {
  return on_target(
      isa, [&](const Target& target) { *multiply_adds = target.multiply_peak(threads, steps); });
}
