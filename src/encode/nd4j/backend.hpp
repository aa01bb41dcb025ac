#pragma once

// What Codec hands to a device, once it has checked the arguments.

#include <memory>

#include "encode/nd4j/arithmetic.hpp"

namespace gradwire::nd4j {

/// Hits are counted, and lists written, chunk by chunk. There is always a chunk for a bitmap's last word.
inline constexpr int chunk_elements = 16384;
inline constexpr int chunk_words = chunk_elements / word_elements;

GRADWIRE_HD int chunks_of(std::int64_t elements) { return static_cast<int>(elements / chunk_elements) + 1; }

/// Lies in host memory that the device can write.
struct Report {
  static constexpr int fault_bits = 3;

  Counts counts;
  Word fault = 0;  ///< A Fault, and above it the number of its message. One word, so that writers may race.

  [[nodiscard]] GRADWIRE_HD static Word pack(Fault fault, int message) {
    return (static_cast<Word>(message) << fault_bits) | static_cast<Word>(fault);
  }
};

struct Encoding {
  void* values = nullptr;
  const void* gradient = nullptr;  ///< Null for none.
  Word* message = nullptr;         ///< Null to count only, and then the values are only read.
  std::int64_t elements = 0;
  DType value_type = DType::float32;
  DType gradient_type = DType::float32;
  Format format = Format::threshold;
  float threshold = 0;  ///< 0 where it is relative.
  double share = 0;     ///< The share of the peak, for a relative threshold.
  Word limit = 0;       ///< At most `elements`.

  [[nodiscard]] GRADWIRE_HD bool is_relative() const { return threshold == 0; }
  [[nodiscard]] GRADWIRE_HD bool writes_list() const {
    return message != nullptr && format != Format::bitmap;
  }

  template <class T>
  [[nodiscard]] GRADWIRE_HD Rule<T> rule(float size) const {
    return {size, format, limit < elements};
  }

  /// Writes the header and the counts.
  GRADWIRE_HD void finish(Word found, float size, Report& report) const {
    const Word sent = found < limit ? found : limit;
    const auto length = static_cast<Word>(elements);
    const Header header{format == Format::bitmap ? length : sent, length, bits_of(size),
                        static_cast<Word>(format)};
    if (message != nullptr) header.write(message);
    report.counts = {found, sent, header.message_words(), size};
  }

  /// Calls `body` with a value of the values' type and one of the gradient's.
  template <class Body>
  void with_types(Body body) const {
    if (gradient_type == value_type) {
      with_value_type(value_type, [&](auto type) { body(type, type); });
    } else if (gradient_type == DType::float16) {
      body(float{}, Float16{});
    } else {
      body(float{}, BFloat16{});
    }
  }
};

/// Messages that one pass over the target can add.
struct Decoding {
  static constexpr int most = 8;

  void* target = nullptr;
  std::int64_t elements = 0;
  DType target_type = DType::float32;
  double scale = 1;
  bool takes_lists = true;
  bool takes_bitmaps = true;
  int first_number = 0;  ///< The place of messages[0] in the call.
  int count = 0;
  const Word* messages[most]{};
  std::int64_t sizes[most]{};

  /// Sets `header` unless there is none.
  [[nodiscard]] GRADWIRE_HD Fault open(int index, Header& header) const {
    if (sizes[index] < header_words) return Fault::no_header;
    header = Header::read(messages[index]);
    if (!(header.is_bitmap() ? takes_bitmaps : takes_lists)) return Fault::format;
    return header.fault(sizes[index], elements);
  }

  template <class T>
  [[nodiscard]] GRADWIRE_HD Wide<T> step(const Header& header) const {
    return header.threshold() * static_cast<Wide<T>>(scale);
  }
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual void encode(const Encoding& job, Stream stream) = 0;
  virtual void decode(const Decoding& job, Stream stream) = 0;
};

[[nodiscard]] std::unique_ptr<Backend> make_cpu_backend(std::int64_t largest, Report& report, Simd simd,
                                                        int threads);
[[nodiscard]] std::unique_ptr<Backend> make_cuda_backend(std::int64_t largest, Report& report, Device device);

}  // namespace gradwire::nd4j
