// The input is a .npy file.

#include "gradwire/npy.hpp"

#include <cstring>
#include <optional>

#include "fuzz/fuzz.hpp"
#include "gradwire/buffer.hpp"

void gradwire::fuzz::try_input(Bytes input) {
  std::optional<NpyReader> reader;
  if (!accepts([&] { reader.emplace(file_with(input)); })) return;
  const std::int64_t size = reader->size();
  require(size >= 0 && size * size_of(reader->dtype()) < input.size(), "the array fits in the file");

  for (const DType dtype : {reader->dtype(), DType::float32, DType::float64}) {
    const Buffer whole(Device::cpu(), dtype, size);
    if (!accepts([&] { reader->read(0, whole.view()); })) {
      require(size_of(dtype) < size_of(reader->dtype()), "only narrowing fails");
      continue;
    }
    const std::int64_t cut = size / 3;
    const Buffer tail(Device::cpu(), dtype, size - cut);
    reader->read(cut, tail.view());
    require(size == 0 || std::memcmp(tail.view().data, whole.view().slice(cut, size - cut).data,
                                     tail.view().bytes()) == 0,
            "a part equals that part of the whole");
  }
}
