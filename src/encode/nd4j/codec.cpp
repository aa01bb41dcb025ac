#include <algorithm>
#include <atomic>
#include <string_view>
#include <vector>

#include "core/fail.hpp"
#include "encode/nd4j/backend.hpp"
#include "gradwire/buffer.hpp"
#include "memory/checks.hpp"
#include "memory/records.hpp"

namespace gradwire::nd4j {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(ErrorCode::invalid_argument, parts...);
}

void check_length(std::int64_t elements) {
  if (elements < 0 || elements > max_elements) {
    refuse("ND4J's formats hold from 0 to 2^31 - 1 elements, not ", elements);
  }
}

void check_format(Format format, std::optional<std::int64_t> limit) {
  if (format != Format::threshold && format != Format::bitmap) {
    refuse("there is no ND4J format ", static_cast<int>(format));
  }
  if (limit && *limit < 0) refuse("the limit must be 0 or more, not ", *limit);
  if (limit && format == Format::bitmap) refuse("a bitmap takes no limit");
}

void check_message(ConstView message, Device device) {
  if (message.dtype != DType::int32) refuse("a message is a view of int32, not of ", name_of(message.dtype));
  check_memory(message, device, "the message");
}

void check_apart(ConstView one, ConstView other, std::string_view roles) {
  if (overlap(one, other)) refuse("the ", roles, " overlap");
}

void check_gradient_of(ConstView values, ConstView gradient, Device device) {
  if (gradient.size != values.size)
    refuse("the gradient has ", gradient.size, " elements, not ", values.size);
  if (gradient.dtype != values.dtype &&
      !(values.dtype == DType::float32 && is_gradient_type(gradient.dtype))) {
    refuse("a ", name_of(gradient.dtype), " gradient cannot be added to ", name_of(values.dtype), " values");
  }
  check_memory(gradient, device, "the gradient");
  check_apart(values, gradient, "vector and the gradient");
}

std::string_view text_of(Fault fault) {
  switch (fault) {
    case Fault::format:
      return "has an unknown or unexpected format";
    case Fault::threshold:
      return "has a threshold that is not a finite number above 0";
    case Fault::length:
      return "has another length than the target";
    case Fault::count:
      return "has a count that contradicts its length";
    case Fault::index:
      return "has an index out of range";
    default:
      return "is truncated";
  }
}

void check_options(const EncodeOptions& options) {
  check_format(options.format, options.limit);
  if (options.relative) {
    if (!(*options.relative >= 0 && *options.relative < 1)) {
      refuse("a relative threshold must be from 0 to under 1, not ", *options.relative);
    }
  } else if (!(options.threshold >= FLT_MIN && options.threshold <= FLT_MAX)) {
    refuse("the threshold must be from ", FLT_MIN, " to ", FLT_MAX, ", not ", options.threshold);
  }
}

}  // namespace

std::int64_t max_message_words(Format format, std::int64_t elements, std::optional<std::int64_t> limit) {
  check_length(elements);
  check_format(format, limit);
  return header_words +
         (format == Format::bitmap ? bitmap_words(elements) : std::min(elements, limit.value_or(elements)));
}

struct Codec::Impl {
  Impl(Device on, std::int64_t most, const CodecOptions& options) : device(on), largest(most) {
    check_length(largest);
    if (options.threads < 0) refuse("threads is ", options.threads);
    require_available(device);
    constexpr std::int64_t bytes = sizeof(Report);
    report_memory = Buffer::on_host(device, DType::uint8, bytes);
    report = new (report_memory.view().data) Report;
    backend = device.is_cuda()
                  ? make_cuda_backend(largest, *report, device)
                  : make_cpu_backend(largest, *report, options.simd.value_or(best_simd()), options.threads);
  }

  void check_vector(ConstView view, std::string_view role) const {
    check_length(view.size);
    if (view.size > largest)
      refuse("the ", role, " has ", view.size, " elements; this codec takes ", largest);
    if (view.dtype != DType::float64 && !is_gradient_type(view.dtype)) {
      refuse("the ", role, " is ", name_of(view.dtype), ", not float32, float64, float16 or bfloat16");
    }
    check_memory(view, device, "the ", role);
  }

