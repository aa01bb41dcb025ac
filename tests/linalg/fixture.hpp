#pragma once

#include <array>
#include <random>

#include "gradwire/linalg.hpp"
#include "support/devices.hpp"

namespace gradwire::test {

using linalg::Layout;

inline constexpr std::array layouts{Layout::row_major, Layout::column_major};

/// A matrix on the host, one element into its storage, with `padding` after each line. All is random.
class HostMatrix {
 public:
  HostMatrix(std::int64_t rows, std::int64_t columns, Layout layout, std::int64_t padding,
             std::mt19937& random)
      : rows_(rows), columns_(columns), layout_(layout) {
    const bool by_rows = layout == Layout::row_major;
    leading_ = std::max<std::int64_t>(1, by_rows ? columns : rows) + padding;
    storage_.resize(1 + (leading_ * (by_rows ? rows : columns)));
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (float& value : storage_) value = uniform(random);
  }

  [[nodiscard]] std::size_t index(std::int64_t row, std::int64_t column) const {
    return 1 + (layout_ == Layout::row_major ? (row * leading_) + column : (column * leading_) + row);
  }
  float& operator()(std::int64_t row, std::int64_t column) { return storage_.at(index(row, column)); }
  [[nodiscard]] const std::vector<float>& storage() const { return storage_; }

  /// This matrix in `uploaded`, which is a copy of storage().
  [[nodiscard]] linalg::Matrix in(const Buffer& uploaded) const {
    return {uploaded.view().slice(1, uploaded.size() - 1), rows_, columns_, layout_, leading_};
  }

 private:
  std::int64_t rows_;
  std::int64_t columns_;
  Layout layout_;
  std::int64_t leading_ = 0;
  std::vector<float> storage_;
};

class LinalgTest : public DeviceTest {
 protected:
  [[nodiscard]] linalg::Context& context() {
    if (!context_) context_.emplace(device(), stream());
    return *context_;
  }

  [[nodiscard]] HostMatrix random_matrix(std::int64_t rows, std::int64_t columns, Layout layout,
                                         std::int64_t padding) {
    return {rows, columns, layout, padding, random_};
  }

 private:
  std::optional<linalg::Context> context_;
  std::mt19937 random_{1};
};

}  // namespace gradwire::test
