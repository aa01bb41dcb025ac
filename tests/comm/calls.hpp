#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "gradwire/transport.hpp"

namespace gradwire::test {

/// The views with which all_to_all does what all_gather does to `data`.
struct GatherViews {
  GatherViews(const Transport& transport, View data) : sent(transport.ranks()), received(transport.ranks()) {
    const std::int64_t part = data.size / transport.ranks();
    for (int peer = 0; peer < transport.ranks(); ++peer) {
      if (peer == transport.rank()) continue;
      sent[peer] = data.slice(transport.rank() * part, part);
      received[peer] = data.slice(peer * part, part);
    }
  }

  std::vector<ConstView> sent;
  std::vector<View> received;
};

inline constexpr std::array collectives{"all_to_all", "all_gather", "all_reduce", "all_gather_host"};

/// One of `collectives`. Apart from all_gather_host, which has its own, it works on the floats `data`.
inline void call_collective(Transport& transport, std::string_view call, View data, Stream stream) {
  if (call == "all_gather") {
    transport.all_gather(data, stream);
  } else if (call == "all_reduce") {
    transport.all_reduce(data, stream);
  } else if (call == "all_to_all") {
    const GatherViews views(transport, data);
    transport.all_to_all(views.sent, views.received, stream);
  } else {
    std::vector<float> on_host(transport.ranks());
    transport.all_gather_host(view_of(on_host));
  }
}

}  // namespace gradwire::test
