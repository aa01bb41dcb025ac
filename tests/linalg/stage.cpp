#include "linalg/stage.hpp"

namespace gradwire::test {
namespace {

constexpr std::int64_t stage_bytes = 1 << 22;

Buffer narrowed(const std::vector<Scalar>& values, DType dtype) {
  Buffer result(Device::cpu(), dtype, std::ssize(values));
  convert(view_of(values), result.view(), nullptr);
  return result;
}

std::vector<Scalar> widened(ConstView view, Stream stream) {
  const Buffer on_host(Device::cpu(), view.dtype, view.size);
  copy(view, on_host.view(), stream);
  synchronize(view.device, stream);
  std::vector<Scalar> values(view.size);
  convert(on_host.view(), view_of(values), nullptr);
  return values;
}

template <class Body>
void for_each_element(const Operand& operand, const Body& body) {
  for (std::int64_t i = 0; i < operand.rows; ++i) {
    for (std::int64_t j = 0; j < operand.columns; ++j) {
      if (operand.has(i, j)) body(i, j, operand.index(i, j));
    }
  }
}

Element reader(const std::vector<Scalar>& values, const Operand& operand) {
  return [&values, operand](std::int64_t i, std::int64_t j) {
    return operand.has(i, j) ? values.at(operand.index(i, j)) : 0;
  };
}

}  // namespace

std::int64_t Operand::index(std::int64_t i, std::int64_t j) const {
  const bool by_rows = format.layout == Layout::row_major;
  const std::int64_t line = by_rows ? i : j;
  const std::int64_t position = by_rows ? j : i;
  const std::int64_t behind = by_rows ? format.below : format.above;
  if (format.kind == Format::Kind::dense) return offset + (line * leading) + position;
  if (format.kind == Format::Kind::banded) return offset + (line * leading) + behind + position - line;
  // Packed lines either grow from one element or shrink to one.
  if (behind > 0) return offset + (line * (line + 1) / 2) + position;
  return offset + (line * rows) - (line * (line - 1) / 2) + position - line;
}

Stage::Stage(View memory, DType dtype, Stream stream, std::mt19937& random)
    : memory_{memory.data, static_cast<std::int64_t>(memory.bytes() / size_of(dtype)), dtype, memory.device},
      dtype_(dtype),
      stream_(stream),
      random_(random) {}

Operand Stage::add(std::int64_t rows, std::int64_t columns, Format format, Role role, bool aligned) {
  const bool by_rows = format.layout == Layout::row_major;
  const std::int64_t lines = by_rows ? rows : columns;
  std::int64_t length = by_rows ? columns : rows;
  if (format.kind == Format::Kind::banded) length = format.below + format.above + 1;
  Operand operand{rows, columns, format, std::max<std::int64_t>(1, length) + format.padding};
  std::int64_t size = rows == 0 || columns == 0 ? 0 : ((lines - 1) * operand.leading) + length;
  if (format.kind == Format::Kind::packed) size = rows * (rows + 1) / 2;
  operand.offset = (std::ssize(before_) / 4 * 4) + (aligned ? 8 : 9);
  operand.storage =
      size == 0 ? View{nullptr, 0, dtype_, memory_.device} : memory_.slice(operand.offset, size);

  while (std::ssize(before_) < operand.offset + size + 4) {
    before_.push_back(role == Role::input ? nan : random_value());
  }
  for_each_element(operand, [&](auto, auto, auto index) { before_[index] = random_value(); });
  return operand;
}

void Stage::set(const Operand& operand, const Element& element) {
  for_each_element(operand, [&](auto i, auto j, auto index) { before_[index] = rounded(element(i, j)); });
}

void Stage::run(const std::function<void()>& call) {
  const View used = memory_.slice(0, std::ssize(before_));
  const Buffer on_host = narrowed(before_, dtype_);
  copy(on_host.view(), used, stream_);
  call();
  after_ = widened(used, stream_);
  expected_.clear();
  for (const Scalar& value : before_) expected_.push_back({value});
}

Element Stage::before(const Operand& operand) const { return reader(before_, operand); }

Element Stage::after(const Operand& operand) const { return reader(after_, operand); }

void Stage::expect(const Operand& operand,
                   const std::function<Bounded(std::int64_t, std::int64_t)>& expected) {
  for_each_element(operand, [&](auto i, auto j, auto index) { expected_[index] = expected(i, j); });
}

void Stage::accept(const Operand& operand) {
  for_each_element(operand, [&](auto, auto, auto index) { expected_[index] = {after_[index]}; });
}

testing::AssertionResult Stage::is_as_expected() const {
  for (std::size_t index = 0; index < after_.size(); ++index) {
    const Scalar found = after_[index];
    const auto [value, bound] = expected_[index];
    if (found == value || (std::isnan(found.real()) && std::isnan(value.real()))) continue;
    if (!(std::abs(found - value) <= bound)) {
      return testing::AssertionFailure()
             << "element " << index << " of the stage is " << found << ", not within " << bound << " of "
             << value << "; it was " << before_[index];
    }
  }
  return testing::AssertionSuccess();
}

Bounded Stage::product(Scalar start, Scalar alpha, const Element& a, const Element& b, std::int64_t i,
                       std::int64_t j, std::int64_t terms) const {
  const auto magnitude = [](Scalar value) { return std::abs(value.real()) + std::abs(value.imag()); };
  Bounded sum{start, magnitude(start)};
  for (std::int64_t k = 0; k < terms; ++k) {
    const Scalar term = alpha * a(i, k) * b(k, j);
    sum.value += term;
    sum.bound += magnitude(term);
  }
  sum.bound *= 4 * static_cast<double>(terms + 2) * epsilon();
  return sum;
}

Scalar Stage::rounded(Scalar value) const {
  if (!is_complex()) value.imag(0);
  if (!is_single()) return value;
  // Without volatile, g++ 12 at -O2 vectorizes the two conversions and drops the rounding.
  const volatile auto real = static_cast<float>(value.real());
  const volatile auto imaginary = static_cast<float>(value.imag());
  return {real, imaginary};
}

Scalar Stage::random_value() {
  // Odd multiples of 2^-32, so never 0, and too long for a float32.
  const auto part = [&] { return (static_cast<std::int32_t>(random_()) + 0.5) * 0x1p-31; };
  return rounded({part(), part()});
}

Element applied(Op op, const Element& a) {
  if (op == Op::none) return a;
  return [=](std::int64_t i, std::int64_t j) { return op == Op::adjoint ? std::conj(a(j, i)) : a(j, i); };
}

Element hermitian(Triangle triangle, const Element& a) {
  return [=](std::int64_t i, std::int64_t j) -> Scalar {
    if (i == j) return a(i, i).real();
    return (i > j) == (triangle == Triangle::lower) ? a(i, j) : std::conj(a(j, i));
  };
}

std::string describe(DType dtype, std::initializer_list<std::int64_t> numbers) {
  std::string text(name_of(dtype));
  for (const std::int64_t number : numbers) text += ", " + std::to_string(number);
  return text;
}

linalg::Context& LinalgTest::context() {
  if (!context_) context_.emplace(device(), stream());
  return *context_;
}

Stage LinalgTest::make_stage(DType dtype) {
  if (stage_memory_.size() == 0) stage_memory_ = Buffer(device(), DType::uint8, stage_bytes);
  return {stage_memory_.view(), dtype, stream(), random_};
}

View LinalgTest::place(DType dtype, const std::vector<Scalar>& values) {
  return placed_.emplace_back(Buffer::copy_of(narrowed(values, dtype).view(), device())).view();
}

std::vector<Scalar> LinalgTest::values_of(ConstView view) { return widened(view, stream()); }

void LinalgTest::expect_refusal(const char* text, const std::function<void()>& call) {
  EXPECT_THAT(call, fails_with(ErrorCode::invalid_argument, text));
}

}  // namespace gradwire::test
