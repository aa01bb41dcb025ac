#pragma once

#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>

#include "comm/calls.hpp"
#include "core/deadline.hpp"
#include "core/fail.hpp"

// For the programs that are the ranks of a job in which one, the victim, is stopped or killed.
namespace gradwire::test {

inline constexpr int job_ranks = 3;
inline constexpr int victim = 2;
inline constexpr int survivor_status = 3;  ///< The exit status of a rank that has come through.

/// Long enough for a busy machine. Only a failing test waits for it.
inline constexpr Seconds job_patience{60};

/// The ranks' only way to each other, apart from the transport.
class Folder {
 public:
  explicit Folder(std::filesystem::path path) : path_(std::move(path)) {}

  void post(const std::string& name, const std::string& text = {}) const {
    std::ofstream(path_ / (name + ".draft"), std::ios::binary) << text;
    std::filesystem::rename(path_ / (name + ".draft"), path_ / name);
  }

  void await(const std::string& name) const {
    const auto is_there = [&] { return std::filesystem::exists(path_ / name); };
    if (!poll_until(job_patience, is_there)) fail(ErrorCode::io, "nobody posted ", name);
  }

  [[nodiscard]] std::string read(const std::string& name) const {
    return concat(std::ifstream(path_ / name, std::ios::binary).rdbuf());
  }

  /// Waits until the first `ranks` ranks have come to `place`.
  void meet(const std::string& place, int rank, int ranks) const {
    post(concat(place, rank));
    for (int peer = 0; peer < ranks; ++peer) await(concat(place, peer));
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// Runs `work`, and posts how it ended as "STAGE.RANK".
template <class Work>
void report(const Folder& folder, const std::string& stage, int rank, Work work) {
  std::string outcome = "no error";
  try {
    work();
  } catch (const Error& error) {
    const ErrorCode code = error.code();
    const char* const other = code == ErrorCode::transport ? "transport: " : "unexpected: ";
    outcome = concat(code == ErrorCode::timeout ? "timeout: " : other, error.what());
  }
  folder.post(concat(stage, '.', rank), outcome);
}

inline void meet_fate(const std::string& fate) { std::raise(fate == "stopped" ? SIGSTOP : SIGKILL); }

}  // namespace gradwire::test
