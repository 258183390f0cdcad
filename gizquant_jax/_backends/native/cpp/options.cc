#include "options.h"

#include <charconv>
#include <string>

#include "matrices.h"

namespace gizquant {

Options::Options(std::string_view text) : text_(text) {
  for (size_t start = 0, count = 0; start < text.size(); ++count) {
    const std::string_view option = text.substr(start, text.find(' ', start) - start);
    const size_t name_length = option.find('=');
    require(name_length > 0 && name_length < option.size(), "an option is not `name=value`");
    require(count < kSlots - 1 && option.size() <= UINT8_MAX, "a call's options are too long");
    slots_[slot_of(option.substr(0, name_length))] = {
        static_cast<uint16_t>(start), static_cast<uint8_t>(name_length),
        static_cast<uint8_t>(option.size() - name_length - 1)};
    start += option.size() + 1;
  }
}

size_t Options::slot_of(std::string_view name) const {
  for (size_t index = 31 * name.size() + 7 * name.front() + name.back();; ++index) {
    const Slot& slot = slots_[index % kSlots];
    if (!slot.name_length || text_.substr(slot.start, slot.name_length) == name) {
      return index % kSlots;
    }
  }
}

std::string_view Options::text(std::string_view name) const {
  const Slot& slot = slots_[slot_of(name)];
  if (!slot.name_length) throw std::invalid_argument(std::string(name) + " is missing");
  return text_.substr(slot.start + slot.name_length + 1, slot.value_length);
}

int64_t Options::number(std::string_view name) const {
  const std::string_view digits = text(name);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error == std::errc{} && end == digits.data() + digits.size()) return value;
  throw std::invalid_argument(std::string(name) + " is no whole number");
}

}  // namespace gizquant
