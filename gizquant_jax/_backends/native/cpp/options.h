// A call's options, which arrive as one text such as "handler=linear bits=4".
//
// A product has about forty. As separate attributes they would lie all over memory, and the weights
// that stream through the caches would evict each one between two tokens.
#pragma once

#include <cstdint>
#include <string_view>

namespace gizquant {

class Options {
 public:
  // The text must outlive this.
  explicit Options(std::string_view text);

  bool contains(std::string_view name) const { return slots_[slot_of(name)].name_length; }
  // These throw if there is no such option.
  std::string_view text(std::string_view name) const;
  int64_t number(std::string_view name) const;

 private:
  // An entry of a hash table. The value follows the name and its "=".
  struct Slot {
    uint16_t start;
    uint8_t name_length, value_length;
  };
  static constexpr size_t kSlots = 128;

  // The slot that has this name, or else the empty one where it belongs.
  size_t slot_of(std::string_view name) const;

  std::string_view text_;
  Slot slots_[kSlots] = {};
};

}  // namespace gizquant
