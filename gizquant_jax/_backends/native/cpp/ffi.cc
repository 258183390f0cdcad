// What the library exports: XLA's handlers, and what Python needs when it loads them.

#include <algorithm>
#include <atomic>
#include <exception>
#include <string_view>

#include "call.h"
#include "kernels.h"
#include "parallel.h"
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

// XLA's operands and results have only positions. So each comes with an attribute of its name,
// whose value is its position among the operands and then the results.
class XlaCall : public Call {
 public:
  XlaCall(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  Matrices array(std::string_view name) const override {
    if (!attributes_.contains(name)) return {};
    const size_t position = number(name), operands = operands_.size();
    if (position < operands) return matrices(value_of(operands_.get<ffi::AnyBuffer>(position)));
    return matrices(*value_of(results_.get<ffi::AnyBuffer>(position - operands)));
  }

  int64_t number(std::string_view name) const override {
    return value_of(attributes_.get<int64_t>(name));
  }

  std::string_view text(std::string_view name) const override {
    return value_of(attributes_.get<std::string_view>(name));
  }

 private:
  template <class T>
  static T value_of(ffi::ErrorOr<T> found) {
    if (!found.has_value()) throw std::invalid_argument(found.error().message());
    return *found;
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
};

template <Handler* kHandler>
ffi::Error handle(ffi::ThreadPool xla_pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    const XlaCall call(operands, results, attributes);
    ThreadPool pool{std::clamp<int64_t>(xla_pool.num_threads(), 1, thread_limit),
                    [&](std::function<void()> task) { xla_pool.Schedule(std::move(task)); }};
    kHandler(kernels_named(call.text("instruction_set")), pool, call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("gizquant: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("gizquant: ") + error.what());
  }
}

template <Handler* kHandler>
XLA_FFI_Error* answer(XLA_FFI_CallFrame* frame) {
  XLA_FFI_DEFINE_HANDLER(
      bound, handle<kHandler>,
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
  return bound(frame);
}

}  // namespace

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_linear(XLA_FFI_CallFrame* frame) {
  return answer<linear>(frame);
}

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_encode(XLA_FFI_CallFrame* frame) {
  return answer<encode>(frame);
}

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_viterbi(XLA_FFI_CallFrame* frame) {
  return answer<viterbi>(frame);
}

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_trellis_linear(XLA_FFI_CallFrame* frame) {
  return answer<trellis_linear>(frame);
}

// The instruction sets that this CPU runs, slowest first, and then null.
GIZQUANT_EXPORT const char* gizquant_instruction_set(size_t index) {
  return index < available_kernels().size() ? available_kernels()[index].name : nullptr;
}

// No call then uses more threads than this, however many XLA's pool has.
GIZQUANT_EXPORT void gizquant_limit_threads(int64_t threads) {
  thread_limit = std::max<int64_t>(threads, 1);
}

// The `sources.digest()` of the files that this was built from.
GIZQUANT_EXPORT uint64_t gizquant_source_digest() { return GIZQUANT_SOURCE_DIGEST; }

}  // namespace gizquant
