// A call of the library, whose arguments all have names, and the handlers that answer it.
#pragma once

#include <cstdint>
#include <string_view>

#include "matrices.h"

namespace gizquant {

class Call {
 public:
  // An operand or a result. It is empty if the caller left it out.
  Matrices array(std::string_view name) const;
  // These throw if the caller left the option out.
  virtual int64_t number(std::string_view name) const = 0;
  virtual std::string_view text(std::string_view name) const = 0;

  // An option that spells a member of `Enum`. `spellings` are in the order of its members.
  template <class Enum>
  Enum choice(std::string_view name, std::initializer_list<std::string_view> spellings) const {
    return static_cast<Enum>(index_among(name, spellings));
  }

 private:
  virtual Matrices find_array(std::string_view name) const = 0;
  int index_among(std::string_view name, std::initializer_list<std::string_view> spellings) const;
};

struct Kernels;
struct ThreadPool;

// Each handler's file lists its arguments. It throws `std::invalid_argument` if they do not fit.
using Handler = void(const Kernels&, const ThreadPool&, const Call&);
Handler linear, encode, viterbi, trellis_linear;

// Runs the handler and the instruction set that the call names.
void answer(const ThreadPool& pool, const Call& call);

}  // namespace gizquant
