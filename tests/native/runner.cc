// Runs the native kernels without XLA, so that an emulator or a sanitizer can watch them.
//
// With no argument it lists this CPU's instruction sets. Given one of them, it answers the calls on
// its standard input. `runner.py` writes those and reads the answers.

#include <array>
#include <iostream>
#include <list>
#include <thread>
#include <vector>

#include "call.h"
#include "trellis.h"

namespace gizquant {
namespace {

int64_t read_number() {
  int64_t number = 0;
  std::cin.read(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

int64_t bytes_in(const Matrices& array) {
  return array.count * array.height * array.width * size_of(array.dtype);
}

// Each array gets memory of exactly its size, so that a sanitizer sees any access beyond it.
std::vector<Matrices> read_shapes(std::list<std::vector<char>>& memory) {
  std::vector<Matrices> arrays(read_number());
  for (Matrices& array : arrays) {
    array = {nullptr, static_cast<DType>(read_number()), read_number(), read_number(),
             read_number()};
    // These bytes are NaN, which shows in any result that is left unwritten.
    array.data = memory.emplace_back(bytes_in(array), '\xFF').data();
  }
  return arrays;
}

void answer_call(const Kernels& kernels) {
  const std::array handlers{call_linear, call_encode, call_viterbi, call_trellis_linear};
  const auto handler = handlers.at(read_number());
  std::list<std::vector<char>> memory;
  Call call{read_shapes(memory), read_shapes(memory), std::vector<int64_t>(read_number())};
  for (int64_t& option : call.options) option = read_number();
  for (Matrices& operand : call.operands) std::cin.read(operand.matrix(0), bytes_in(operand));

  std::vector<std::thread> threads;
  handler(kernels, {3, [&](std::function<void()> task) { threads.emplace_back(task); }}, call);
  for (std::thread& thread : threads) thread.join();
  for (Matrices& result : call.results) std::cout.write(result.matrix(0), bytes_in(result));
}

}  // namespace
}  // namespace gizquant

int main(int count, char** arguments) {
  if (count == 1) {
    for (const auto& kernels : gizquant::available_kernels()) std::cout << kernels.name << '\n';
    return 0;
  }
  while (std::cin.peek() != EOF) gizquant::answer_call(gizquant::kernels_named(arguments[1]));
}
