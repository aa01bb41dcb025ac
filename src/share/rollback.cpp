#include "share/rollback.hpp"

#include "core/divide.hpp"
#include "memory/records.hpp"

namespace gradwire {
namespace {

std::vector<BlendChunk> chunks_of(const native::Ledger& ledger, std::span<const TensorSpec> tensors) {
  std::vector<BlendChunk> chunks;
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const std::int64_t elements = round_up(tensors[tensor].elements, 4);
    for (std::int64_t first = 0; first < elements; first += BlendChunk::most_elements) {
      chunks.push_back({ledger.residual_start(tensor) + first,
                        static_cast<int>(std::min<std::int64_t>(elements - first, BlendChunk::most_elements)),
                        static_cast<int>(tensor)});
    }
  }
  return chunks;
}

Buffer zeros_like(ConstView view, Device device) { return Buffer::zeros(device, view.dtype, view.size); }

}  // namespace

Rollback::Rollback(Device device, native::Ledger& ledger, std::span<const TensorSpec> tensors,
                   const std::vector<int>& state_starts, const Verdict* verdict, bool knows_loss_scale)
    : device_(device),
      ledger_(ledger),
      verdict_(verdict),
      knows_loss_scale_(knows_loss_scale),
      tensors_(static_cast<int>(tensors.size())),
      uses_(place_records(std::vector<ResultUse>(tensors.size()), device)),
      chunks_(place_records(chunks_of(ledger, tensors), device)),
      state_starts_(place_records(state_starts, device)),
      dropped_before_(zeros_like(ledger.all_dropped(), device)),
      states_before_(place_records(std::vector<native::SegmentState>(state_starts.back()), device)),
      dropped_squares_before_(Buffer::zeros(device, DType::float64, 1)) {
  make_room();
}

void Rollback::make_room() { residuals_before_ = zeros_like(ledger_.all_residuals(), device_); }

void Rollback::open_step(Stream stream) {
  blend(PlanBlends::Moment::before_step, stream);
  // The host never learns whether the last step was undone, and that may have been a segment's first.
  ledger_.note_reset();
  has_step_ = true;
}

void Rollback::close_step(Stream stream) { blend(PlanBlends::Moment::after_step, stream); }

void Rollback::report(std::variant<float, ConstView> factors, Stream stream) {
  ReportFactors step{.count = tensors_, .uses = records_in<ResultUse>(uses_)};
  if (const ConstView* view = std::get_if<ConstView>(&factors)) {
    step.factors = view->as<float>();
    step.one_each = view->size > 1;
  } else {
    step.value = std::get<float>(factors);
  }
  run_pass(device_, step, stream);
  ever_reported_ = true;
}

void Rollback::settle(Stream stream) {
  if (ever_reported_) blend(PlanBlends::Moment::between_steps, stream);
}

const ResultUse* Rollback::use_of(std::size_t tensor) const { return records_in<ResultUse>(uses_) + tensor; }

std::vector<float> Rollback::usual_factors(Stream stream) const {
  std::vector<float> factors;
  for (const ResultUse& use : fetch_records<ResultUse>(uses_, stream)) factors.push_back(use.usual);
  return factors;
}

void Rollback::resume(std::span<const float> usual_factors, Stream stream) {
  std::vector<ResultUse> uses;
  for (const float usual : usual_factors) uses.push_back({.usual = usual});
  store_records(uses, uses_, stream);
  has_step_ = false;
}

void Rollback::blend(PlanBlends::Moment moment, Stream stream) {
  const native::CodecMemory& memory = ledger_.memory();
  auto* uses = records_in<ResultUse>(uses_);
  run_pass(device_,
           PlanBlends{tensors_, moment, knows_loss_scale_, uses, records_in<int>(state_starts_),
                      memory.states, records_in<native::SegmentState>(states_before_), verdict_,
                      memory.totals, records_in<double>(dropped_squares_before_)},
           stream);
  const auto pass_over = [&](float* values, const Buffer& before) {
    if (values == nullptr) return;
    const std::int64_t chunks = chunks_.size() / std::int64_t{sizeof(BlendChunk)};
    run_pass(device_,
             BlendPass{records_in<BlendChunk>(chunks_), chunks, uses, values, records_in<float>(before)},
             stream);
  };
  pass_over(memory.residuals, residuals_before_);
  pass_over(memory.dropped, dropped_before_);
}

}  // namespace gradwire
