// A call of the library, whose arguments all have names, and the handlers that answer it.
#pragma once

#include <cstdint>
#include <string_view>

#include "matrices.h"
#include "options.h"

namespace gizquant {

class Call : public Options {
 public:
  using Options::Options;

  // An operand or a result, or one of a list of them. It is empty if the caller left it out.
  Matrices array(std::string_view name, int64_t index = 0) const;

  // An option that spells a member of `Enum`. `spellings` are in the order of its members.
  template <class Enum>
  Enum choice(std::string_view name, std::initializer_list<std::string_view> spellings) const {
    return static_cast<Enum>(index_among(name, spellings));
  }

 private:
  virtual Matrices find_array(std::string_view name, int64_t index) const = 0;
  int index_among(std::string_view name, std::initializer_list<std::string_view> spellings) const;
};

struct Kernels;

// Each handler's file lists its arguments. It throws `std::invalid_argument` if they do not fit.
using Handler = void(const Kernels&, int64_t threads, const Call&);
Handler linear, dense_linear, encode, viterbi, trellis_linear, append_to_cache, attention;

// Runs the handler and the instruction set that the call names.
void answer(int64_t threads, const Call& call);

}  // namespace gizquant
