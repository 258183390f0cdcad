// What the library exports: the function that XLA calls, and what Python needs to load it.

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <numeric>
#include <string_view>

#include "call.h"
#include "kernels.h"
#include "xla/ffi/api/ffi.h"

#define GIZQUANT_EXPORT extern "C" __attribute__((visibility("default")))

namespace gizquant {
namespace {

namespace ffi = xla::ffi;

std::atomic<int64_t> thread_limit{INT64_MAX};

// XLA's name for each `DType`, in their order.
constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::BF16, ffi::F16, ffi::F8E4M3FN, ffi::S8,
                                    ffi::U8,  ffi::U16,  ffi::U32, ffi::S32};

Matrices matrices(const ffi::AnyBuffer& buffer) {
  const auto* type = std::find(std::begin(kTypes), std::end(kTypes), buffer.element_type());
  require(type != std::end(kTypes), "an array has a dtype that the kernels do not read");
  auto shape = buffer.dimensions();
  require(shape.size() >= 3, "each operand and result must have three axes or more");
  const auto* height = shape.end() - 2;
  const int64_t count = std::accumulate(shape.begin(), height, int64_t{1}, std::multiplies<>());
  return {buffer.untyped_data(), static_cast<DType>(type - kTypes), count, height[0], height[1]};
}

// XLA's operands and results have only positions. So each comes with an option of its name, whose
// value is its position among the operands and then the results. A list starts there.
class XlaCall : public Call {
 public:
  XlaCall(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view options)
      : Call(options), operands_(operands), results_(results) {}

  Matrices find_array(std::string_view name, int64_t index) const override {
    if (!contains(name)) return {};
    const size_t position = number(name) + index, operands = operands_.size();
    if (position < operands) return matrices(value_of(operands_.get<ffi::AnyBuffer>(position)));
    return matrices(*value_of(results_.get<ffi::AnyBuffer>(position - operands)));
  }

 private:
  template <class T>
  static T value_of(ffi::ErrorOr<T> found) {
    if (!found.has_value()) throw std::invalid_argument(found.error().message());
    return *found;
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
};

ffi::Error handle(ffi::ThreadPool xla_pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view options) {
  try {
    const int64_t threads = std::clamp<int64_t>(xla_pool.num_threads(), 1, thread_limit);
    answer(threads, XlaCall(operands, results, options));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("gizquant: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("gizquant: ") + error.what());
  }
}

XLA_FFI_DEFINE_HANDLER(
    bound_handle, handle,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<std::string_view>(
        "options"));

}  // namespace

GIZQUANT_EXPORT XLA_FFI_Error* gizquant_call(XLA_FFI_CallFrame* frame) {
  return bound_handle(frame);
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
