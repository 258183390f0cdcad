// Runs the native kernels without XLA, so that an emulator or a sanitizer can watch them.
//
// With no argument it lists this CPU's instruction sets. Given `answer`, it answers the calls on
// its standard input. `runner.py` writes those and reads the answers.

#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "call.h"
#include "kernels.h"

namespace gizquant {
namespace {

template <class T>
T read() {
  T value{};
  std::cin >> value;
  return value;
}

class ReadCall : public Call {
 public:
  explicit ReadCall(std::string_view options) : Call(options) {
    for (int count = read<int>(); count > 0; --count) {
      Matrices& array = arrays_[read<std::string>()].emplace_back();
      array.dtype = static_cast<DType>(read<int>());
      std::cin >> array.count >> array.height >> array.width;
      const bool is_operand = read<bool>(), is_result = read<bool>();
      std::cin.ignore();
      // Each array gets memory of exactly its size, so that a sanitizer sees any access beyond it.
      // These bytes are NaN, which shows in any result that is left unwritten.
      const int64_t size = array.count * array.height * array.width * size_of(array.dtype);
      array.data = (is_result ? results_ : operands_).emplace_back(size, '\xFF').data();
      if (is_operand) std::cin.read(array.matrix(0), size);
    }
  }

  Matrices find_array(std::string_view name, int64_t index) const override {
    const auto found = arrays_.find(std::string(name));
    return found == arrays_.end() ? Matrices{} : found->second.at(index);
  }

  void write_results() const {
    for (const auto& bytes : results_) std::cout.write(bytes.data(), bytes.size());
  }

 private:
  std::map<std::string, std::vector<Matrices>> arrays_;
  std::vector<std::vector<char>> operands_, results_;
};

void answer_call() {
  std::string options;
  std::getline(std::cin, options);
  const ReadCall call(options);
  answer(3, call);
  call.write_results();
}

}  // namespace
}  // namespace gizquant

int main(int count, char**) {
  if (count == 1) {
    for (const auto& kernels : gizquant::available_kernels()) std::cout << kernels.name << '\n';
    return 0;
  }
  while (std::cin.peek() != EOF) gizquant::answer_call();
}
