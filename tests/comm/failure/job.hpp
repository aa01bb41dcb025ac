#pragma once

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <optional>
#include <vector>

#include "comm/failure/rank.hpp"

namespace gradwire::test {

/// A child process. If it is still there at the end of the scope, it gets the signal `farewell`.
class Process {
 public:
  Process(std::vector<std::string> command, int farewell) : farewell_(farewell) {
    std::vector<char*> words;
    words.reserve(command.size() + 1);
    for (std::string& word : command) words.push_back(word.data());
    words.push_back(nullptr);
    if (posix_spawn(&pid_, words.front(), nullptr, nullptr, words.data(), environ) != 0) {
      fail(ErrorCode::io, "cannot start ", command.front());
    }
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    if (status_) return;
    kill(pid_, farewell_);
    waitpid(pid_, nullptr, 0);
  }

  /// As a shell gives it. Nothing if the process does not end.
  [[nodiscard]] std::optional<int> exit_status() {
    int raw = 0;
    if (!status_ && poll_until(job_patience, [&] { return waitpid(pid_, &raw, WNOHANG) == pid_; })) {
      status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
    }
    return status_;
  }

 private:
  int farewell_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace gradwire::test
