// Usage: fuzz_TARGET FOLDER. Without libFuzzer, a target tries each seed in the folder once.

#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

#include "fuzz/fuzz.hpp"

int main(int argc, char** argv) {
  namespace fuzz = gradwire::fuzz;
  try {
    if (argc != 2) throw std::invalid_argument("usage: fuzz_TARGET FOLDER");
    fuzz::require(!std::filesystem::is_empty(argv[1]), "the folder has seeds");
    for (const auto& seed : std::filesystem::directory_iterator(argv[1])) {
      std::cerr << seed.path().string() << '\n';
      std::ifstream file(seed.path(), std::ios::binary);
      const std::vector<std::uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
      fuzz::accepted_reads = 0;
      fuzz::try_input(bytes);
      fuzz::require(fuzz::accepted_reads > 0, "a seed is valid, so that fuzzing starts inside the reader");
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
