#pragma once

// The loops over a run of elements, one element at a time. `gradient` may be null.

#include <algorithm>
#include <bit>
#include <span>

#include "encode/nd4j/arithmetic.hpp"

namespace gradwire::nd4j {

/// The flags of a run of elements, and what a whole step adds.
template <class T>
struct ScaledBitmap {
  const Word* words;
  Wide<T> step;
};

namespace plain {

template <class T, class G>
T sum_at(const T* values, const G* gradient, int index) {
  return gradient != nullptr ? plus(values[index], wide(gradient[index])) : values[index];
}

template <class T, class G>
Wide<T> peak(const T* values, const G* gradient, int elements) {
  Wide<T> largest = 0;
  for (int index = 0; index < elements; ++index)
    largest = raised(largest, wide(sum_at(values, gradient, index)));
  return largest;
}

/// Returns the number of hits. With null for `words` it writes nothing.
template <class T, class G>
Word mark(T* values, const G* gradient, int elements, Rule<T> rule, Word* words) {
  Word hits = 0;
  for (int first = 0; first < elements; first += word_elements) {
    Word word = 0;
    for (int index = first; index < std::min(first + word_elements, elements); ++index) {
      T value = sum_at(values, gradient, index);
      // Most elements stop here. NaN does not, and the rule leaves it alone.
      if (!(std::fabs(wide(value)) < rule.threshold) || wide(value) <= -rule.half) {
        word |= rule.mark(value) << (index - first);
      }
      if (words != nullptr) values[index] = value;
    }
    if (words != nullptr) words[first / word_elements] = word;
    hits += std::popcount(hits_of(word));
  }
  return hits;
}

/// Adds to the elements from `first`, a multiple of 16, to under `end`.
template <class T>
void add_bitmaps(T* target, std::int64_t first, std::int64_t end, std::span<const ScaledBitmap<T>> bitmaps) {
  for (; first < end; first += word_elements) {
    const Word inside = (1U << std::min<std::int64_t>(word_elements, end - first)) - 1;
    for (const auto& [words, step] : bitmaps) {
      const Word word = words[first / word_elements];
      const Wide<T> addends[] = {step, -step / 2, -step};
      for (Word hits = hits_of(word) & inside; hits != 0; hits &= hits - 1) {
        const int bit = std::countr_zero(hits);
        const Word code = ((word >> bit) & 1U) | (((highs_of(word) >> bit) & 1U) << 1);
        target[first + bit] = plus(target[first + bit], addends[code - 1]);
      }
    }
  }
}

}  // namespace plain
}  // namespace gradwire::nd4j
