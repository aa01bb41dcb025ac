// The input is a .npy file or an ND4J stream.

#include "gradwire/array_file.hpp"

#include <cstring>
#include <optional>

#include "fuzz/fuzz.hpp"

namespace gradwire::fuzz {
namespace {

bool same_bytes(ConstView first, ConstView second) {
  return first.size == 0 || std::memcmp(first.data, second.data, first.bytes()) == 0;
}

template <class Convert>
bool fits(Convert convert) {
  try {
    convert();
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
    return false;
  }
}

}  // namespace

void try_input(Bytes input) {
  std::optional<ArrayReader> reader;
  if (!accepts([&] { reader.emplace(file_with(input)); })) return;
  const std::int64_t size = reader->size();
  require(size >= 0 && size * size_of(reader->dtype()) < input.size(), "the array fits in the file");
  const Buffer whole(Device::cpu(), reader->dtype(), size);
  reader->read(0, whole.view(), nullptr);

  const std::int64_t cut = size / 3;
  for (const DType dtype : {reader->dtype(), DType::float32, DType::float64, DType::int16}) {
    const Buffer tail = Buffer::zeros(Device::cpu(), dtype, size - cut);
    const Buffer expected = Buffer::zeros(Device::cpu(), dtype, size - cut);
    require(fits([&] { reader->read(cut, tail.view(), nullptr); }) ==
                fits([&] { convert(whole.view().slice(cut, size - cut), expected.view(), nullptr); }),
            "the reader refuses what convert refuses");
    require(same_bytes(tail.view(), expected.view()), "a part equals that part of the whole, converted");
  }
}

}  // namespace gradwire::fuzz
