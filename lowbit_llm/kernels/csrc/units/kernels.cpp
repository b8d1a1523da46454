// Every kernel but the tiles of the multiplies and of attention.
#include <chrono>

#include "../link.h"
#include "../read_ahead.h"
#include "../scratch.h"
#include "../target.h"
#include "../team.h"
#include "unit.h"

#ifndef LOWBIT_PACKED_KEYS
#define LOWBIT_PACKED_KEYS "../generic/packed_keys.h"
#endif

namespace {

#include "../generic/multiply.h"
#include "../generic/adapters.h"
#include "../generic/levels.h"
#include "../generic/feedback.h"
#include "../generic/quantize.h"
#include "../generic/decode.h"
#include "../generic/buffers.h"
#include "../generic/functions.h"
#include "../generic/rowwise.h"
#include "../generic/gated_projection.h"
#include "../generic/projections.h"
#include "../generic/packed_pages.h"
#include "../generic/kv_pages.h"
#include "../generic/softmax.h"
#include "../generic/dense_keys.h"
#include "../generic/gathered_keys.h"
#include LOWBIT_PACKED_KEYS
#include "../generic/attention.h"
#include "../generic/indexer.h"
#include "../generic/routing.h"
#include "../generic/all_gather.h"
#include "../generic/experts.h"
#include "../generic/convolution.h"
#include "../generic/recurrent.h"
#include "../generic/program.h"
#include "../generic/machine_limits.h"

constexpr Target kKernels{quantize,     decode_rows, decode_transposed, linear,      float_linear,
                          append,       attend,      run_experts,       run_program, read_memory,
                          multiply_peak};

}  // namespace
LOWBIT_END_TARGET

static const TargetRegistration kRegistration(LOWBIT_STRING(LOWBIT_ISA), kKernels);