  [[nodiscard]] Encoding encoding(ConstView values, std::optional<ConstView> gradient,
                                  const EncodeOptions& options) const {
    check_options(options);
    check_vector(values, "vector");
    if (gradient) check_gradient_of(values, *gradient, device);
    return {.values = const_cast<void*>(values.data),
            .gradient = gradient ? gradient->data : nullptr,
            .elements = values.size,
            .value_type = values.dtype,
            .gradient_type = gradient.value_or(values).dtype,
            .format = options.format,
            .threshold = options.relative ? 0 : static_cast<float>(options.threshold),
            .share = 1 - options.relative.value_or(0),
            .limit = static_cast<Word>(std::min(values.size, options.limit.value_or(values.size)))};
  }

  void check_decode(std::span<const ConstView> messages, View target, const DecodeOptions& options) const {
    check_vector(target, "target");
    if (!(std::fabs(options.scale) <= FLT_MAX))
      refuse("the scale must be finite in float32, not ", options.scale);
    if (options.format) check_format(*options.format, std::nullopt);
    for (const ConstView& message : messages) {
      check_message(message, device);
      check_apart(message, target, "message and the target");
    }
  }

  Device device;
  std::int64_t largest;
  Buffer report_memory;
  Report* report = nullptr;
  std::unique_ptr<Backend> backend;
};

Codec::Codec(Device device, std::int64_t largest, const CodecOptions& options)
    : impl_(std::make_unique<Impl>(device, largest, options)) {}
Codec::Codec(Codec&&) noexcept = default;
Codec& Codec::operator=(Codec&&) noexcept = default;
Codec::~Codec() = default;

void Codec::encode(View values, std::optional<ConstView> gradient, View message, const EncodeOptions& options,
                   Stream stream) {
  Encoding job = impl_->encoding(values, gradient, options);
  check_message(message, impl_->device);
  const std::int64_t room = max_message_words(options.format, values.size, options.limit);
  if (message.size < room) refuse("the message has room for ", message.size, " words, and may need ", room);
  check_apart(message, values, "message and the vector");
  if (gradient) check_apart(message, *gradient, "message and the gradient");
  job.message = static_cast<Word*>(message.data);
  impl_->backend->encode(job, stream);
}

void Codec::count(ConstView values, std::optional<ConstView> gradient, const EncodeOptions& options,
                  Stream stream) {
  impl_->backend->encode(impl_->encoding(values, gradient, options), stream);
}

Counts Codec::counts(Stream stream) {
  check();
  synchronize(impl_->device, stream);
  return impl_->report->counts;
}

void Codec::decode(std::span<const ConstView> messages, View target, const DecodeOptions& options,
                   Stream stream) {
  check();
  impl_->check_decode(messages, target, options);
  Decoding job{.target = target.data,
               .elements = target.size,
               .target_type = target.dtype,
               .scale = options.scale,
               .takes_lists = options.format != Format::bitmap,
               .takes_bitmaps = options.format != Format::threshold};
  for (std::size_t first = 0; first < messages.size(); first += Decoding::most) {
    job.first_number = static_cast<int>(first);
    job.count = static_cast<int>(std::min<std::size_t>(Decoding::most, messages.size() - first));
    for (int index = 0; index < job.count; ++index) {
      job.messages[index] = static_cast<const Word*>(messages[first + index].data);
      job.sizes[index] = messages[first + index].size;
    }
    impl_->backend->decode(job, stream);
  }
  if (!impl_->device.is_cuda()) check();
}

void Codec::decode_checked(std::span<const ConstView> messages, View target, const DecodeOptions& options,
                           Stream stream) {
  impl_->check_decode(messages, target, options);
  std::vector<std::int32_t> on_host;
  for (std::size_t index = 0; index < messages.size(); ++index) {
    ConstView message = messages[index];
    if (message.device.is_cuda()) {
      on_host.resize(static_cast<std::size_t>(message.size));
      if (message.size > 0) copy_to_host(message, view_of(on_host), stream);
      message = view_of(on_host);
    }
    try {
      const Format format = inspect_message(message, target.size).format;
      if (format != options.format.value_or(format)) {
        fail(ErrorCode::bad_message, "the ND4J message has an unexpected format");
      }
    } catch (const Error& error) {
      fail(error.code(), "message ", index, ": ", error.what());
    }
  }
  decode(messages, target, options, stream);
}

void Codec::check() {
  const Word found = std::atomic_ref(impl_->report->fault).exchange(0);
  if (found == 0) return;
  fail(ErrorCode::bad_message, "ND4J message ", found >> Report::fault_bits, " ",
       text_of(static_cast<Fault>(found % (1U << Report::fault_bits))));
}

}  // namespace gradwire::nd4j
