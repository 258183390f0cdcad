// What the library exports: XLA's handlers, and what Python needs when it loads them.

#include <algorithm>
#include <atomic>
#include <exception>
#include <string_view>

#include "call.h"
#include "kernels.h"
#include "trellis.h"
#include "xla/ffi/api/ffi.h"

#define GIZQUANT_EXPORT extern "C" __attribute__((visibility("default")))

namespace gizquant {
namespace {

namespace ffi = xla::ffi;

std::atomic<int64_t> thread_limit{INT64_MAX};

DType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::F32:
      return DType::kF32;
    case ffi::DataType::BF16:
      return DType::kBF16;
    case ffi::DataType::F16:
      return DType::kF16;
    case ffi::DataType::F8E4M3FN:
      return DType::kE4M3;
    case ffi::DataType::S8:
      return DType::kS8;
    case ffi::DataType::U8:
      return DType::kU8;
    case ffi::DataType::U16:
      return DType::kU16;
    case ffi::DataType::U32:
      return DType::kU32;
    case ffi::DataType::S32:
      return DType::kS32;
    default:
      throw std::invalid_argument("an operand has a dtype that the kernels do not read");
  }
}

Matrices matrices(const ffi::AnyBuffer& buffer) {
  auto shape = buffer.dimensions();
  require(shape.size() == 3, "each operand and result must have three axes");
  return {buffer.untyped_data(), dtype_of(buffer.element_type()), shape[0], shape[1], shape[2]};
}

Call read_call(ffi::RemainingArgs operands, ffi::RemainingRets results,
               ffi::Span<const int64_t> options) {
  Call call{{}, {}, {options.begin(), options.end()}};
  for (size_t index = 0; index < operands.size(); ++index) {
    auto buffer = operands.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), "an operand is not an array");
    call.operands.push_back(matrices(*buffer));
  }
  for (size_t index = 0; index < results.size(); ++index) {
    auto buffer = results.get<ffi::AnyBuffer>(index);
    require(buffer.has_value(), "a result is not an array");
    call.results.push_back(matrices(**buffer));
  }
  return call;
}

template <void (*kFunction)(const Kernels&, const ThreadPool&, const Call&)>
ffi::Error handle(ffi::ThreadPool xla_pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view instruction_set, ffi::Span<const int64_t> options) {
  try {
    ThreadPool pool{std::clamp<int64_t>(xla_pool.num_threads(), 1, thread_limit),
                    [&](std::function<void()> task) { xla_pool.Schedule(std::move(task)); }};
    kFunction(kernels_named(instruction_set), pool, read_call(operands, results, options));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("gizquant: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("gizquant: ") + error.what());
  }
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("instruction_set")
      .Attr<ffi::Span<const int64_t>>("options");
}

XLA_FFI_DEFINE_HANDLER(linear_handler, handle<call_linear>, binding());
XLA_FFI_DEFINE_HANDLER(encode_handler, handle<call_encode>, binding());
XLA_FFI_DEFINE_HANDLER(viterbi_handler, handle<call_viterbi>, binding());
XLA_FFI_DEFINE_HANDLER(trellis_linear_handler, handle<call_trellis_linear>, binding());

}  // namespace

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_linear(XLA_FFI_CallFrame* frame) {
  return linear_handler(frame);
}

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_encode(XLA_FFI_CallFrame* frame) {
  return encode_handler(frame);
}

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_viterbi(XLA_FFI_CallFrame* frame) {
  return viterbi_handler(frame);
}

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_trellis_linear(XLA_FFI_CallFrame* frame) {
  return trellis_linear_handler(frame);
}

// The instruction sets that this CPU runs, slowest first, and then null.
GIZQUANT_EXPORT const char* gizquant_instruction_set(size_t index) {
  return index < available_kernels().size() ? available_kernels()[index].name : nullptr;
}

// No call then uses more threads than this, however many XLA's pool has.
GIZQUANT_EXPORT void gizquant_limit_threads(int64_t threads) {
  thread_limit = std::max<int64_t>(threads, 1);
}

// Tells which sources this was built from.
GIZQUANT_EXPORT uint64_t gizquant_source_digest() { return GIZQUANT_SOURCE_DIGEST; }

}  // namespace gizquant
